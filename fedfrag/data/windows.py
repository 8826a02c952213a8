"""Which part of the image each member sees."""

import re

import numpy as np

from fedfrag.errors import FedfragError
from fedfrag.member import Window
from fedfrag.study import Study

WHOLE = "1.0"

_NUMBER = r"\s*(\d+|\d*\.\d+)\s*"
_RANGE = re.compile(rf"{_NUMBER}(?:[-–]{_NUMBER})?")


def parse(window: str) -> tuple[re.Match[str], re.Match[str]]:
    """The ranges for the height and the width.

    `window` is a size or a range, in pixels (18-22) or as a share of the side (0.7-0.9).
    Two of these with an x between give the height and the width.
    """
    texts = re.split("[x×]", window.lower())
    matches = [match for text in texts if (match := _RANGE.fullmatch(text))]
    if len(texts) > 2 or len(matches) < len(texts):
        raise FedfragError(f'The window "{window}" is not a size. Write pixels (20, 18-22, 16x24) or shares (0.7-0.9).')
    if window.strip() == "1":
        raise FedfragError('The window "1" would be one pixel. Write 1.0 for the whole image.')
    return matches[0], matches[-1]


def window_sizes(window: str, image_size: tuple[int, int]) -> list[tuple[int, int]]:
    """The (height, width) pairs that members cycle through."""
    ranges = []
    for match, side in zip(parse(window), image_size, strict=True):
        is_share = "." in match[0]
        ends = float(match[1]), float(match[2] or match[1])
        if not 0 < ends[0] <= ends[1] <= (1 if is_share else side):
            raise FedfragError(
                f'The window "{window}" does not fit images of {image_size[0]}x{image_size[1]}. '
                f"Go from small to large, within 1 to {side} pixels or shares up to 1.0."
            )
        ranges.append([max(1, round(end * side)) if is_share else int(end) for end in ends])
    steps = 1 + max(high - low for low, high in ranges)
    heights, widths = (np.rint(np.linspace(low, high, steps)).astype(int).tolist() for low, high in ranges)
    return list(zip(heights, widths, strict=True))


def window_of(study: Study, site: int, slot: int) -> Window:
    """Slot 0 falls at random. Slots 1 to 4 take the corners, so that few sites still cover the image."""
    sizes = window_sizes(study.window, study.image_size)
    height, width = sizes[(site + slot) % len(sizes)]
    room = np.subtract(study.image_size, (height, width))
    if 1 <= slot <= 4:
        top, left = room * divmod((site + slot) % 4, 2)
    else:
        top, left = np.random.default_rng([study.seed, 2, site, slot]).integers(room + 1)
    return Window(int(top), int(left), height, width)


def describe(study: Study) -> str:
    sizes = [f"{height}x{width}" for height, width in window_sizes(study.window, study.image_size)]
    return sizes[0] if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
