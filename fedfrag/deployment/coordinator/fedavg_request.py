"""The request for FedAvg: Flower's own strategy, taken a step further whenever a round is complete."""

from sqlite3 import Connection

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedfrag.data.windows import WHOLE
from fedfrag.deployment.coordinator import mail
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.deployment.coordinator.grid import SiteGrid
from fedfrag.errors import FedfragError, StorageError
from fedfrag.federation import averaging, server, wire
from fedfrag.files import write_private
from fedfrag.pool import claims
from fedfrag.pool.store import STUDY_FILE, Cost, Store


def start(deployment: Deployment, db: Connection, plan: averaging.Plan) -> None:
    request = mail.add_request(db, "fedavg", plan.model_dump())
    sites = SiteGrid(deployment.store, request).get_node_ids()
    deployment.store.log("fedavg", f"request {request.number}, whose averages go to the sites", copied=sites)
    _ask(deployment.store, request, averaging.to_record(averaging.initial_state(deployment.study)))


def take(store: Store, db: Connection, request: mail.Request, letter: mail.Letter, reply: Message, cost: Cost) -> None:
    state = averaging.checked_state(reply.content, store.study)
    reply.content = RecordDict({"arrays": averaging.to_record(state)})
    mail.answer(db, letter, wire.encode(reply))
    store.spend("fedavg", letter.site, cost)


def advance(deployment: Deployment, db: Connection, request: mail.Request) -> None:
    store, letters = deployment.store, mail.letters(db, request)
    if any(letter.state == "owed" for letter in letters):
        return
    replies = SiteGrid(store, request).pull_messages(letter.id for letter in letters)
    # A site weighs what its member is believed to have learned from, and not what its reply says.
    counts = claims.believed(store.class_counts(), store.study.trusted_sites)
    for reply in replies:
        reply.content["metrics"] = MetricRecord({"num-examples": float(counts[reply.metadata.src_node_id].sum())})
    with server.contained():
        arrays, _ = _strategy().aggregate_train(request.round, replies)
    if not (arrays and _publish(deployment, request, arrays)):
        mail.close(db, request, "failed")
    elif request.round == request.settings["rounds"]:
        mail.close(db, request, "done")
    elif SiteGrid(store, request).get_node_ids():
        _ask(store, mail.next_round(db, request), arrays)
    else:
        mail.close(db, request, "failed")


def _strategy() -> FedAvg:
    return FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)


def _ask(store: Store, request: mail.Request, arrays: ArrayRecord) -> None:
    grid = SiteGrid(store, request)
    with server.contained():
        grid.push_messages(_strategy().configure_train(request.round, arrays, ConfigRecord(request.settings), grid))


def _publish(deployment: Deployment, request: mail.Request, arrays: ArrayRecord) -> bool:
    """Put the model in a study folder of its own, as its one member. False if it has diverged."""
    folder = deployment.model_folder(request.number)
    study = deployment.study.with_options(window=WHOLE, members_per_site=1, allow=())
    write_private(folder / STUDY_FILE, study.to_toml().encode())
    try:
        Store(folder, create=True).admit(0, [averaging.as_member(averaging.from_record(arrays), study)], Cost())
    except StorageError:
        raise
    except FedfragError:
        return False
    return True
