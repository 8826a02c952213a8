"""The one place where bytes are counted, for every method."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from fedfrag.federation import wire
from fedfrag.federation.grids import BaseGrid


@dataclass(frozen=True)
class Bytes:
    """Over all sites. Up is towards the server."""

    up: int
    down: int


class Meter(BaseGrid):
    """A grid that passes everything on to another, and counts each serialized message by node."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._run = grid, grid.run
        self.up: Counter[int] = Counter()
        self.down: Counter[int] = Counter()
        self.exchanges = 0

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        ids = list(self._grid.push_messages(messages))
        self.exchanges += bool(messages)
        for message in messages:
            self.down[message.metadata.dst_node_id] += len(wire.encode(message))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        arrived = list(self._grid.pull_messages(message_ids))
        for reply in arrived:
            self.up[reply.metadata.src_node_id] += len(wire.encode(reply))
        return arrived
