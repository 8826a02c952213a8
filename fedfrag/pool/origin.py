"""What a simulation leaves in its study folder, so that later commands do not mislead."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfrag.data.images import Images
from fedfrag.errors import FedfragError
from fedfrag.files import read_json, write_json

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
