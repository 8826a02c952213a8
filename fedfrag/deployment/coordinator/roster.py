"""Who was invited, and which kit is theirs now."""

import hashlib
from datetime import datetime
from sqlite3 import Connection
from typing import NamedTuple

from fedfrag.data.images import plain
from fedfrag.deployment.addresses import Address
from fedfrag.errors import FedfragError, suggestion
from fedfrag.study import Study

_HOLDERS = "SELECT name, site, key, expires, terms, trained FROM holders"


class Denied(FedfragError):
    """The caller may not do this, however often it tries."""


class Holder(NamedTuple):
    name: str
    site: int | None  # None for one that may only predict
    key: str | None  # None once revoked
    expires: str
    terms: str  # of the study in its kit
    trained: float | None  # when its members were made, by its own clock

    def as_site(self) -> int:
        if self.site is None:
            raise Denied(f'The kit of "{self.name}" is for prediction only. Ask the coordinator for a site\'s kit.')
        return self.site


def terms_of(study: Study) -> str:
    """A digest of all that a site takes from its kit's study."""
    return hashlib.sha256((study.for_training() + ",".join(sorted(study.allow))).encode()).hexdigest()[:16]


def holders(db: Connection) -> list[Holder]:
    return [Holder(*row) for row in db.execute(f"{_HOLDERS} ORDER BY site IS NULL, site, plain")]


def holding(db: Connection, key: str | None) -> Holder:
    row = db.execute(f"{_HOLDERS} WHERE key = ?", [key]).fetchone()
    if not row:
        raise Denied("This kit has been revoked or replaced. Ask the coordinator for a new one.")
    return Holder(*row)


def find(db: Connection, name: str) -> Holder | None:
    """Names that differ only in case or in how they were typed are one site, with one vote."""
    row = db.execute(f"{_HOLDERS} WHERE plain = ?", [plain(name)]).fetchone()
    return Holder(*row) if row else None


def enrol(
    db: Connection, name: str, is_site: bool, key: str, expires: datetime, address: Address, study: Study
) -> Holder:
    """Give `name` this key in place of any other. A new site gets the next number, for good."""
    [number] = db.execute("SELECT count(site) FROM holders").fetchone()
    db.execute(
        "INSERT INTO holders VALUES (?, ?, ?, ?, ?, ?, ?, NULL) "
        "ON CONFLICT (plain) DO UPDATE SET key = excluded.key, expires = excluded.expires, terms = excluded.terms",
        [plain(name), name, number if is_site else None, key, f"{expires:%Y-%m-%d}", study.hash, terms_of(study)],
    )
    db.execute("INSERT OR REPLACE INTO addresses VALUES (?)", [str(address)])
    return holding(db, key)


def named(db: Connection, name: str) -> Holder:
    holder = find(db, name)
    if not holder:
        known = suggestion(name, [holder.name for holder in holders(db)], "names")
        raise FedfragError(f'Nobody called "{name}" was invited. {known}')
    return holder


def revoke(db: Connection, holder: Holder) -> None:
    db.execute("UPDATE holders SET key = NULL WHERE plain = ?", [plain(holder.name)])


def note_renewal(db: Connection, holder: Holder, expires: datetime) -> None:
    db.execute("UPDATE holders SET expires = ? WHERE key = ?", [f"{expires:%Y-%m-%d}", holder.key])


def note_training(db: Connection, holder: Holder, trained: float | None) -> None:
    db.execute("UPDATE holders SET trained = ? WHERE site = ?", [trained, holder.site])


def addresses(db: Connection) -> list[Address]:
    """Every address that a kit was given, the latest last."""
    return [Address.parse(address) for [address] in db.execute("SELECT address FROM addresses ORDER BY rowid")]
