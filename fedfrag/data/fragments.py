"""Sites' images on disk: held once, and mapped by every process that needs them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedfrag.data.images import Images, Indexes
from fedfrag.data.splits import held_out
from fedfrag.study import Study


def write_fragments(folder: Path, images: Images, fragments: Sequence[Indexes], study: Study) -> None:
    """Site n gets the images at `fragments[n]`."""
    marked = [held_out(images[rows], study.held_out, study.seed) for rows in fragments]
    np.save(folder / "pixels.npy", images.pixels)
    np.save(folder / "labels.npy", images.labels)
    np.save(folder / "rows.npy", np.concatenate(fragments))
    np.save(folder / "held.npy", np.concatenate(marked))
    np.save(folder / "starts.npy", np.cumsum([0, *map(len, fragments)]))


def read_fragment(folder: Path, site: int) -> tuple[Images, Images]:
    """The images that a site trains on, and those that it holds out."""
    own = slice(*_mapped(folder, "starts")[site : site + 2])
    rows, held = _mapped(folder, "rows")[own], _mapped(folder, "held")[own]
    return _images(folder, rows[~held]), _images(folder, rows[held])


def read_all(folder: Path, held: bool) -> Images:
    """What all sites together hold out, or train on, each image once."""
    return _images(folder, np.unique(_mapped(folder, "rows")[_mapped(folder, "held") == held]))


def _images(folder: Path, rows: Indexes) -> Images:
    return Images(_mapped(folder, "pixels"), _mapped(folder, "labels"))[rows]


def _mapped(folder: Path, name: str) -> np.ndarray:
    return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
