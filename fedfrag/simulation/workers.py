"""The processes that play the sites."""

import atexit
import gc
import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import loky
from loky.backend import resource_tracker

from fedfrag.errors import FedfragError

# One thread each: more would fight over the cores, and make results depend on their number.
_ENVIRONMENT = dict.fromkeys(
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
) | {
    # Or glibc hands each batch's buffers back to the system, and faults them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}
_IDLE_SECONDS = 30


def worker_count(workers: int | None, device: str) -> int:
    """Check the options, before any slow work."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise FedfragError(f'There is no device "{device}". Write auto, cpu, mps, cuda or cuda:N.')
    if workers is not None and workers < 1:
        raise FedfragError(f"--workers is {workers}. Give 1 or more, or leave it out to use every core.")
    return workers or int(loky.cpu_count())


def executor(workers: int) -> Executor:
    """Fresh processes, not forks, that need no `__main__` guard and stay warm for the caller's next run."""
    started: Executor = loky.get_reusable_executor(
        workers, timeout=_IDLE_SECONDS, initializer=_start_worker, env=_ENVIRONMENT
    )
    return started


def stop(started: Executor) -> None:
    """End the work in hand at once. The next `executor` starts anew."""
    started.shutdown(wait=True, kill_workers=True)  # type: ignore[call-arg]


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder. It holds the user's images, so loky's tracker removes it even if we are killed."""
    with tempfile.TemporaryDirectory(prefix="fedfrag-") as folder:
        resource_tracker.register(folder, "folder")
        try:
            yield Path(folder)
        finally:
            resource_tracker.unregister(folder, "folder")


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides, and prints one line
    parent = os.getppid()

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    # Imported now, so that no method's CPU time includes it.
    gc.disable()
    import_module("fedfrag.federation.client")
    import_module("fedfrag.learners.trainer")
    gc.freeze()
    gc.enable()
    atexit.register(os._exit, 0)  # the command would otherwise wait a second for torch to unload
