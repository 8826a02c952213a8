"""A Flower grid whose nodes are tasks on an executor."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future
from itertools import count

from flwr.app import Context, Error, Message

from fedfrag.errors import FedfragError
from fedfrag.federation import client, wire
from fedfrag.federation.grids import BaseGrid


class ExecutorGrid(BaseGrid):
    """Messages cross as bytes, as on a network. Nodes start in the order of `contexts`: put slow ones first."""

    def __init__(self, executor: Executor, contexts: Mapping[int, Context], on_reply: Callable[[], None]) -> None:
        super().__init__()
        self._executor, self._contexts, self._on_reply = executor, dict(contexts), on_reply
        self._places = {node: place for place, node in enumerate(contexts)}
        self._ids = count()
        self._running: dict[str, Future[tuple[bytes, Context, float]]] = {}
        self.cpu_seconds: defaultdict[int, float] = defaultdict(float)

    def get_node_ids(self) -> list[int]:
        return sorted(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        for message in messages:
            wire.stamp(message, f"{next(self._ids):08x}")
        for message in sorted(messages, key=lambda message: self._places[message.metadata.dst_node_id]):
            context = self._contexts[message.metadata.dst_node_id]
            self._running[message.metadata.message_id] = self._executor.submit(answer, wire.encode(message), context)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        arrived = []
        for name in [name for name in message_ids if self._running[name].done()]:
            try:
                reply, context, seconds = self._running.pop(name).result()
            except BrokenExecutor as error:
                raise FedfragError(
                    "A worker died, most likely for lack of memory. Run this again with fewer --workers."
                ) from error
            self._contexts[context.node_id] = context
            self.cpu_seconds[context.node_id] += seconds
            arrived.append(wire.decode(reply))
            self._on_reply()
        return arrived


def answer(encoded: bytes, context: Context) -> tuple[bytes, Context, float]:
    """In a worker: the ClientApp's reply, the node's state after it, and the CPU time."""
    wire.start_run()
    started, message = time.thread_time(), wire.decode(encoded)
    try:
        reply = client.app(message, context)
    except FedfragError as error:
        reply = Message(Error(0, str(error)), reply_to=message)
    return wire.encode(reply), context, time.thread_time() - started
