"""The request for stacking sums: opened once, and answered by each site when it comes."""

from sqlite3 import Connection

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message

from fedfrag.deployment.coordinator import mail
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.deployment.coordinator.grid import SiteGrid
from fedfrag.federation.strategies import Stacking, files_in
from fedfrag.pool import claims
from fedfrag.pool.store import Cost, Store

_REFITS = 20  # as answers come in, however many sites there are


def start(deployment: Deployment, db: Connection) -> None:
    store = deployment.store
    request = mail.add_request(db, "stack", {"version": store.version()})
    grid = SiteGrid(store, request)
    strategy = Stacking(store, {site: site for site in grid.get_node_ids()}, lambda site: Cost())
    grid.push_messages(strategy.configure_train(1, ArrayRecord(), ConfigRecord(), grid))
    advance(deployment, db, mail.amend(db, request, width=strategy.width))


def take(store: Store, db: Connection, request: mail.Request, letter: mail.Letter, reply: Message, cost: Cost) -> None:
    store.admit_sums(request.settings["version"], request.settings["width"], letter.site, files_in(reply)[0], cost)
    mail.answer(db, letter, None)


def advance(deployment: Deployment, db: Connection, request: mail.Request) -> None:
    store, version = deployment.store, request.settings["version"]
    states, answered = {letter.site: letter.state for letter in mail.letters(db, request)}, store.summed(version)
    asked = answered | {site for site, state in states.items() if state != "void"}
    if store.is_stacked():
        is_due = "owed" not in states.values() or len(answered) % -(-len(asked) // _REFITS) == 0
    else:
        is_due = _are_enough(store, answered, asked)
    if is_due:
        store.fit_stack(version, request.settings["width"])
    if answered == asked:
        mail.close(db, request, "done" if answered else "failed")


def _are_enough(store: Store, answered: set[int], asked: set[int]) -> bool:
    """Half of the sites, with half of each class: under skew, a class's mean may rest on one site."""
    if not answered or 2 * len(answered) < len(asked):
        return False
    counts = claims.believed(store.class_counts(), store.study.trusted_sites)
    covered, total = (np.sum([counts[site] for site in sorted(sites)], axis=0) for sites in (answered, asked))
    return bool((2 * covered >= total).all())
