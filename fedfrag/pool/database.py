"""A study folder's SQLite file: its tables and its transactions."""

import getpass
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from fedfrag.errors import FedfragError, StorageError

FORMAT = 3
VALIDATION = -1  # stands for the coordinator's own images, among the sites that scored a version

_ADDED = {
    1: """
CREATE TABLE members (id TEXT PRIMARY KEY, site INTEGER NOT NULL, slot INTEGER NOT NULL, file BLOB NOT NULL);
CREATE INDEX members_by_site ON members (site, slot);
CREATE TABLE versions (number INTEGER PRIMARY KEY, made TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP, change TEXT NOT NULL);
-- Version v is the list of members with since <= v < until.
CREATE TABLE terms (member TEXT NOT NULL REFERENCES members, since INTEGER NOT NULL, until INTEGER);
CREATE INDEX terms_by_member ON terms (member);
CREATE TABLE stacks (version INTEGER PRIMARY KEY, committee TEXT NOT NULL, stacker BLOB);
CREATE TABLE sums (
    version INTEGER NOT NULL REFERENCES stacks, site INTEGER NOT NULL, file BLOB NOT NULL,
    PRIMARY KEY (version, site));
CREATE TABLE costs (
    exchange TEXT NOT NULL, site INTEGER NOT NULL, up INTEGER NOT NULL, down INTEGER NOT NULL,
    cpu_seconds REAL NOT NULL)
""",
    2: """
ALTER TABLE stacks ADD COLUMN seating TEXT;
-- A narrowed stack has lost members, and is not the one that a request would make for the others.
ALTER TABLE stacks ADD COLUMN narrowed INTEGER NOT NULL DEFAULT 0;
CREATE TABLE log (
    number INTEGER PRIMARY KEY, made TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP, actor TEXT NOT NULL,
    action TEXT NOT NULL, version INTEGER NOT NULL, detail TEXT NOT NULL);
INSERT INTO log SELECT NULL, made, '', 'admit', number, substr(change, 7) FROM versions;
INSERT INTO log (actor, action, version, detail)
    SELECT '', 'stack', version, 'a committee, sent to the sites' FROM stacks;
-- The sites of which something left with an entry of the log.
CREATE TABLE copies (site INTEGER NOT NULL, entry INTEGER NOT NULL REFERENCES log, PRIMARY KEY (site, entry));
INSERT OR IGNORE INTO copies SELECT site, log.number FROM log JOIN stacks USING (version), json_each(committee)
    JOIN members ON members.id = value WHERE action = 'stack';
CREATE TABLE removals (member TEXT PRIMARY KEY REFERENCES members);
CREATE TABLE withdrawals (site INTEGER PRIMARY KEY);
CREATE TABLE pin (version INTEGER NOT NULL);
-- Scores are used once `needed` sites have sent theirs, and while the study's `trusted` sites are the same.
CREATE TABLE scores (
    version INTEGER NOT NULL, rule TEXT NOT NULL, site INTEGER NOT NULL, needed INTEGER NOT NULL, source TEXT NOT NULL,
    trusted TEXT NOT NULL, bins BLOB NOT NULL, file BLOB NOT NULL, PRIMARY KEY (version, rule, site))
""",
    3: """
-- Members that were faulty at the last withdrawal, which erased the scores that had shown it.
CREATE TABLE faults (member TEXT PRIMARY KEY REFERENCES members)
""",
}


class Database:
    def __init__(self, path: Path, create: bool) -> None:
        self.path, self._thread = path, threading.local()
        with self.reading() as db:
            found = db.execute("PRAGMA user_version").fetchone()[0]
        if found > FORMAT or not (found or create):
            way_out = "Upgrade fedfrag." if found else "Run the simulation again."
            raise FedfragError(f"{path} has format {found}, and this fedfrag reads {FORMAT}. {way_out}")
        if found < FORMAT:
            with self.writing() as db:
                for step in range(db.execute("PRAGMA user_version").fetchone()[0], FORMAT):
                    for statement in _ADDED[step + 1].split(";"):
                        db.execute(statement)
                db.execute(f"PRAGMA user_version = {FORMAT}")

    @contextmanager
    def _open(self, begin: str, actor: str = "") -> Iterator[sqlite3.Connection]:
        """A connection, whose transaction is on disk when the block ends. A block within another joins it."""
        if outer := getattr(self._thread, "db", None):
            yield outer
            return
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as db, db:
                self._thread.db, self._thread.actor = db, actor
                db.executescript(begin)
                yield db
        except sqlite3.DatabaseError as error:
            raise StorageError(f"{self.path} can't be used ({error}). Check the disk, or restore it.") from error
        finally:
            self._thread.db = None

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._open("BEGIN")

    def writing(self, actor: str = "") -> AbstractContextManager[sqlite3.Connection]:
        """The log puts what is done down to `actor`, or else to the user who runs this process."""
        safely = "PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON"
        return self._open(f"{safely}; BEGIN IMMEDIATE", actor)

    def version(self) -> int:
        with self.reading() as db:
            number: int = db.execute("SELECT coalesce(max(number), 0) FROM versions").fetchone()[0]
        return number

    def log(self, action: str, detail: str, version: int | None = None, copied: Iterable[int] = ()) -> None:
        """`copied` are the sites whose members, or anything made from them, leave the folder by this action."""
        with self.writing() as db:
            row = [self._thread.actor or _user(), action, version or self.version(), detail]
            entry = db.execute("INSERT INTO log (actor, action, version, detail) VALUES (?, ?, ?, ?)", row).lastrowid
            db.executemany("INSERT INTO copies VALUES (?, ?)", [(site, entry) for site in set(copied)])

    def log_has(self, *actions: str) -> bool:
        query = f"SELECT 1 FROM log WHERE action IN ({', '.join('?' * len(actions))})"
        with self.reading() as db:
            return bool(db.execute(query, actions).fetchone())

    def revision(self) -> int:
        """It grows with everything that bears on the answers, since all of that is logged."""
        with self.reading() as db:
            number: int = db.execute("SELECT coalesce(max(number), 0) FROM log").fetchone()[0]
        return number

    def scrub(self) -> None:
        """Leave nothing that was deleted in the file or its log. Moving rows leaves copies that deleting misses."""
        with self._open("PRAGMA synchronous = EXTRA; VACUUM") as db:
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise StorageError(f"Another program keeps {self.path} busy. End it, and run this again to finish.")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run as a number that has no name
        return ""
