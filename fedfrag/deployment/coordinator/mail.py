"""Requests, and the messages that wait for each site. They are on disk, so nobody has to be online."""

import hashlib
import json
import secrets
from collections.abc import Collection, Iterable
from sqlite3 import Connection
from typing import Any, Literal, NamedTuple

from fedfrag.study import Request as Kind

State = Literal["open", "done", "cancelled", "superseded", "failed"]

_LETTERS = "SELECT id, request, site, type, digest, state FROM mail"
_UNANSWERED = "state IN ('owed', 'refused')"


class Request(NamedTuple):
    number: int
    kind: Kind
    state: State
    settings: dict[str, Any]
    round: int


class Letter(NamedTuple):
    """One message to one site."""

    id: str
    request: int
    site: int
    type: str
    digest: str  # of its content, which a round's letters share
    state: Literal["owed", "answered", "refused", "void"]


def requests(db: Connection) -> list[Request]:
    rows = db.execute("SELECT number, kind, state, settings, round FROM requests ORDER BY number")
    return [Request(number, kind, state, json.loads(settings), round) for number, kind, state, settings, round in rows]


def open_requests(db: Connection) -> dict[str, Request]:
    """By kind: at most one of each is open."""
    return {request.kind: request for request in requests(db) if request.state == "open"}


def add_request(db: Connection, kind: Kind, settings: dict[str, Any]) -> Request:
    db.execute("INSERT INTO requests VALUES (NULL, ?, 'open', ?, 1)", [kind, json.dumps(settings)])
    return open_requests(db)[kind]


def amend(db: Connection, request: Request, **settings: object) -> Request:
    amended = request._replace(settings=request.settings | settings)
    db.execute("UPDATE requests SET settings = ? WHERE number = ?", [json.dumps(amended.settings), request.number])
    return amended


def next_round(db: Connection, request: Request) -> Request:
    _clear(db, request)
    db.execute("UPDATE requests SET round = round + 1 WHERE number = ?", [request.number])
    return request._replace(round=request.round + 1)


def close(db: Connection, request: Request, state: State) -> None:
    _clear(db, request)
    db.execute("UPDATE requests SET state = ? WHERE number = ?", [state, request.number])


def _clear(db: Connection, request: Request) -> None:
    db.execute(f"UPDATE mail SET state = 'void' WHERE request = ? AND {_UNANSWERED}", [request.number])
    db.execute("UPDATE mail SET reply = NULL WHERE request = ? AND round = ?", [request.number, request.round])
    db.execute(
        "DELETE FROM contents WHERE digest NOT IN (SELECT digest FROM mail JOIN requests ON request = number "
        "AND mail.round = requests.round WHERE requests.state = 'open' AND number != ?)",
        [request.number],
    )


def keep(db: Connection, content: bytes) -> str:
    digest = hashlib.sha256(content).hexdigest()
    db.execute("INSERT OR IGNORE INTO contents VALUES (?, ?)", [digest, content])
    return digest


def content(db: Connection, digest: str) -> bytes:
    found: bytes = db.execute("SELECT content FROM contents WHERE digest = ?", [digest]).fetchone()[0]
    return found


def post(db: Connection, request: Request, site: int, message_type: str, digest: str) -> str:
    name = secrets.token_hex(8)  # a counter would repeat itself after a restore
    row = [name, request.number, request.round, site, message_type, digest]
    db.execute("INSERT INTO mail VALUES (?, ?, ?, ?, ?, ?, 'owed', NULL, NULL)", row)
    return name


def letter(db: Connection, name: str) -> Letter | None:
    row = db.execute(f"{_LETTERS} WHERE id = ?", [name]).fetchone()
    return Letter(*row) if row else None


def letters(db: Connection, request: Request) -> list[Letter]:
    """Those of the request's current round, by site."""
    rows = db.execute(f"{_LETTERS} WHERE request = ? AND round = ? ORDER BY site", [request.number, request.round])
    return [Letter(*row) for row in rows]


def waiting_for(db: Connection, site: int, passed: Collection[str] = ()) -> list[Letter]:
    """A refused letter is offered again, since the site may have put the cause right."""
    rows = db.execute(f"{_LETTERS} WHERE {_UNANSWERED} AND site = ? ORDER BY request", [site])
    return [Letter(*row) for row in rows if row[0] not in passed]


def owing_sites(db: Connection) -> set[int]:
    return {site for [site] in db.execute("SELECT site FROM mail WHERE state = 'owed'")}


def refusals(db: Connection, request: Request) -> dict[int, str]:
    """The reasons, by site, from any round."""
    return dict(db.execute("SELECT site, refusal FROM mail WHERE request = ? AND refusal NOT NULL", [request.number]))


def replies(db: Connection, names: Iterable[str]) -> list[bytes]:
    rows = (db.execute("SELECT reply FROM mail WHERE id = ?", [name]).fetchone() for name in names)
    return [reply for [reply] in rows if reply]


def answer(db: Connection, letter: Letter, reply: bytes | None) -> None:
    db.execute("UPDATE mail SET state = 'answered', refusal = NULL, reply = ? WHERE id = ?", [reply, letter.id])


def refuse(db: Connection, letter: Letter, reason: str) -> None:
    db.execute("UPDATE mail SET state = 'refused', refusal = ? WHERE id = ?", [reason, letter.id])


def excuse(db: Connection, site: int) -> None:
    db.execute(f"UPDATE mail SET state = 'void' WHERE site = ? AND {_UNANSWERED}", [site])


def answered_by(db: Connection, site: int) -> set[int]:
    """The requests that a site has answered in any round."""
    return {number for [number] in db.execute("SELECT request FROM mail WHERE site = ? AND state = 'answered'", [site])}
