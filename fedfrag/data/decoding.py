"""Files and arrays into pixels. Training and prediction both come through here."""

import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from fedfrag.data.images import Pixels, allocate
from fedfrag.errors import FedfragError
from fedfrag.study import Settings

_SMALL_SIDE = 64
_LOOKED_AT = 64  # images from which the size and channels are chosen


class Encoded(NamedTuple):
    """An image file that is held inside another file."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


Source = Path | Encoded | Image.Image | Pixels  # as pixels: (channels, height, width)
Files = Sequence[Source]


def shape_for(sources: Files | Pixels, settings: Settings) -> tuple[int, int, int]:
    """The channels and size in `settings`, or those that suit the images where it has none."""
    size, channels = settings.image_size, settings.channels
    if size is None or channels is None:
        looked_at = np.unique(np.linspace(0, len(sources) - 1, _LOOKED_AT).astype(int))
        sizes, colours = zip(*(_look_at(_open(sources[i])) for i in looked_at), strict=True)
        typical = np.median(sizes, axis=0)
        height, width = np.rint(typical * min(1, settings.longest_side / typical.max())).clip(1).astype(int)
        size, channels = size or (int(height), int(width)), channels or (3 if any(colours) else 1)
    return channels, *size


def decode(sources: Files | Pixels, settings: Settings) -> Pixels:
    channels, height, width = shape_for(sources, settings)
    if isinstance(sources, np.ndarray) and sources.shape[1:] == (channels, height, width):
        return sources
    pixels = allocate((len(sources), channels, height, width))
    method, first = Image.Resampling[settings.resize.upper()], _open(sources[0])

    def fill(rows: range) -> None:
        for row in rows:
            image = _open(sources[row]) if row else first
            image = image.convert("L" if channels == 1 else "RGB").resize((width, height), method)
            pixels[row] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    shares = [range(len(sources))[start : start + 32] for start in range(0, len(sources), 32)]
    # Small images spend their time in Python, where threads only queue for the lock.
    if len(shares) == 1 or max(first.size) <= _SMALL_SIDE:
        fill(range(len(sources)))
    else:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(fill, shares))
    return pixels


def as_pixels(array: NDArray[Any], name: str) -> Pixels:
    """Images in any usual layout and number type, as uint8 (images, channels, height, width)."""
    if array.ndim == 3:
        array = array[:, None]
    elif array.ndim == 4 and array.shape[1] not in (1, 3) and array.shape[3] in (1, 3, 4):
        array = array.transpose(0, 3, 1, 2)
    if array.ndim != 4 or array.shape[1] not in (1, 3, 4) or not array.size or array.dtype.kind not in "biuf":
        raise FedfragError(
            f"{name} has shape {array.shape} and type {array.dtype}, which is no batch of images. "
            "Give numbers as (images, height, width), with any channels second or last."
        )
    if array.dtype == np.uint8:
        return array
    low, high, whole = array.min(), array.max(), array.dtype.kind in "iu"
    if not 0 <= low <= high <= (65_535 if whole else 255):
        raise FedfragError(f"{name} has values from {low} to {high}. Scale them to 0-1 or 0-255.")
    scale: Any = 255 if high <= 1 else 1
    if whole:
        # Scanners put 12 bits in 16-bit files. Each image decides alone, so it reads the same in any batch.
        tops = np.array([255, 4095, 65_535])
        scale = 255 / tops[np.searchsorted(tops, array.max(axis=(1, 2, 3), keepdims=True))]
    return np.rint(array * np.float32(scale)).astype(np.uint8)


def _look_at(image: Image.Image) -> tuple[tuple[int, int], bool]:
    """Height and width, and whether there is colour: scanners often save grey as RGB."""
    tint = np.ptp(np.atleast_3d(np.asarray(image)), axis=2).max()
    return (image.height, image.width), bool(tint > 4)  # lossy formats tint grey by a level or two


def _open(source: Source) -> Image.Image:
    """The image upright, opaque, and as 8-bit grey or RGB."""
    try:
        if isinstance(source, np.ndarray):
            image = Image.fromarray(source[0] if len(source) == 1 else source.transpose(1, 2, 0))
        elif isinstance(source, Image.Image):
            image = ImageOps.exif_transpose(source)
        else:
            image = Image.open(io.BytesIO(source.read_bytes() if isinstance(source, Path) else source.content))
            if isinstance(image, TiffImageFile) and image.is_animated:
                raise ValueError("it has several pages")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except FileNotFoundError as error:
        raise FedfragError(f"{source} does not exist. Check the path.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise FedfragError(f"{source} can't be read as an image ({cause}). Replace or remove it.") from error
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white
        return Image.fromarray(as_pixels(np.asarray(image)[None], str(source))[0, 0])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
