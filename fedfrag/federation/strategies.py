"""fedfrag's own exchanges, as Flower strategies: the members' upload, stacking sums and evaluation counts."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedfrag.errors import FedfragError
from fedfrag.federation import examining
from fedfrag.federation.grids import replies
from fedfrag.pool import scores, stacks
from fedfrag.pool.store import Cost, Store
from fedfrag.study import Study


def training_request(study: Study) -> ConfigRecord:
    return ConfigRecord({"study": study.for_training()})


def files_in(reply: Message) -> list[bytes]:
    files = reply.has_content() and reply.content.config_records.get("reply", ConfigRecord()).get("files")
    if not (files and isinstance(files, list) and isinstance(files[0], bytes)):
        raise FedfragError(f"Site {reply.metadata.src_node_id} sent no file. Check that it runs this fedfrag.")
    return files


class Exchange(Strategy):
    """One request to each site that still owes an answer. Answers are stored as they come, and never averaged.

    `sites` gives each node's site. `cost_of` gives what a node has spent, once it has answered.
    """

    message_type: str

    def __init__(self, store: Store, sites: Mapping[int, int], cost_of: Callable[[int], Cost]) -> None:
        self._store, self._sites, self._cost_of = store, sites, cost_of

    @abstractmethod
    def _open(self) -> tuple[ConfigRecord, set[int]]:
        """The request, and the sites that have answered it before."""

    @abstractmethod
    def _admit(self, site: int, files: list[bytes], cost: Cost) -> None: ...

    def _close(self) -> None:
        """Called when every site has answered."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        request, answered = self._open()
        content = RecordDict({"request": request})
        return [Message(content, node, self.message_type) for node, site in self._sites.items() if site not in answered]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[None, None]:
        for reply in replies:
            node = reply.metadata.src_node_id
            self._admit(self._sites[node], files_in(reply), self._cost_of(node))
        self._close()
        return None, None

    def start(self, grid: Grid, *args: object, **options: object) -> Result:
        """Flower's own loop would hold every reply back until the last, and lose them all if interrupted."""
        self.aggregate_train(1, replies(grid, self.configure_train(1, ArrayRecord(), ConfigRecord(), grid)))
        return Result()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        """There are no settings to log."""


class OneUpload(Exchange):
    message_type = "train.members"

    def _open(self) -> tuple[ConfigRecord, set[int]]:
        return training_request(self._store.study), set(self._store.costs("member"))

    def _admit(self, site: int, files: list[bytes], cost: Cost) -> None:
        self._store.admit(site, files, cost)


class Stacking(Exchange):
    message_type = "query.sums"

    def _open(self) -> tuple[ConfigRecord, set[int]]:
        self._version = self._store.version()
        files = list(map(self._store.file, stacks.open_stack(self._store, self._version)))
        return ConfigRecord({"committee": files}), stacks.summed(self._store, self._version)

    def _admit(self, site: int, files: list[bytes], cost: Cost) -> None:
        stacks.admit_sums(self._store, self._version, site, files[0], cost)

    def _close(self) -> None:
        stacks.fit(self._store, self._version)


class Evaluating(Exchange):
    message_type = "query.counts"

    def __init__(self, store: Store, sites: Mapping[int, int], cost_of: Callable[[int], Cost], version: int) -> None:
        super().__init__(store, sites, cost_of)
        self._snapshot = store.snapshot(version)
        self.rule = self._snapshot.rule

    def _open(self) -> tuple[ConfigRecord, set[int]]:
        store, version = self._store, self._snapshot.version
        detail = f"all {len(self._snapshot.files)} members, sent to the sites"
        store.log("evaluate", detail, version, copied=store.sites(version))
        request = examining.request(self._snapshot, scores.arrivals(store, version), store.study)
        return request, set(scores.sources(store, version, self.rule))

    def _admit(self, site: int, files: list[bytes], cost: Cost) -> None:
        scores.admit_counts(self._store, self._snapshot.version, self.rule, len(self._sites), site, files[0], cost)
