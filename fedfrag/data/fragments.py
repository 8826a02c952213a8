"""Sites' images on disk: held once, and mapped by every process that needs them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedfrag.data.images import Images, Indexes
from fedfrag.data.splits import held_out
from fedfrag.member import Arrays
from fedfrag.study import Study

_NAMES = "pixels", "labels", "rows", "held", "starts"


def write_fragments(folder: Path, images: Images, fragments: Sequence[Indexes], study: Study) -> None:
    """Site n gets the images at `fragments[n]`."""
    marked = [held_out(images[rows], study.held_out, study.seed) for rows in fragments]
    rows, starts = np.concatenate(fragments), np.cumsum([0, *map(len, fragments)])
    save(folder, dict(zip(_NAMES, (images.pixels, images.labels, rows, np.concatenate(marked), starts), strict=True)))


def save(folder: Path, arrays: Arrays) -> None:
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


def packed(folder: Path, site: int | None) -> Arrays:
    """What to `save` on another machine, for it to read this site's fragment, or all for None."""
    arrays = {name: _mapped(folder, name) for name in _NAMES}
    if site is None:
        return arrays
    own = slice(*arrays["starts"][site : site + 2])
    used, rows = np.unique(arrays["rows"][own], return_inverse=True)
    starts = np.r_[np.zeros(site + 1, int), len(rows)]
    return dict(
        zip(_NAMES, (arrays["pixels"][used], arrays["labels"][used], rows, arrays["held"][own], starts), strict=True)
    )


def read_fragment(folder: Path, site: int) -> tuple[Images, Images]:
    """The images that a site trains on, and those that it holds out."""
    pixels, labels, rows, held, starts = (_mapped(folder, name) for name in _NAMES)
    own, images = slice(*starts[site : site + 2]), Images(pixels, labels)
    return images[rows[own][~held[own]]], images[rows[own][held[own]]]


def read_all(folder: Path, held: bool) -> Images:
    """What all sites together hold out, or train on, each image once."""
    pixels, labels, rows, marked, _ = (_mapped(folder, name) for name in _NAMES)
    return Images(pixels, labels)[np.unique(rows[marked == held])]


def _mapped(folder: Path, name: str) -> np.ndarray:
    return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
