"""How good a set of answers is, with 95% intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedfrag.pool.duels import Array

Interval = tuple[float, float]
_Z = 1.959964
_THRESHOLDS = 0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
_ERROR_BINS = 15


@dataclass(frozen=True)
class ClassScores:
    """One class against the rest. A figure that the images can't give is None."""

    images: int
    sensitivity: float | None
    sensitivity_interval: Interval | None
    specificity: float | None
    specificity_interval: Interval | None
    auc: float | None = None
    auc_interval: Interval | None = None


@dataclass(frozen=True)
class SiteScores:
    site: int | None  # None for the coordinator's validation set
    name: str | None
    images: int
    accuracy: float | None
    accuracy_interval: Interval | None


@dataclass(frozen=True)
class Answered:
    threshold: float
    share: float  # of the images
    accuracy: float | None  # on those


@dataclass(frozen=True)
class Evaluation:
    rule: str
    images: int
    accuracy: float
    accuracy_interval: Interval
    balanced_accuracy: float | None
    balanced_accuracy_interval: Interval | None
    classes: tuple[str, ...]
    per_class: dict[str, ClassScores]
    confusion: list[list[int]]  # a row for each true class, a column for each answer
    version: int = 0
    calibrated: bool = False
    calibration_error: float | None = None  # the mean gap between the answer's probability and its accuracy
    answered: list[Answered] = field(default_factory=list)
    by_site: list[SiteScores] = field(default_factory=list)
    growth: list[tuple[int, float]] = field(default_factory=list)  # the pairwise vote of so many earliest members
    notes: tuple[str, ...] = ()


def evaluation(
    probabilities: Array, labels: Array, classes: Sequence[str], rule: str, threshold: float = 0
) -> Evaluation:
    answers, chances = probabilities.argmax(axis=1), probabilities.max(axis=1)
    confusion, hits = np.zeros((len(classes), len(classes)), int), answers == labels
    np.add.at(confusion, (labels, answers), 1)
    found = from_counts(confusion, len(labels), int(hits.sum()), classes, rule)
    per_class = {}
    for label, name in enumerate(classes):
        auc, interval = _auc(probabilities[labels == label, label], probabilities[labels != label, label])
        per_class[name] = replace(found.per_class[name], auc=auc, auc_interval=interval)
    gaps = np.bincount((chances * _ERROR_BINS).astype(int).clip(max=_ERROR_BINS - 1), chances - hits)
    return replace(
        found,
        per_class=per_class,
        calibration_error=float(abs(gaps).sum() / len(labels)),
        answered=answered(chances, np.ones(len(labels)), hits, threshold),
    )


def from_counts(confusion: Array, images: int, right: int, classes: Sequence[str], rule: str) -> Evaluation:
    """`images` and `right` may count more than the confusion does."""
    sizes, hits, named = confusion.sum(axis=1), confusion.diagonal(), confusion.sum(axis=0)
    per_class = {
        name: ClassScores(int(size), *share(hit, size), *share(sizes.sum() - size - (own - hit), sizes.sum() - size))
        for name, size, hit, own in zip(classes, sizes, hits, named, strict=True)
    }
    return Evaluation(
        rule, images, right / images, wilson(right / images, images), *_balanced(hits[sizes > 0], sizes[sizes > 0]),
        tuple(classes), per_class, confusion.tolist(),
    )  # fmt: skip


def answered(chances: Array, images: Array, hits: Array, threshold: float) -> list[Answered]:
    """For the usual thresholds and this one. Each of `chances` stands for so many `images`."""
    found = []
    for least in sorted({*_THRESHOLDS, threshold}):
        count = images[chances >= least].sum()
        found.append(Answered(least, float(count / images.sum()), share(hits[chances >= least].sum(), count)[0]))
    return found


def _balanced(hits: Array, sizes: Array) -> tuple[float | None, Interval | None]:
    if not len(sizes):
        return None, None
    rates = hits / sizes
    mean, variance = float(rates.mean()), np.sum(rates * (1 - rates) / sizes) / len(sizes) ** 2
    # As many images as a plain share would need to be this certain, and at most those of a balanced set.
    effective = min(mean * (1 - mean) / variance if variance else np.inf, len(sizes) ** 2 / np.sum(1 / sizes))
    return mean, wilson(mean, effective)


def recalls(answers: Array, labels: Array) -> Array:
    """The accuracy within each class that has images."""
    sizes = np.bincount(labels)
    return np.bincount(labels, answers == labels)[sizes > 0] / sizes[sizes > 0]


def share(hits: float, count: float) -> tuple[float | None, Interval | None]:
    return (float(hits / count), wilson(hits / count, count)) if count else (None, None)


def _auc(own: Array, others: Array) -> tuple[float | None, Interval | None]:
    """The area under the ROC curve. DeLong's variance gives the number of images for a Wilson interval."""
    if not len(own) or not len(others):
        return None, None
    beaten, beating = _share_below(others, own), _share_below(own, others)
    area = float(beaten.mean())
    variance = beaten.var() / len(own) + beating.var() / len(others)
    return area, wilson(area, area * (1 - area) / variance if variance else min(len(own), len(others)))


def _share_below(scores: Array, marks: Array) -> Array:
    ordered = np.sort(scores)
    return (np.searchsorted(ordered, marks, "left") + np.searchsorted(ordered, marks, "right")) / (2 * len(scores))


def wilson(rate: float, count: float, errors: float = _Z) -> Interval:
    centre = (rate + errors**2 / (2 * count)) / (1 + errors**2 / count)
    half = errors * np.sqrt(rate * (1 - rate) / count + errors**2 / (4 * count**2)) / (1 + errors**2 / count)
    return float(np.clip(centre - half, 0, rate)), float(np.clip(centre + half, rate, 1))
