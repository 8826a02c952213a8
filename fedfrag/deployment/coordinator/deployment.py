"""A study folder that real sites can join."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Self

from fedfrag.deployment import certificates
from fedfrag.deployment.certificates import Authority
from fedfrag.errors import FedfragError
from fedfrag.files import write_private
from fedfrag.pool.store import POOL_FILE, STUDY_FILE, Store
from fedfrag.study import Study

FORMAT = 1
AUTHORITY_FILE = "authority.pem"

# In the pool's own file, so that a reply and all that follows from it are one transaction.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE deployment (format INTEGER NOT NULL);
INSERT INTO deployment VALUES ({FORMAT});
-- `key` is that of the one kit that works, or NULL once it is revoked. `study_hash` and `terms` are of its study.
CREATE TABLE holders (
    plain TEXT PRIMARY KEY, name TEXT NOT NULL, site INTEGER UNIQUE, key TEXT UNIQUE, expires TEXT NOT NULL,
    study_hash TEXT NOT NULL, terms TEXT NOT NULL, trained REAL);
CREATE TABLE addresses (address TEXT NOT NULL UNIQUE);
CREATE TABLE requests (
    number INTEGER PRIMARY KEY, kind TEXT NOT NULL, state TEXT NOT NULL, settings TEXT NOT NULL,
    round INTEGER NOT NULL);
CREATE TABLE contents (digest TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE mail (
    id TEXT PRIMARY KEY, request INTEGER NOT NULL REFERENCES requests, round INTEGER NOT NULL,
    site INTEGER NOT NULL, type TEXT NOT NULL, digest TEXT NOT NULL, state TEXT NOT NULL, refusal TEXT, reply BLOB);
CREATE INDEX mail_by_state ON mail (state, site);
CREATE INDEX mail_by_round ON mail (request, round);
COMMIT;
"""


class Deployment:
    def __init__(self, study: str | Path | Store) -> None:
        self.store = study if isinstance(study, Store) else Store(Path(study).expanduser())
        self.folder = self.store.folder
        if not self.store.is_deployment:
            raise FedfragError(
                f"{self.folder} is a simulation, which has no real sites. Use `fedfrag init`, or for stacking and "
                "evaluation run `simulate` again with --stack or --evaluate."
            )
        with self.store.reading() as db:
            if db.execute("SELECT format FROM deployment").fetchone()[0] != FORMAT:
                raise FedfragError(f"{self.folder} was written by a newer fedfrag. Upgrade.")
        self.adopt(self.study)
        path = self.folder / AUTHORITY_FILE
        try:
            self.authority = Authority.from_pem(content := path.read_bytes(), content)
        except (OSError, ValueError) as error:
            raise FedfragError(f"{path} can't be read. Run as its owner, or restore it from a backup.") from error

    @classmethod
    def create(cls, folder: Path, study: Study) -> Self:
        check_unused(folder)
        authority = Authority.new()
        write_private(folder / AUTHORITY_FILE, authority.key_pem + certificates.pem(authority.certificate))
        write_private(folder / STUDY_FILE, study.to_toml().encode())
        write_private(folder / POOL_FILE, b"")
        Store(folder, create=True)
        with closing(sqlite3.connect(folder / POOL_FILE)) as db:
            db.executescript(_SCHEMA)
        return cls(folder)

    @property
    def study(self) -> Study:
        return self.store.study

    def adopt(self, study: Study) -> None:
        """Go by the study file as it is now, unless its members would not fit those of a kit."""
        with self.store.reading() as db:
            if db.execute("SELECT 1 FROM holders WHERE study_hash != ?", [study.hash]).fetchone():
                raise FedfragError(
                    f"The classes, image size, channels or resizing in {self.folder / STUDY_FILE} are not those in "
                    "the kits. Put them back, as any kit shows them, or start a new study."
                )
        self.store.study = study

    def model_folder(self, request: int) -> Path:
        """Where a FedAvg request leaves its model."""
        return self.folder / f"fedavg-{request}"

    @property
    def uploads(self) -> Path:
        return self.folder / "uploads"


def check_unused(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(entry.name != "lost+found" for entry in folder.iterdir())):
        raise FedfragError(f"{folder} already exists and is not empty. Name a new folder; nothing was changed.")
