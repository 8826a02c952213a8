"""The door that every reply from a site comes through, from the network or from a file."""

from collections.abc import Callable
from sqlite3 import Connection
from typing import Literal, NamedTuple

from flwr.app import Message

from fedfrag.deployment import limits
from fedfrag.deployment.coordinator import evaluate_request, fedavg_request, grid, mail, roster, stack_request
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.deployment.coordinator.superseding import supersede
from fedfrag.errors import FedfragError, printable
from fedfrag.federation import wire
from fedfrag.federation.strategies import OneUpload, files_in
from fedfrag.pool.store import Cost, Entry

_KINDS = {"stack": stack_request, "evaluate": evaluate_request, "fedavg": fedavg_request}


class Received(NamedTuple):
    what: str  # "members", or the kind of request that it answers
    outcome: Literal["stored", "held already", "removed", "refused by the site", "outdated"]


def receive(
    deployment: Deployment,
    holder: roster.Holder,
    encoded: bytes,
    from_file: bool = False,
    on_entry: Callable[[Entry], None] = lambda entry: None,
) -> Received:
    """Check a reply and store it with all that follows from it, or raise and change nothing.

    `on_entry` hears of members that have passed their checks, and may still refuse them.
    """
    if len(encoded) > limits.UPLOAD_BYTES:
        raise FedfragError(f"The reply has {len(encoded):,} bytes, and the limit is {limits.UPLOAD_BYTES:,}.")
    store, site, reply = deployment.store, holder.as_site(), wire.decode(encoded)
    if reply.metadata.src_node_id != site:
        raise roster.Denied(f"This is the kit of site {site}, which can't act as site {reply.metadata.src_node_id}.")
    entry = None
    if reply.metadata.message_type == OneUpload.message_type:
        on_entry(entry := store.checked(site, files_in(reply)))
    with store.writing(actor=f"site {holder.name}" * (not from_file)) as db:
        holder = roster.holding(db, holder.key)  # it may have been revoked meanwhile
        if not entry:
            return _answer(deployment, db, site, reply, len(encoded))
        # A file can lie around while its site retrains, and must not then undo that.
        is_older = from_file and reply.metadata.created_at < (holder.trained or 0)
        if is_older and not entry.files.keys() <= store.members_of(site) | store.removed(site):
            raise FedfragError(f'The pool has newer members from "{holder.name}" than this file. Nothing was changed.')
        if not store.enter(entry, Cost(up=len(encoded))):
            return Received("members", "removed" if entry.files.keys() <= store.removed(site) else "held already")
        roster.note_training(db, holder, reply.metadata.created_at)
        supersede(store, db)
    return Received("members", "stored")


def advance(deployment: Deployment, db: Connection) -> None:
    """Let each open request go on, if it waits for nobody."""
    for request in mail.open_requests(db).values():
        _KINDS[request.kind].advance(deployment, db, request)
    supersede(deployment.store, db)


def _answer(deployment: Deployment, db: Connection, site: int, reply: Message, size: int) -> Received:
    letter = mail.letter(db, reply.metadata.reply_to_message_id)
    if not letter:
        return Received("answer", "outdated")
    if letter.site != site:
        raise roster.Denied(f"This is the kit of site {site}, and that request was for another site.")
    request = next(request for request in mail.requests(db) if request.number == letter.request)
    if letter.state in ("answered", "void"):
        return Received(request.kind, "held already" if letter.state == "answered" else "outdated")
    if reply.has_error():
        mail.refuse(db, letter, printable(reply.error.reason or "No reason was given."))
    else:
        cost = Cost(size, len(grid.addressed(db, letter)))
        _KINDS[request.kind].take(deployment.store, db, request, letter, reply, cost)
    _KINDS[request.kind].advance(deployment, db, request)
    supersede(deployment.store, db)
    return Received(request.kind, "refused by the site" if reply.has_error() else "stored")
