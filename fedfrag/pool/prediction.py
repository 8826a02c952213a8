"""A study folder as users meet it: predict, evaluate, list the members."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fedfrag.errors import FedfragError
from fedfrag.pool import answers, inventory, scores
from fedfrag.pool.database import VALIDATION
from fedfrag.pool.inputs import OneImage, Prediction, read_images
from fedfrag.pool.metrics import Evaluation, evaluation
from fedfrag.pool.origin import Origin, unseen_images
from fedfrag.pool.rules import Rule
from fedfrag.pool.store import Store
from fedfrag.pool.vote import Vote


class Pool:
    """One version of a study folder's pool, as it stood when it was loaded."""

    def __init__(self, folder: Path, version: int | None = None) -> None:
        self._store = store = Store(folder)
        with store.reading():
            self.version = store.answering(version)
            self.folder, self.study, self._snapshot = folder, store.study, store.snapshot(self.version)

    @cached_property
    def vote(self) -> Vote:
        check_finished(self._store)
        return Vote(self._snapshot, self.study)

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of its answers should know, such as that they are uncalibrated."""
        return answers.notes(self.vote)

    def members(self) -> list[inventory.MemberInfo]:
        return inventory.members(self._store, self.version)

    def predict(
        self,
        images: OneImage | Iterable[OneImage | NDArray[Any]],
        rule: str | Rule | None = None,
        *,
        threshold: float | None = None,
        early: bool = False,
    ) -> list[Prediction]:
        """Answer for image files, folders of them, Pillow images, or arrays (images, height, width, any channels).

        The rule defaults to the stacked vote where the pool has one, and otherwise to `pairwise`. Below `threshold`,
        which defaults to the study's, it abstains. With `early` it asks only as many members as each image needs.
        """
        return answers.predictions(self.vote, *read_images(images, self.study), rule, threshold, early)

    def evaluate(
        self,
        dataset: str | Path,
        rule: str | Rule | None = None,
        *,
        threshold: float | None = None,
        early: bool = False,
    ) -> Evaluation:
        """Score the pool on a data set's test part, or on all of a set that has none."""
        least = self.study.threshold_or(threshold)
        unseen = unseen_images(self._store, dataset)
        found = answers.answer(self.vote, unseen.images.pixels, rule, early, least)
        notes = [*unseen.notes, *answers.notes(self.vote, found.rule)]
        fitted_on = scores.sources(self._store, self.version, found.rule).get(VALIDATION)
        if fitted_on and fitted_on == unseen.fingerprint:
            notes.append("The calibration was fitted on these images, which flatters it.")
        if early:
            notes.append(
                f"Stopping early, it asked {found.asked.mean():.1f} of {len(self.vote.voters)} members an image."
            )
        scored = evaluation(found.probabilities, unseen.images.labels, self.study.classes, found.rule, least)
        return replace(scored, version=self.version, calibrated=bool(found.calibrated.all()), notes=tuple(notes))


def check_finished(store: Store) -> None:
    if (done := len(store.costs("member"))) < (sites := Origin(store.folder).sites):
        raise FedfragError(
            f"{store.folder} has members from only {done} of {sites} sites. Run its simulation again to finish it."
        )


def load(study: str | Path, version: int | None = None) -> Pool:
    """Open a study folder at `version`, which defaults to the pinned one or else the latest.

    >>> pool = fedfrag.load("my-study")
    >>> pool.predict(["a.png", "more-images"], threshold=0.9)
    >>> pool.evaluate("sample", rule=lambda logits: logits.mean(axis=0)).accuracy
    """
    return Pool(Path(study).expanduser(), version)
