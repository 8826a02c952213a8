"""A study folder's pool, in SQLite."""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedfrag.errors import FedfragError, StorageError
from fedfrag.learners.voter import Voter
from fedfrag.member import Member, manifest_of, member_id
from fedfrag.pool import claims
from fedfrag.pool.stacking import Stacker, Sums, emphasis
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
    ever_stacked: bool

    def notes(self) -> tuple[str, ...]:
        """Why the default rule answers, where the stacked vote was asked for."""
        if self.stacker or not self.ever_stacked:
            return ()
        cause = "Too few sums are in" if self.committee else "The pool has changed since sums were asked for"
        return (f"{cause}, so the pairwise rule answers in place of the stacked vote.",)


@dataclass(frozen=True)
class Entry:
    """A site's members, checked. Both are by id."""

    site: int
    files: dict[str, bytes]
    voters: dict[str, Voter]


class Store:
    def __init__(self, folder: Path, create: bool = False) -> None:
        self._path, self._thread = folder / POOL_FILE, threading.local()
        if folder.is_file():
            raise FedfragError(f"{folder} is a file, and this needs a study folder. A kit is for `join` and `predict`.")
        if not (folder / STUDY_FILE).is_file() or not (create or self._path.is_file()):
            raise FedfragError(
                f"{folder} is not a study folder: it needs {STUDY_FILE} and {POOL_FILE}. "
                "Name a folder that `fedfrag simulate` or `fedfrag init` made."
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
        """A connection, whose transaction is on disk when the block ends. A block within another joins it."""
        if outer := getattr(self._thread, "db", None):
            yield outer
            return
        try:
            with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as db, db:
                db.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
                self._thread.db = db.execute(begin).connection
                yield db
        except sqlite3.DatabaseError as error:
            raise StorageError(f"{self._path} can't be used ({error}). Check the disk, or restore it.") from error
        finally:
            self._thread.db = None

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._open("BEGIN")

    def writing(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._open("BEGIN IMMEDIATE")

    def admit(self, site: int, files: Sequence[bytes], cost: Cost) -> None:
        """The pool's one door. All of a site's files enter or none does, and they replace its earlier members."""
        self.enter(self.checked(site, files), cost)

    def checked(self, site: int, files: Sequence[bytes]) -> Entry:
        """The slow half of `admit`, which needs no lock."""
        entry, slots = Entry(site, {}, {}), set(range(self.study.members_per_site))
        for file in files:
            voter = Voter(Member.from_bytes(file), self.study)
            voter.check()
            if voter.member.manifest.site != site or voter.member.manifest.slot not in slots:
                raise FedfragError(f"Site {site} sent a member for a site or slot that is not its to fill.")
            slots.remove(voter.member.manifest.slot)
            name = member_id(file)
            entry.files[name], entry.voters[name] = file, voter
        if len({voter.member.manifest.class_counts for voter in entry.voters.values()}) != 1:
            raise FedfragError(f"The members from site {site} must all have the same class counts. Train them again.")
        return entry

    def enter(self, entry: Entry, cost: Cost) -> bool:
        """Whether the pool changed: a repeated entry changes nothing."""
        with self.writing() as db:
            held = self.members_of(entry.site)
            if held == entry.files.keys():
                return False
            version = db.execute("INSERT INTO versions (change) VALUES (?)", [f"admit site {entry.site}"]).lastrowid
            for name in held - entry.files.keys():
                db.execute("UPDATE terms SET until = ? WHERE member = ? AND until IS NULL", [version, name])
            for name in sorted(entry.files.keys() - held):
                row = [name, entry.site, entry.voters[name].member.manifest.slot, entry.files[name]]
                db.execute("INSERT OR IGNORE INTO members VALUES (?, ?, ?, ?)", row)
                db.execute("INSERT INTO terms VALUES (?, ?, NULL)", [name, version])
            self.spend("member", entry.site, cost)
        return True

    def members_of(self, site: int) -> set[str]:
        with self._open() as db:
            return {name for [name] in db.execute(f"SELECT id {_CURRENT} AND site = ?", [site])}

    def class_counts(self, site: int | None = None) -> dict[int, tuple[int, ...]]:
        """What each site claims, or only the one."""
        query = f"SELECT site, file {_CURRENT}" + ("" if site is None else f" AND site = {site:d}")
        with self._open() as db:
            return {own: manifest_of(file).counts(len(self.study.classes)) for own, file in db.execute(query)}

    def version(self) -> int:
        with self._open() as db:
            number: int = db.execute("SELECT coalesce(max(number), 0) FROM versions").fetchone()[0]
        return number

    def sites(self) -> set[int]:
        with self._open() as db:
            return {site for [site] in db.execute(f"SELECT site {_CURRENT}")}

    def snapshot(self) -> Snapshot:
        with self.reading() as db:
            version, ever_stacked = self.version(), bool(db.execute("SELECT 1 FROM stacks").fetchone())
            files = dict(db.execute(f"SELECT id, file {_CURRENT} ORDER BY site, slot"))
            stack = db.execute("SELECT committee, stacker FROM stacks WHERE version = ?", [version]).fetchone()
        for name, file in files.items():
            if member_id(file) != name:
                raise FedfragError(f"Member {name} in {self._path} is damaged. Restore the file from a copy.")
        committee, stacker = stack or ("[]", None)
        fitted = Stacker.from_bytes(stacker) if stacker else None
        return Snapshot(version, files, json.loads(committee), fitted, ever_stacked)

    def spend(self, exchange: str, site: int, cost: Cost) -> None:
        with self.writing() as db:
            db.execute("INSERT INTO costs VALUES (?, ?, ?, ?, ?)", [exchange, site, *cost])

    def costs(self, exchange: str) -> dict[int, Cost]:
        """What each site spent on the exchange "member", "sums" or "fedavg"."""
        query = "SELECT site, sum(up), sum(down), sum(cpu_seconds) FROM costs WHERE exchange = ? GROUP BY site"
        with self._open() as db:
            return {site: Cost(*cost) for site, *cost in db.execute(query, [exchange])}

    def total_cost(self, stacked: bool) -> Cost:
        return Cost.total([*self.costs("member").values(), *(self.costs("sums").values() if stacked else ())])

    # A stack belongs to one version, so any change to the pool puts its stacker out of use.

    def stack_progress(self, version: int) -> tuple[int, int]:
        """How many stacks were ever opened, and how many sums this version's has."""
        query = "SELECT (SELECT count(*) FROM stacks), count(*) FROM sums WHERE version = ?"
        with self._open() as db:
            progress: tuple[int, int] = db.execute(query, [version]).fetchone()
        return progress

    def is_stacked(self) -> bool:
        with self.reading() as db:
            query = "SELECT 1 FROM stacks WHERE version = ? AND stacker IS NOT NULL"
            return bool(db.execute(query, [self.version()]).fetchone())

    def open_stack(self, version: int, committee: Sequence[str]) -> set[int]:
        """Record a request for sums, and give the sites that have already answered it."""
        with self.writing() as db:
            db.execute("INSERT OR IGNORE INTO stacks VALUES (?, ?, NULL)", [version, json.dumps(committee)])
            return self.summed(version)

    def summed(self, version: int) -> set[int]:
        with self._open() as db:
            return {site for [site] in db.execute("SELECT site FROM sums WHERE version = ?", [version])}

    def admit_sums(self, version: int, width: int, site: int, file: bytes, cost: Cost) -> None:
        sums = Sums.from_bytes(file, width, len(self.study.classes))
        with self.writing() as db:
            if (sums.counts > np.array(self.class_counts(site)[site])[sums.classes]).any():
                raise FedfragError(f"The sums from site {site} count more images than its member does. Join again.")
            if db.execute("INSERT OR IGNORE INTO sums VALUES (?, ?, ?)", [version, site, file]).rowcount:
                self.spend("sums", site, cost)

    def fit_stack(self, version: int, width: int) -> None:
        shape = width, len(self.study.classes)
        with self.writing() as db:
            claimed = self.class_counts()
            believed = claims.believed(claimed, self.study.trusted_sites)
            stressed = emphasis(believed)
            sums = (
                Sums.from_bytes(file, *shape).weighted(believed[site].sum() / sum(claimed[site]), stressed[site])
                for site, file in db.execute("SELECT site, file FROM sums WHERE version = ? ORDER BY site", [version])
            )
            stacker = Stacker.fit(sums, *shape)
            db.execute("UPDATE stacks SET stacker = ? WHERE version = ?", [stacker.to_bytes(), version])
