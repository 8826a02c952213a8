"""fedfrag's own exchanges, as Flower strategies: the members' upload, and the stacking sums."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedfrag.errors import FedfragError
from fedfrag.federation.grids import replies
from fedfrag.learners.voter import Voter
from fedfrag.member import Member
from fedfrag.pool.committee import Committee, choose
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
        return training_request(self._store.study), self._store.sites()

    def _admit(self, site: int, files: list[bytes], cost: Cost) -> None:
        self._store.admit(site, files, cost)


class Stacking(Exchange):
    message_type = "query.sums"

    def _open(self) -> tuple[ConfigRecord, set[int]]:
        pool = self._store.snapshot()
        voters = {name: Voter(Member.from_bytes(file), self._store.study) for name, file in pool.files.items()}
        names = pool.committee
        if not names:
            places = choose(list(voters.values()), [len(file) for file in pool.files.values()])
            names = [list(voters)[place] for place in places]
        self.version, self.width = pool.version, Committee([voters[name] for name in names]).width
        request = ConfigRecord({"committee": [pool.files[name] for name in names]})
        return request, self._store.open_stack(pool.version, names)

    def _admit(self, site: int, files: list[bytes], cost: Cost) -> None:
        self._store.admit_sums(self.version, self.width, site, files[0], cost)

    def _close(self) -> None:
        self._store.fit_stack(self.version, self.width)
