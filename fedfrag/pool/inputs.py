"""What users hand to a pool, near or remote, and what they get back."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from fedfrag.data import folders
from fedfrag.data.decoding import Files, decode
from fedfrag.data.images import Pixels
from fedfrag.data.opening import Source, as_pixels
from fedfrag.errors import FedfragError
from fedfrag.study import Study

OneImage = str | Path | Image


@dataclass(frozen=True)
class Prediction:
    path: str | None  # None for an image that came from memory
    label: str | None  # None where the pool abstains
    probabilities: dict[str, float]
    agreement: float
    rule: str
    version: int  # of the pool
    calibrated: bool
    abstained: str | None  # why
    asked: int  # members


def read_images(images: OneImage | Iterable[OneImage | NDArray[Any]], study: Study) -> tuple[Pixels, list[str | None]]:
    """The pixels, and each image's path."""
    sources: Files | Pixels
    if isinstance(images, np.ndarray):
        if images.ndim == 3 and images.shape[2] in (3, 4) and images.shape[1:] != study.image_size:
            raise FedfragError(f"An array of shape {images.shape} looks like one image. Give array[None].")
        sources = as_pixels(images, "The array")
    else:
        sources = _sources([images] if isinstance(images, str | Path | Image) else images)
    return decode(sources, study), [str(s) if isinstance(s, Path) else None for s in sources]


def _sources(given: Iterable[OneImage | NDArray[Any]]) -> Files:
    sources: list[Source] = []
    for item in given:
        if isinstance(item, Image):
            sources.append(item)
        elif isinstance(item, np.ndarray):
            sources.append(as_pixels(item[None], "The array")[0])
        else:
            path = Path(item).expanduser()
            inside = list(filter(folders.is_image, folders.files_under(path))) if path.is_dir() else [path]
            if not inside:
                raise FedfragError(f"{path} holds no images. Name image files, or a folder that has some.")
            sources += inside
    if not sources:
        raise FedfragError("No images were given. Name image files or folders.")
    return sources
