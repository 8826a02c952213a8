"""All that a site tells of how the pool does on its held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import safetensors.numpy

from fedfrag.data.images import Images
from fedfrag.errors import FedfragError
from fedfrag.learners.panel import Opinions
from fedfrag.pool import calibration, duels, faults, rules
from fedfrag.pool.duels import Array, Duels, Standing
from fedfrag.pool.jury import Jury
from fedfrag.pool.vote import Vote
from fedfrag.study import FEWEST_IMAGES

FEWEST_A_ROW = 3
_GROWTH_STEPS = 24


def scored_part(images: Images, classes: int) -> Images:
    """What a site may count. Its rarest classes share one row of the confusion, and go if even that is too thin."""
    counts = images.distinct_counts(classes)
    kept = (counts >= FEWEST_A_ROW) | (counts[counts < FEWEST_A_ROW].sum() >= FEWEST_A_ROW)
    return images[kept[images.labels] & (counts[kept].sum() >= FEWEST_IMAGES)]


def main_classes(class_counts: Array) -> Array:
    """(members, classes): marks the classes that a member has had a fair chance to learn, if it has two."""
    main = class_counts >= np.maximum(class_counts.max(axis=1, keepdims=True) / 10, 1)
    return main & (main.sum(axis=1, keepdims=True) > 1)


def growth_sizes(members: int) -> Array:
    return np.unique(
        np.geomspace(1, members, _GROWTH_STEPS).round() if members > _GROWTH_STEPS else range(1, members + 1)
    ).astype(int)


@dataclass(frozen=True)
class Counts:
    """The first two are of the pool's default rule. The others are of `pairwise`, which needs no refit."""

    confusion: Array  # (cells, 3): class, answer, images. Class -1 is the shared row, in which answer -1 is right
    bins: Array  # see `calibration.BINS`
    lost: Array  # (members,): images that the vote gets right, and wrong without the member
    gained: Array  # (members,): the reverse
    duties: Array  # (members, 3): images of its main classes; those that it gets right among these; that the vote does
    growth: Array  # (steps,): images that the earliest members get right, for each of `growth_sizes`
    trials: Array  # (members, *faults.TRIALS)

    @property
    def images(self) -> int:
        return int(self.confusion[:, 2].sum())

    @property
    def right(self) -> int:
        return int(self.confusion[self.confusion[:, 0] == self.confusion[:, 1], 2].sum())

    @classmethod
    def of(cls, vote: Vote, images: Images, arrivals: Sequence[int], fewest_a_row: int = 1) -> Self:
        """`arrivals` are the members' places, the earliest first."""
        members, classes = vote.jury.counts.shape
        totals = [np.zeros(shape, int) for shape in _shapes(members)[1:]]
        bins, labels, answers = np.zeros(calibration.BINS, int), images.labels, np.zeros(0, int)
        [(name, rule)] = vote.chosen(None).items()
        for opinions in vote.panel.batches(images.pixels):
            own, votes = labels[len(answers) :][: len(opinions.logits)], vote.jury.votes(opinions)
            probabilities = vote.jury.probabilities(opinions, votes, name, rule)
            answers = np.r_[answers, probabilities.argmax(axis=1)]
            bins[0] += calibration.binned(probabilities, own)
            for total, part in zip(totals, _by_member(vote.jury, opinions, votes, own, arrivals), strict=True):
                total += part
        lost, gained, duties, growth, trials = totals
        for total in (duties, trials):  # a member's may be only one of these images
            total[total[..., 0] < fewest_a_row] = 0
        if len(images) and vote.can_stop:
            early = vote.hear(images.pixels, name, rule, early=True)
            stopped = early.asked < members
            if min(stopped.sum(), (~stopped).sum()) >= fewest_a_row:
                bins[1:] = [calibration.binned(early.probabilities[own], labels[own]) for own in (stopped, ~stopped)]
        is_rare = images.distinct_counts(classes)[labels] < fewest_a_row * (fewest_a_row > 1)
        cells = np.where(is_rare, [np.full_like(labels, -1), np.where(answers == labels, -1, 0)], [labels, answers])
        confusion = np.column_stack(np.unique(cells.T, axis=0, return_counts=True))
        return cls(confusion, bins, lost, gained, duties, growth, trials)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({key: np.ascontiguousarray(own, np.int32) for key, own in vars(self).items()})

    @classmethod
    def from_bytes(cls, file: bytes, members: int, classes: int) -> Self:
        try:
            arrays = {"trials": np.zeros((members, *faults.TRIALS), np.int32)} | safetensors.numpy.load(file)
            if any(array.dtype != np.int32 for array in arrays.values()):
                raise ValueError("they are not whole numbers")
            shapes = zip(fields(cls), [(-1, 3), *_shapes(members)], strict=True)
            found = cls(*(arrays[field.name].astype(int).reshape(shape) for field, shape in shapes))
            cells, (_, *tallies) = found.confusion, vars(found).values()
            if (
                not ((cells[:, :2] >= -1).all() and (cells[:, :2] < classes).all() and (cells[:, 2] > 0).all())
                or (cells[cells[:, 0] >= 0, 1] < 0).any()
                or not all((own >= 0).all() and (own <= found.images).all() for own in tallies)
                or found.bins[0].sum(axis=0).tolist() != [found.images, found.right]
                or found.bins[1:, :, 0].sum() > found.images
                or (found.bins[..., 1] > found.bins[..., 0]).any()
                or (found.trials[..., 1] > found.trials[..., 0]).any()
                or (found.duties[:, 1:] > found.duties[:, :1]).any()
            ):
                raise ValueError("they contradict each other")
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise FedfragError(f"These counts do not fit the pool ({error}). Send them again.") from error
        return found


def _shapes(members: int) -> list[tuple[int, ...]]:
    return [
        calibration.BINS,
        (members,),
        (members,),
        (members, 3),
        (len(growth_sizes(members)),),
        (members, *faults.TRIALS),
    ]


def _by_member(
    jury: Jury, opinions: Opinions, votes: rules.Votes, labels: Array, arrivals: Sequence[int]
) -> list[Array]:
    """Each member's part is added to the vote in turn, and later taken from the whole. No weight changes."""
    fought, members = Duels(votes.logits, votes.class_counts, votes.believed_counts), len(arrivals)

    def hits(wins: Array, says: Array, among: Array) -> Array:
        if not among.any():
            return np.zeros(len(labels), bool)
        standing = fought.with_profiles(Standing(wins.clip(0), says.clip(0)), jury.closeness(opinions, among))
        return duels.verdict(standing, jury.counts[among].sum(axis=0) > 0).argmax(axis=1) == labels

    wins = says = np.zeros((1, 1, 1))
    growth, sizes, among = [], growth_sizes(members), np.zeros(members, bool)
    for size, place in enumerate(arrivals, 1):
        own, among[place] = fought.of(range(place, place + 1)), True
        wins, says = wins + own.wins, says + own.says
        if size in sizes:
            growth.append(hits(wins, says, among).sum())
    parts = (fought.of(range(place, place + 1)) for place in range(members))
    without = np.array([hits(wins - own.wins, says - own.says, np.arange(members) != n) for n, own in enumerate(parts)])
    right, main = hits(wins, says, among), main_classes(jury.counts)
    alone = rules.choices(np.where(main[:, None], votes.logits, -np.inf), jury.counts) == labels
    duties = [(main[:, labels] & marked).sum(axis=1) for marked in (True, alone, right)]
    lost, gained = (right & ~without).sum(axis=1), (~right & without).sum(axis=1)
    return [lost, gained, np.column_stack(duties), np.array(growth), faults.trials(votes.logits, jury.counts, labels)]
