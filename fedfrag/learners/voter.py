"""A member that is ready to answer."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedfrag.data.images import Indexes, Pixels
from fedfrag.errors import FedfragError
from fedfrag.learners.graph import Runner
from fedfrag.learners.learner import learner_named
from fedfrag.member import Arrays, Member
from fedfrag.rounding import Floats
from fedfrag.study import Study

LARGEST_OUTPUT = 1000


@dataclass(frozen=True)
class Opinion:
    logits: Floats  # (images, classes): log-probabilities under the member's own label mix
    projections: Floats  # (images, profiled classes, rank)
    hidden: Floats  # (images, units): what the last layer reads

    @property
    def closeness(self) -> Floats:
        """For each profiled class, minus the log of the share of the image that its profile misses."""
        closeness: Floats = -np.log((1 - (self.projections**2).sum(axis=2)).clip(1e-5))
        return closeness


class Voter:
    def __init__(self, member: Member, study: Study) -> None:
        self.member, self.study = member, study
        self.class_counts = np.array(member.manifest.counts(len(study.classes)))
        self.profiled: Indexes = member.arrays.get("profiled", np.zeros(0)).astype(np.intp)

    @cached_property
    def _runner(self) -> Runner:
        manifest = self.member.manifest
        return Runner(learner_named(manifest.learner).graph(self.member.arrays, self.study, manifest.window))

    def __call__(self, pixels: Pixels) -> Opinion:
        outputs = self._runner(self.member.manifest.window.crop(pixels))
        for array in outputs.values():  # a member that passed its trial may still overflow on some image
            np.fmin(np.fmax(array, -LARGEST_OUTPUT, out=array), LARGEST_OUTPUT, out=array)
        nothing = np.zeros((len(pixels), 0), np.float32)
        return Opinion(
            outputs["logits"], outputs.get("projections", nothing[..., None]), outputs.get("hidden", nothing)
        )

    @cached_property
    def blank(self) -> Opinion:
        """Its opinion of a black image, which shows the shapes of all others."""
        return self(np.zeros((1, self.study.channels, *self.study.image_size), np.uint8))

    def check(self) -> None:
        """Refuse a member that does not fit the study, or that would poison the vote."""
        manifest = self.member.manifest
        try:
            self._check()
        except ValueError as error:
            raise FedfragError(
                f"The member from site {manifest.site} is refused: {error}. Train it again under this study."
            ) from error

    def _check(self) -> None:
        study, manifest, arrays = self.study, self.member.manifest, self.member.arrays
        if manifest.study != study.hash:
            raise ValueError("it was trained for other classes or another image size")
        top, left, height, width = manifest.window
        if top + height > study.image_size[0] or left + width > study.image_size[1]:
            raise ValueError("its window reaches outside the image")
        if len(self.class_counts) != len(study.classes) or not self.class_counts.any():
            raise ValueError("its class counts do not fit the study's classes")
        if manifest.learner not in study.learners:
            raise ValueError(f'the study does not use the learner "{manifest.learner}"')
        learner = learner_named(manifest.learner)
        if manifest.learner_version != learner.version:
            raise ValueError(f"its learner has version {manifest.learner_version}, not {learner.version}")
        learner.check(arrays, study, manifest.window)
        if not self.class_counts[self.profiled].all():
            raise ValueError("it profiles a class of which it counts no images")
        trial = np.random.default_rng(0).integers(256, size=(2, study.channels, *study.image_size), dtype=np.uint8)
        if not (_are_finite(arrays) and _are_finite(self._runner(manifest.window.crop(trial)))):
            raise ValueError("its weights or answers are not all finite")


def _are_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())
