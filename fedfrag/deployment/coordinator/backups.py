"""One file with all that a deployment needs to go on: the study, the authority's key, the pool and the roster."""

import re
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fedfrag.deployment.coordinator.deployment import AUTHORITY_FILE, Deployment, check_unused
from fedfrag.errors import FedfragError, StorageError
from fedfrag.files import private_file
from fedfrag.pool.store import POOL_FILE, STUDY_FILE, Store

_MARK = b"fedfrag backup 1"
_NAMES = re.compile(rf"(fedavg-\d+/)?({re.escape(STUDY_FILE)}|{re.escape(POOL_FILE)})|{re.escape(AUTHORITY_FILE)}")


@dataclass(frozen=True)
class Copy:
    path: str
    version: int
    members: int


def backup(study: str | Path, file: str | Path) -> Copy:
    """Copy a study as it is at one moment, also while it is served. The file holds the authority's key."""
    store, path = Deployment(study).store, Path(file).expanduser()
    folder = store.folder
    if path.exists():
        raise FedfragError(f"{path} already exists. Choose another name; nothing was changed.")
    names = [found.relative_to(folder).as_posix() for found in sorted([*folder.glob("*"), *folder.glob("*/*")])]
    with private_file(path) as out, tempfile.TemporaryDirectory(dir=path.parent, prefix=".fedfrag-") as scratch:
        with zipfile.ZipFile(out, "w") as archive:
            archive.comment = _MARK
            for name in filter(_NAMES.fullmatch, names):
                (copy := Path(scratch, name)).parent.mkdir(exist_ok=True)
                (_copy_database if copy.name == POOL_FILE else shutil.copyfile)(folder / name, copy)
                archive.write(copy, name)
        found = _verified(Path(scratch), path, path, logged_in=store)
    return found


def restore(file: str | Path, study: str | Path) -> Copy:
    """Make a new study folder from a backup. The sites' kits work with it as they did then."""
    path, folder = Path(file).expanduser(), Path(study).expanduser()
    check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.comment != _MARK or not all(map(_NAMES.fullmatch, archive.namelist())):
                    raise zipfile.BadZipFile("it is of another kind or version")
                for name in archive.namelist():
                    with archive.open(name) as source, private_file(Path(scratch, name)) as target:
                        shutil.copyfileobj(source, target)
            found = _verified(Path(scratch), folder, path)
        except (FedfragError, zipfile.BadZipFile, zlib.error) as error:
            raise FedfragError(f"{path} is not a whole backup ({error}). Use another copy.") from error
        for entry in sorted(Path(scratch).iterdir(), key=lambda entry: entry.name == STUDY_FILE):
            entry.rename(folder / entry.name)
    return found


def _copy_database(source: Path, target: Path) -> None:
    try:
        with closing(sqlite3.connect(source, timeout=60)) as live, closing(sqlite3.connect(target)) as copy:
            live.backup(copy)
    except sqlite3.DatabaseError as error:
        raise StorageError(f"{source} can't be copied ({error}). Check the free space.") from error


def _verified(folder: Path, shown: Path, file: Path, logged_in: Store | None = None) -> Copy:
    """The backup `file` is logged, by default in this copy, so that a later withdrawal names it."""
    store = Deployment(folder).store
    pool = store.snapshot()  # which checks each member against its id
    with store.reading() as db:
        sites = [site for [site] in db.execute("SELECT DISTINCT site FROM members")]
    (logged_in or store).log("backup", str(file.absolute()), pool.version, copied=sites)
    return Copy(str(shown), pool.version, len(pool.files))
