"""A large folder's images, decoded once and kept on disk.

An entry is for one data set at one size. Its two files are the pixels and, for each row, a stamp of the file that it
came from. They are named after all the stamps, so a reader never meets half of an update.
"""

import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
from numpy.lib.format import open_memmap

from fedfrag.data.decoding import Decoded, decode_all, fill, shape_for
from fedfrag.data.images import Pixels, steps_through
from fedfrag.files import PARTIAL, cache_folder, write_private
from fedfrag.study import Settings

FEWEST_FILES = 1000
_FORMAT = 1  # raise it also when a file comes to decode otherwise
_KEPT_SECONDS = 30 * 86_400


def decode_files(root: Path, files: Sequence[Path], settings: Settings) -> Decoded:
    shape, everything = shape_for(files, settings), cache_folder() / "decoded"
    key = repr((_FORMAT, PIL.__version__, root.resolve(), shape, settings.resize))
    entry = everything / hashlib.sha256(key.encode()).hexdigest()[:24]
    try:
        everything.mkdir(0o700, parents=True, exist_ok=True)
        entry.mkdir(exist_ok=True)
        (entry / "source").write_bytes(os.fsencode(root.resolve()))
    except OSError:  # a container may have no home
        return decode_all(files, settings)
    _evict(everything)
    stamps = np.array(list(map(_stamp, files)), "S16")
    if (kept := _file(entry, stamps)).exists():
        return Decoded(np.load(kept, mmap_mode="r"), {})
    if shutil.disk_usage(entry).free < 2 * len(files) * np.prod(shape):  # a mapped file on a full disk would crash
        return decode_all(files, settings)

    older = [path for path in entry.iterdir() if path.suffix in (".npy", ".stamps")]
    partial = entry / f"{secrets.token_hex(8)}{PARTIAL}"
    try:
        pixels = open_memmap(partial, "w+", np.uint8, (len(files), *shape))
        problems = fill(pixels, files, _reused(entry, stamps, pixels), settings.resize)
        pixels.flush()
        del pixels  # Windows renames no file that is mapped
        stamps[list(problems)] = b""  # the other rows are worth keeping, and these must be tried again
        write_private((kept := _file(entry, stamps)).with_suffix(".stamps"), stamps.tobytes())
        partial.replace(kept)
    finally:
        partial.unlink(missing_ok=True)
    for path in older:
        if path.stem != kept.stem:
            with suppress(OSError):
                path.unlink()
    return Decoded(np.load(kept, mmap_mode="r"), problems)


def _file(entry: Path, stamps: np.ndarray) -> Path:
    return entry / f"{hashlib.sha256(stamps.tobytes()).hexdigest()[:24]}.npy"


def _stamp(file: Path) -> bytes:
    try:
        found = file.stat()
    except OSError:
        return os.urandom(16)
    # The change time catches a file whose modification time was put back, as copying tools do.
    facts = os.fspath(file), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return hashlib.sha256(repr(facts).encode()).digest()[:16]


def _reused(entry: Path, stamps: np.ndarray, pixels: Pixels) -> list[int]:
    """Copy what the entry has of these files, and give the other rows."""
    places = np.full(len(stamps), -1)
    with suppress(OSError, StopIteration, ValueError):
        earlier = next(entry.glob("*.npy"))
        rows = {stamp: row for row, stamp in enumerate(np.fromfile(earlier.with_suffix(".stamps"), "S16").tolist())}
        old = np.load(earlier, mmap_mode="r")
        places = np.array([rows.get(stamp, -1) for stamp in stamps.tolist()])
        for some in steps_through(pixels):
            known = places[some] >= 0
            pixels[some][known] = old[places[some][known]]
    return np.flatnonzero(places < 0).tolist()


def _evict(everything: Path) -> None:
    """The images may be patients', so they don't outlast their source, or a month without use."""
    for entry in everything.iterdir():
        with suppress(OSError):
            note = entry / "source"
            is_gone = not Path(os.fsdecode(note.read_bytes())).exists()
            if is_gone or time.time() - note.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(entry)
            for left in entry.glob(f"*{PARTIAL}"):  # by a run that was killed
                if time.time() - left.stat().st_mtime > 86_400:
                    left.unlink()
