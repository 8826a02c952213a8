"""The part that every report starts with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    """What a run was made on."""

    dataset: str
    training_images: int
    test_images: int
    classes: tuple[str, ...]
    image_size: tuple[int, int]
    channels: int
    clients: int
    split: str
    windows: str
    members_per_site: int
    epochs: int
    flip: bool
    seed: int
