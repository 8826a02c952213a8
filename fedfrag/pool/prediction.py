"""A study folder as users meet it: predict, evaluate, list the members."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfrag.data.reading import read_dataset
from fedfrag.errors import FedfragError
from fedfrag.member import manifest_of
from fedfrag.pool.inputs import OneImage, Prediction, read_images
from fedfrag.pool.metrics import Evaluation, evaluation
from fedfrag.pool.origin import Origin
from fedfrag.pool.rules import Rule
from fedfrag.pool.store import Store
from fedfrag.pool.vote import Vote, resolve


@dataclass(frozen=True)
class MemberInfo:
    id: str
    site: int
    slot: int
    learner: str
    window: dict[str, int]
    samples: int | None
    accuracy: float | None  # on the images that its site held out
    bytes: int


class Pool:
    """The members of a study folder, as they stood when it was loaded."""

    def __init__(self, folder: Path) -> None:
        store = Store(folder)
        self.folder, self.study, self._snapshot = folder, store.study, store.snapshot()
        self._origin, self._sites = Origin(folder), len(store.costs("member"))

    @cached_property
    def _vote(self) -> Vote:
        if self._sites < self._origin.sites:
            raise FedfragError(
                f"{self.folder} has members from only {self._sites} of {self._origin.sites} sites. "
                "Run its simulation again to finish it."
            )
        return Vote(self._snapshot, self.study)

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of its answers should know, such as why they are not the stacked vote's."""
        return self._vote.notes

    def members(self) -> list[MemberInfo]:
        found = []
        for name, file in self._snapshot.files.items():
            m = manifest_of(file)
            samples = sum(m.class_counts) if m.class_counts else None
            found.append(
                MemberInfo(name, m.site, m.slot, m.learner, m.window._asdict(), samples, m.accuracy, len(file))
            )
        return found

    def predict(
        self, images: OneImage | Iterable[OneImage | NDArray[Any]], rule: str | Rule | None = None
    ) -> list[Prediction]:
        """Answer for image files, folders of them, Pillow images, or arrays (images, height, width, any channels).

        The rule defaults to the stacked vote where the pool has one, and otherwise to `pairwise`.
        """
        chosen = resolve(rule or self._vote.default_rule)
        pixels, paths = read_images(images, self.study)
        tally = self._vote(pixels, chosen)
        [(name, rows)], classes = tally.probabilities.items(), self.study.classes
        return [
            Prediction(path, classes[top], dict(zip(classes, row, strict=True)), agreement, name)
            for path, top, row, agreement in zip(
                paths, rows.argmax(axis=1), rows.tolist(), tally.agreement.tolist(), strict=True
            )
        ]

    def evaluate(self, dataset: str | Path, rule: str | Rule | None = None) -> Evaluation:
        """Score the pool on a data set's test part, or on all of a set that has none."""
        chosen = resolve(rule or self._vote.default_rule)
        found = read_dataset(dataset, self.study)
        rows, note = np.flatnonzero(found.is_test), f"Scored on the test part of {found.name}."
        if not len(rows):
            known = self._origin.knows(found.images)
            rows, note = np.flatnonzero(~known), f"{found.name} has no test part, so all its images are scored."
            if not self._origin.sites:
                note += " Any that a site trained on flatter the figures, and the pool can't know them."
            elif known.all():
                rows = np.flatnonzero(known)
                note = f"The pool was trained on all of {found.name}, so these figures flatter it."
            elif known.any():
                note = f"The pool was trained on {known.sum():,} images of {found.name}. Only the others are scored."
        images = found.images[rows]
        [(name, probabilities)] = self._vote(images.pixels, chosen).probabilities.items()
        scores = evaluation(probabilities, images.labels, self.study.classes, name)
        return replace(scores, notes=(*found.notes, *self.notes, note))


def load(study: str | Path) -> Pool:
    """Open a study folder.

    >>> pool = fedfrag.load("my-study")
    >>> pool.predict(["a.png", "more-images"])
    >>> pool.evaluate("sample", rule=lambda logits: logits.mean(axis=0)).accuracy
    """
    return Pool(Path(study).expanduser())
