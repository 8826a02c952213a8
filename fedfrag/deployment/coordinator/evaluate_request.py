"""The request for counts: each site scores one version of the pool on the images that it held out."""

from sqlite3 import Connection

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedfrag.deployment import limits
from fedfrag.deployment.coordinator import grid, mail
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.deployment.coordinator.superseding import stacker_digest
from fedfrag.errors import FedfragError
from fedfrag.federation.strategies import Evaluating, files_in
from fedfrag.pool import scores
from fedfrag.pool.store import Cost, Store


def start(deployment: Deployment, db: Connection, version: int) -> None:
    store, request = deployment.store, mail.add_request(db, "evaluate", {"version": version})
    nodes = grid.SiteGrid(store, request)
    asked = store.sites(version).intersection(nodes.get_node_ids())
    strategy = Evaluating(store, {site: site for site in sorted(asked)}, lambda site: Cost(), version)
    if not nodes.push_messages(strategy.configure_train(1, ArrayRecord(), ConfigRecord(), nodes)):
        raise FedfragError(f"Every site that can has scored version {version}. `fedfrag evaluate` shows the result.")
    if (size := len(grid.addressed(db, mail.letters(db, request)[0]))) > limits.UPLOAD_BYTES:
        raise FedfragError(
            f"The pool has {size:,} bytes, and a request may have {limits.UPLOAD_BYTES:,}. Use `fedfrag calibrate`."
        )
    mail.amend(db, request, rule=strategy.rule, asked=len(asked), stacker=stacker_digest(store, version))


def take(store: Store, db: Connection, request: mail.Request, letter: mail.Letter, reply: Message, cost: Cost) -> None:
    version, rule, asked = (request.settings[key] for key in ("version", "rule", "asked"))
    scores.admit_counts(store, version, rule, asked, letter.site, files_in(reply)[0], cost)
    mail.answer(db, letter, None)


def advance(deployment: Deployment, db: Connection, request: mail.Request) -> None:
    states = {letter.state for letter in mail.letters(db, request)}
    if not states & {"owed", "refused"}:
        mail.close(db, request, "done" if "answered" in states else "failed")
