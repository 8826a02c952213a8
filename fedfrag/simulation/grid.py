"""A Flower grid whose nodes are tasks on an executor."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import replace
from itertools import count
from pathlib import Path

from flwr.app import Context, Error, Message

from fedfrag.errors import FedfragError
from fedfrag.federation import client, wire
from fedfrag.federation.grids import BaseGrid
from fedfrag.simulation.executors import IN_FLIGHT, SiteExecutor


class ExecutorGrid(BaseGrid):
    """Messages cross as bytes, as on a network. Nodes start in the order of `contexts`: put slow ones first."""

    def __init__(self, executor: SiteExecutor, contexts: Mapping[int, Context], on_reply: Callable[[], None]) -> None:
        super().__init__()
        self._executor, self._contexts, self._on_reply = executor, dict(contexts), on_reply
        self._places = {node: place for place, node in enumerate(contexts)}
        self._ids = count()
        self._queued: deque[Message] = deque()
        self._running: dict[Future[tuple[bytes, Context, float]], str] = {}
        self._finished: dict[str, Message] = {}
        self.cpu_seconds: defaultdict[int, float] = defaultdict(float)

    def get_node_ids(self) -> list[int]:
        return sorted(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        for message in messages:
            wire.stamp(message, f"{next(self._ids):08x}")
        self._queued.extend(sorted(messages, key=lambda message: self._places[message.metadata.dst_node_id]))
        self._start_more()
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """It waits a little for a reply, which is then passed on at once."""
        for future in wait(self._running, 0.5, FIRST_COMPLETED).done:
            try:
                reply, context, seconds = future.result()
            except BrokenExecutor as error:
                raise FedfragError(
                    "A worker died, most likely for lack of memory. Run this again with fewer --workers."
                ) from error
            self._contexts[context.node_id] = context
            self.cpu_seconds[context.node_id] += seconds
            self._finished[self._running.pop(future)] = wire.decode(reply)
            self._on_reply()
        self._start_more()
        wanted = message_ids if isinstance(message_ids, set) else set(message_ids)
        return [self._finished.pop(name) for name in sorted(self._finished) if name in wanted]

    def _start_more(self) -> None:
        while self._queued and len(self._running) < IN_FLIGHT:
            node = (message := self._queued.popleft()).metadata.dst_node_id
            future = self._executor.submit(node, answer, wire.encode(message), self._contexts[node])
            self._running[future] = message.metadata.message_id


def answer(fragments: Path, encoded: bytes, context: Context) -> tuple[bytes, Context, float]:
    """In a worker: the ClientApp's reply, the node's state after it, and the CPU time."""
    wire.start_run()
    started, message = time.thread_time(), wire.decode(encoded)
    context = replace(context, node_config=context.node_config | {"fragments": str(fragments)})
    try:
        reply = client.app(message, context)
    except FedfragError as error:
        reply = Message(Error(0, str(error)), reply_to=message)
    return wire.encode(reply), context, time.thread_time() - started
