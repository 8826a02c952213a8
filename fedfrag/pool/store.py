"""A study folder's pool, in SQLite."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedfrag.errors import FedfragError
from fedfrag.learners.voter import Voter
from fedfrag.member import Member, member_id
from fedfrag.pool.committee import Committee
from fedfrag.pool.stacking import Stacker, Sums
from fedfrag.study import Study

FORMAT = 1
STUDY_FILE = "study.toml"
POOL_FILE = "pool.sqlite"

_SCHEMA = """
CREATE TABLE IF NOT EXISTS members (
    id TEXT PRIMARY KEY, site INTEGER NOT NULL, slot INTEGER NOT NULL, file BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS members_by_site ON members (site, slot);
CREATE TABLE IF NOT EXISTS versions (
    number INTEGER PRIMARY KEY, made TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP, change TEXT NOT NULL);
-- Version v is the list of members with since <= v < until.
CREATE TABLE IF NOT EXISTS terms (member TEXT NOT NULL REFERENCES members, since INTEGER NOT NULL, until INTEGER);
CREATE INDEX IF NOT EXISTS terms_by_member ON terms (member);
CREATE TABLE IF NOT EXISTS stacks (version INTEGER PRIMARY KEY, committee TEXT NOT NULL, stacker BLOB);
CREATE TABLE IF NOT EXISTS sums (
    version INTEGER NOT NULL REFERENCES stacks, site INTEGER NOT NULL, file BLOB NOT NULL,
    PRIMARY KEY (version, site));
CREATE TABLE IF NOT EXISTS costs (
    exchange TEXT NOT NULL, site INTEGER NOT NULL, up INTEGER NOT NULL, down INTEGER NOT NULL,
    cpu_seconds REAL NOT NULL);
"""
_CURRENT = "FROM members JOIN terms ON member = id WHERE until IS NULL"
_VERSION = "(SELECT coalesce(max(number), 0) FROM versions)"


class Cost(NamedTuple):
    up: int = 0
    down: int = 0
    cpu_seconds: float = 0

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        return cls(*map(sum, zip(*costs, strict=True)))


@dataclass(frozen=True)
class Snapshot:
    """One version of the pool."""

    version: int
    files: dict[str, bytes]  # by id, in order of site and slot, whatever the order of arrival
    committee: list[str]  # empty unless a stack was asked for at this version
    stacker: Stacker | None


class Store:
    def __init__(self, folder: Path, create: bool = False) -> None:
        self._path = folder / POOL_FILE
        if not (folder / STUDY_FILE).is_file() or not (create or self._path.is_file()):
            raise FedfragError(
                f"{folder} is not a study folder: it needs {STUDY_FILE} and {POOL_FILE}. "
                "Name the folder that `fedfrag simulate` printed."
            )
        self.study = Study.read(folder / STUDY_FILE)
        with self._open() as db:
            found = db.execute("PRAGMA user_version").fetchone()[0]
            if create and not found:
                db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;")
            elif found != FORMAT:
                way_out = "Upgrade fedfrag." if found else "Run the simulation again."
                raise FedfragError(f"{self._path} has format {found}, and this fedfrag reads {FORMAT}. {way_out}")

    @contextmanager
    def _open(self, begin: str = "") -> Iterator[sqlite3.Connection]:
        """A connection, whose transaction is on disk when the block ends."""
        try:
            with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as db, db:
                db.execute("PRAGMA secure_delete = ON")
                db.execute(begin)
                yield db
        except sqlite3.DatabaseError as error:
            raise FedfragError(f"{self._path} can't be used ({error}). Check the disk, or restore it.") from error

    def admit(self, site: int, files: Sequence[bytes], cost: Cost) -> None:
        """The pool's one door. All of a site's files enter or none does; each replaces its slot's member."""
        slots = {}
        for file in files:
            member = Member.from_bytes(file)
            Voter(member, self.study).check()
            slot = member.manifest.slot
            if member.manifest.site != site or slot >= self.study.members_per_site or slot in slots:
                raise FedfragError(f"Site {site} sent a member for a site or slot that is not its to fill.")
            slots[slot] = member_id(file), file
        with self._open("BEGIN IMMEDIATE") as db:
            held = dict(db.execute(f"SELECT slot, id {_CURRENT} AND site = ?", [site]))
            new = {slot: entry for slot, entry in slots.items() if held.get(slot) != entry[0]}
            if not new:
                return
            version = db.execute("INSERT INTO versions (change) VALUES (?)", [f"admit site {site}"]).lastrowid
            for slot, (name, file) in new.items():
                db.execute("UPDATE terms SET until = ? WHERE member = ? AND until IS NULL", [version, held.get(slot)])
                db.execute("INSERT OR IGNORE INTO members VALUES (?, ?, ?, ?)", [name, site, slot, file])
                db.execute("INSERT INTO terms VALUES (?, ?, NULL)", [name, version])
            db.execute("INSERT INTO costs VALUES ('member', ?, ?, ?, ?)", [site, *cost])

    def sites(self) -> set[int]:
        with self._open() as db:
            return {site for [site] in db.execute(f"SELECT site {_CURRENT}")}

    def snapshot(self) -> Snapshot:
        with self._open("BEGIN") as db:
            [version] = db.execute(f"SELECT {_VERSION}").fetchone()
            files = dict(db.execute(f"SELECT id, file {_CURRENT} ORDER BY site, slot"))
            stack = db.execute("SELECT committee, stacker FROM stacks WHERE version = ?", [version]).fetchone()
        for name, file in files.items():
            if member_id(file) != name:
                raise FedfragError(f"Member {name} in {self._path} is damaged. Restore the file from a copy.")
        committee, stacker = stack or ("[]", None)
        return Snapshot(version, files, json.loads(committee), Stacker.from_bytes(stacker) if stacker else None)

    def costs(self, exchange: str) -> dict[int, Cost]:
        """What each site spent on the exchange "member" or "sums"."""
        query = "SELECT site, sum(up), sum(down), sum(cpu_seconds) FROM costs WHERE exchange = ? GROUP BY site"
        with self._open() as db:
            return {site: Cost(*cost) for site, *cost in db.execute(query, [exchange])}

    def total_cost(self, stacked: bool) -> Cost:
        return Cost.total([*self.costs("member").values(), *(self.costs("sums").values() if stacked else ())])

    # A stack belongs to one version, so any change to the pool puts its stacker out of use.

    def open_stack(self, version: int, committee: Sequence[str]) -> set[int]:
        """Record a request for sums, and give the sites that have already answered it."""
        with self._open("BEGIN IMMEDIATE") as db:
            db.execute("INSERT OR IGNORE INTO stacks VALUES (?, ?, NULL)", [version, json.dumps(committee)])
            return {site for [site] in db.execute("SELECT site FROM sums WHERE version = ?", [version])}

    def admit_sums(self, version: int, committee: Committee, site: int, file: bytes, cost: Cost) -> None:
        Sums.from_bytes(file, committee.width, len(self.study.classes))
        with self._open("BEGIN IMMEDIATE") as db:
            if db.execute("INSERT OR IGNORE INTO sums VALUES (?, ?, ?)", [version, site, file]).rowcount:
                db.execute("INSERT INTO costs VALUES ('sums', ?, ?, ?, ?)", [site, *cost])

    def fit_stack(self, version: int, committee: Committee) -> None:
        shape = committee.width, len(self.study.classes)
        with self._open("BEGIN IMMEDIATE") as db:
            files = db.execute("SELECT file FROM sums WHERE version = ? ORDER BY site", [version])
            stacker = Stacker.fit((Sums.from_bytes(file, *shape) for [file] in files), *shape)
            db.execute("UPDATE stacks SET stacker = ? WHERE version = ?", [stacker.to_bytes(), version])
