"""Making a study for real sites."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedfrag.data import windows
from fedfrag.data.reading import read_dataset
from fedfrag.deployment.coordinator.deployment import Deployment, check_unused
from fedfrag.errors import FedfragError
from fedfrag.learners.learner import learner_named
from fedfrag.study import Settings, Study


@dataclass(frozen=True)
class Founded:
    study: str  # the folder
    settings: dict[str, Any]


def init(
    folder: str | Path,
    *,
    like: str | Path | None = None,
    classes: str | Sequence[str] | None = None,
    image_size: int | tuple[int, int] | str | None = None,
    channels: int | None = None,
    sites: int = 20,
    allow: str | Sequence[str] | None = None,
    window: str | None = None,
    learner: str | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    study: str | Path | Settings | None = None,
) -> Founded:
    """Make a study folder with an empty pool and its own certificate authority.

    The classes, image size and channels come from the options, then the `study` file, then the data set `like`.

    >>> fedfrag.init("eyes", classes=["cataract", "normal"], image_size=64, channels=3, sites=5, allow=["stack"])
    """
    path = Path(folder).expanduser()
    check_unused(path)
    if sites < 1:
        raise FedfragError(f"--sites is {sites}. Give the number of sites that you expect, 1 or more.")
    settings = Settings.given(study).with_options(
        classes=classes, image_size=image_size, channels=channels, allow=allow, window=window, learners=learner,
        epochs=epochs, seed=seed,
    )  # fmt: skip
    for name in settings.learners:
        learner_named(name)
    if like is not None:
        found = read_dataset(like, settings)
        completed = Study.suiting(settings, found.classes, found.images.pixels.shape[1:], sites)
    elif settings.classes and settings.image_size and settings.channels:
        completed = Study.suiting(settings, settings.classes, (settings.channels, *settings.image_size), sites)
    else:
        raise FedfragError(
            "A study needs --like with example images, or all of --classes, --image-size and --channels."
        )
    windows.window_sizes(completed.window, completed.image_size)
    Deployment.create(path, completed)
    return Founded(str(path), completed.model_dump(mode="json"))
