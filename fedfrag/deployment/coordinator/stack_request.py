"""The request for stacking sums: opened once, and answered by each site when it comes."""

from sqlite3 import Connection

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedfrag.deployment.coordinator import coverage, mail
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.deployment.coordinator.grid import SiteGrid
from fedfrag.federation.strategies import Stacking, files_in
from fedfrag.pool import stacks
from fedfrag.pool.store import Cost, Store

_REFITS = 20  # as answers come in, however many sites there are


def start(deployment: Deployment, db: Connection) -> None:
    store = deployment.store
    request = mail.add_request(db, "stack", {"version": store.version()})
    grid = SiteGrid(store, request)
    strategy = Stacking(store, {site: site for site in grid.get_node_ids()}, lambda site: Cost())
    grid.push_messages(strategy.configure_train(1, ArrayRecord(), ConfigRecord(), grid))
    advance(deployment, db, request)


def take(store: Store, db: Connection, request: mail.Request, letter: mail.Letter, reply: Message, cost: Cost) -> None:
    stacks.admit_sums(store, request.settings["version"], letter.site, files_in(reply)[0], cost)
    mail.answer(db, letter, None)


def advance(deployment: Deployment, db: Connection, request: mail.Request) -> None:
    store = deployment.store
    answered, asked = coverage.progress(store, db, request)
    if stacks.is_fitted(store, request.settings["version"]):
        is_last = all(letter.state != "owed" for letter in mail.letters(db, request))
        is_due = is_last or len(answered) % -(-len(asked) // _REFITS) == 0
    else:
        is_due = not coverage.shortfall(store, answered, asked)
    if is_due:
        stacks.fit(store, request.settings["version"])
    if answered == asked:
        mail.close(db, request, "done" if answered else "failed")
