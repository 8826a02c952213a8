"""The pool as a server sees it: whatever other processes have made of it by now."""

import threading

from fedfrag.pool.prediction import check_finished
from fedfrag.pool.store import Store
from fedfrag.pool.vote import Vote


class Live:
    """A vote never changes, so a caller that holds one answers from one version, whatever happens meanwhile."""

    def __init__(self, store: Store) -> None:
        self.store, self._lock = store, threading.Lock()
        self._vote: Vote | None = None
        self._state: object = None

    def vote(self) -> Vote:
        with self._lock:
            with self.store.reading():
                state = self.store.revision(), self.store.study
                if self._vote and state == self._state:
                    return self._vote
                earlier, self._vote = self._vote, None
                check_finished(self.store)
                snapshot = self.store.snapshot(self.store.answering())
            self._vote, self._state = Vote(snapshot, state[1], earlier=earlier), state
            return self._vote
