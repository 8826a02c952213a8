"""A member that is ready to answer."""

from functools import cached_property

import numpy as np

from fedfrag.data.images import Indexes, Pixels
from fedfrag.errors import FedfragError
from fedfrag.learners.graph import Graph, Runner
from fedfrag.learners.learner import Outputs, learner_named
from fedfrag.member import Arrays, Member
from fedfrag.study import Study


class Voter:
    def __init__(self, member: Member, study: Study) -> None:
        self.member, self.study = member, study
        self.class_counts = np.array(member.manifest.counts(len(study.classes)))
        self.profiled: Indexes = member.arrays.get("profiled", np.zeros(0)).astype(np.intp)

    def add_to(self, graph: Graph) -> Outputs:
        manifest = self.member.manifest
        return learner_named(manifest.learner).add_to(graph, self.member.arrays, self.study, manifest.window)

    @cached_property
    def units(self) -> int:
        return self.add_to(Graph(self.study)).units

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
        if not (_are_finite(arrays) and _are_finite(self._outputs(trial))):
            raise ValueError("its weights or answers are not all finite")

    def _outputs(self, pixels: Pixels) -> Arrays:
        outputs = self.add_to(graph := Graph(self.study))._asdict()
        return Runner(graph.model({name: own for name, own in outputs.items() if own and isinstance(own, str)}))(pixels)


def _are_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())
