"""What a simulation leaves in its study folder, so that later commands do not mislead."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfrag.data.images import Images
from fedfrag.data.reading import read_dataset
from fedfrag.errors import FedfragError
from fedfrag.files import read_json, write_json
from fedfrag.pool.store import Store

FILE = "origin.json"


def record(folder: Path, sites: int, trained_on: NDArray[np.uint64]) -> None:
    """`trained_on` are the digests of the sites' images."""
    write_json(folder / FILE, {"format": 1, "sites": sites, "trained_on": trained_on.astype("<u8").tobytes().hex()})


class Origin:
    def __init__(self, folder: Path) -> None:
        found: dict[str, Any] = read_json(folder / FILE) if (folder / FILE).is_file() else {"format": 1}
        if found.get("format") != 1:
            raise FedfragError(f"{folder / FILE} was written by a newer fedfrag. Upgrade.")
        self.sites: int = found.get("sites", 0)
        self._trained_on = np.frombuffer(bytes.fromhex(found.get("trained_on", "")), "<u8")

    def knows(self, images: Images) -> NDArray[np.bool_]:
        """Marks the images that a site had, under whatever name or order they come now."""
        return np.isin(images.digests(), self._trained_on)


class Unseen(NamedTuple):
    name: str
    images: Images
    were_trained_on: bool  # there were no others
    notes: tuple[str, ...]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(np.sort(self.images.digests()).tobytes()).hexdigest()[:16]


def unseen_images(store: Store, dataset: str | Path) -> Unseen:
    """A data set's test part or, of a set that has none, all that the pool is not known to have trained on."""
    found, origin, seen = read_dataset(dataset, store.study), Origin(store.folder), False
    rows, note = np.flatnonzero(found.is_test), f"Scored on the test part of {found.name}."
    if not len(rows):
        known = origin.knows(found.images)
        rows, note = np.flatnonzero(~known), f"{found.name} has no test part, so all its images are scored."
        if not origin.sites:
            note += " Any that a site trained on flatter the figures, and the pool can't know them."
        elif known.all():
            rows, seen = np.flatnonzero(known), True
            note = f"The pool was trained on all of {found.name}, so these figures flatter it."
        elif known.any():
            note = f"The pool was trained on {known.sum():,} images of {found.name}. Only the others are scored."
    return Unseen(found.name, found.images[rows], seen, (*found.notes, note))
