"""Writing files so that an interruption leaves no half of one."""

import json
import os
import tempfile
import threading
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import click

from fedfrag.errors import FedfragError

PARTIAL = ".partial"


def cache_folder() -> Path:
    """For what can be fetched or made again."""
    return Path(os.environ.get("FEDFRAG_CACHE") or Path.home() / ".cache" / "fedfrag").expanduser()


def state_folder() -> Path:
    return Path(os.environ.get("FEDFRAG_STATE") or click.get_app_dir("fedfrag", roaming=False)).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}{PARTIAL}")
    yield partial
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


@contextmanager
def private_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, that only its owner can read. When the block ends it is whole, and would survive a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(PARTIAL, ".", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    if os.name == "posix":  # where a new name lasts only once its folder is synced
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)


def write_private(path: Path, content: bytes) -> None:
    with private_file(path) as file:
        file.write(content)


@contextmanager
def alone_with(folder: Path, otherwise: str) -> Iterator[None]:
    """Hold `folder` against other processes, or raise `otherwise`. The system lets go if this one is killed."""
    from filelock import FileLock, Timeout  # only servers and sites need it, and it loads slowly

    try:
        held = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise FedfragError(otherwise) from None
    with held:
        yield


def read_at_most(path: Path, most: int, what: str) -> bytes:
    try:
        if path.stat().st_size <= most:
            return path.read_bytes()
    except OSError as error:
        raise FedfragError(f"{path} can't be read ({error.strerror}). Name {what}.") from error
    raise FedfragError(f"{path} has more than {most:,} bytes, so it is not {what}. Check the path.")


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FedfragError(f"{path} can't be read ({error.strerror}). Name a TOML {kind} file.") from error
    except UnicodeDecodeError as error:
        raise FedfragError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise FedfragError(
            f'{path} is not valid TOML: {error}. Lines look like epochs = 10 or window = "18-22".'
        ) from error


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise FedfragError(f"{path} is damaged ({error}). Restore it, or run into a new folder.") from error
