"""A folder for each class, with or without train/ and test/ above."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedfrag.data.listing import Listing, part_in
from fedfrag.errors import FedfragError, listing

SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
_SYSTEM_NAMES = frozenset({"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"})


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, less what operating systems and notebooks leave behind."""
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every visible file, at any depth. Links are followed, but not in circles."""
    real = folder.resolve()
    if real in above:
        return
    for entry in visible(folder):
        if entry.is_dir():
            yield from files_under(entry, above | {real})
        else:
            yield entry


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_folders(root: Path) -> Listing:
    # "train" may also be a class, beside "bus" and "car": then it has images of its own.
    parted = any(
        top.is_dir() and part_in(top.name) == "train" and not any(map(is_image, visible(top))) for top in visible(root)
    )
    found, skipped = [], []
    for path in files_under(root):
        steps = path.relative_to(root).parts
        part = part_in(steps[0]) if parted else "train"
        if is_image(path) and part and len(steps) > 1 + parted:
            found.append((path, steps[int(parted)], part, "/".join(steps)))
        elif is_image(path) or len(steps) > 1:
            skipped.append("/".join(steps))
    if not found:
        raise FedfragError(
            f"{root} has no images in class folders. Put them in one folder a class, "
            "or name a CSV, .npz or Parquet file or a folder of IDX files."
        )
    paths, labels, parts, names = zip(*found, strict=True)
    note = f"Left out, as not images in a class folder: {listing(skipped, 3)}."
    return Listing(paths, np.array(labels), np.array(parts), names, notes=(note,) if skipped else ())
