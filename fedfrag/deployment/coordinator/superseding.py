"""Closing the requests that are about a pool, or a stacked vote, that no longer answers."""

import hashlib
from sqlite3 import Connection

from fedfrag.deployment.coordinator import mail
from fedfrag.pool import rules, stacks
from fedfrag.pool.store import Store


def supersede(store: Store, db: Connection) -> None:
    for request in mail.open_requests(db).values():
        if _is_outdated(store, request):
            mail.close(db, request, "superseded")


def stacker_digest(store: Store, version: int) -> str:
    return hashlib.sha256(stacks.stacker_file(store, version)).hexdigest()[:16]


def _is_outdated(store: Store, request: mail.Request) -> bool:
    settings = request.settings
    if request.kind != "evaluate":
        return request.kind == "stack" and settings["version"] != store.version()
    # Counts for `pairwise` hold whatever becomes of the stacked vote.
    is_refitted = settings["rule"] == rules.STACKED and settings["stacker"] != stacker_digest(
        store, settings["version"]
    )
    return is_refitted or settings["version"] not in (store.version(), store.pinned())
