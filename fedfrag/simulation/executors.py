"""Where the sites' work runs. `cluster` has the other kind."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from fedfrag.simulation import workers

T = TypeVar("T")

IN_FLIGHT = 256  # tasks at a time. Each holds a message or a fragment, so memory would otherwise grow with the sites


class SiteExecutor(ABC):
    @abstractmethod
    def submit(self, site: int | None, work: Callable[..., T], *arguments: object) -> Future[T]:
        """Call `work` with a folder of fragments that has this site's, or all for None, and then the arguments."""

    @abstractmethod
    def close(self, failed: bool) -> None: ...


class LocalExecutor(SiteExecutor):
    def __init__(self, fragments: Path, count: int, on_cuda: bool) -> None:
        self._fragments, self._workers = fragments, workers.executor(count, on_cuda)
        self._call: Callable[..., Any] = operator.call if on_cuda else workers.with_trainer

    def submit(self, site: int | None, work: Callable[..., T], *arguments: object) -> Future[T]:
        return self._workers.submit(self._call, work, self._fragments, *arguments)

    def close(self, failed: bool) -> None:
        if failed:
            workers.stop(self._workers)
