"""What a site does with its own images."""

from dataclasses import dataclass

import numpy as np

from fedfrag.data.images import Images
from fedfrag.data.windows import window_of
from fedfrag.errors import FedfragError
from fedfrag.learners.learner import Job, learner_named
from fedfrag.learners.panel import Panel
from fedfrag.learners.voter import Voter
from fedfrag.member import Manifest, Member
from fedfrag.study import FEWEST_IMAGES, Study

_RECIPE = {"normalization", "epochs", "batch_size", "learning_rate", "flip", "shift", "jitter", "seed"}


@dataclass(frozen=True)
class Site:
    number: int
    training: Images
    held_out: Images
    device: str

    def train_members(self, study: Study) -> list[bytes]:
        """A member file for each slot. Each follows from the study, the site's number and the slot."""
        name = study.learners[self.number % len(study.learners)]
        learner = learner_named(name)
        jobs = [
            Job(
                study,
                self.training,
                window_of(study, self.number, slot),
                (study.seed, 3, self.number, slot),
                self.device,
            )
            for slot in range(study.members_per_site)
        ]
        files = []
        for slot, (job, (arrays, curve)) in enumerate(zip(jobs, learner.fit(jobs), strict=True)):
            if not np.isfinite(curve).all():
                raise FedfragError(f"Training diverged at site {self.number}. Lower learning_rate in the study.")
            manifest = Manifest(
                study=study.hash,
                site=self.number,
                slot=slot,
                learner=name,
                learner_version=learner.version,
                window=job.window,
                recipe=study.model_dump(include=_RECIPE, exclude_none=True),
                class_counts=tuple(np.bincount(self.training.labels, minlength=len(study.classes)).tolist()),
                curve=tuple(round(loss, 3) for loss in curve),
            )
            accuracy = self._accuracy(Member(manifest, arrays).to_bytes(study.rounding), study)
            files.append(Member(manifest.model_copy(update={"accuracy": accuracy}), arrays).to_bytes(study.rounding))
        return files

    def _accuracy(self, file: bytes, study: Study) -> float | None:
        """Of the member as the server will have it, rounded. A score on a few images would tell of single ones."""
        if len(self.held_out) < FEWEST_IMAGES:
            return None
        answers = Panel([Voter(Member.from_bytes(file), study)])(self.held_out.pixels).logits[:, 0].argmax(axis=1)
        return round(float(np.mean(answers == self.held_out.labels)), 4)
