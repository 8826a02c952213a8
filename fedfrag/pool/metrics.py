"""How good a set of answers is, with 95% intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedfrag.pool.rules import Array

Interval = tuple[float, float]
_Z = 1.959964


@dataclass(frozen=True)
class ClassScores:
    """One class against the rest. A figure that the images can't give is None."""

    images: int
    sensitivity: float | None
    sensitivity_interval: Interval | None
    specificity: float | None
    specificity_interval: Interval | None
    auc: float | None
    auc_interval: Interval | None


@dataclass(frozen=True)
class Evaluation:
    rule: str
    images: int
    accuracy: float
    accuracy_interval: Interval
    balanced_accuracy: float
    balanced_accuracy_interval: Interval
    classes: tuple[str, ...]
    per_class: dict[str, ClassScores]
    confusion: list[list[int]]  # a row for each true class, a column for each answer
    notes: tuple[str, ...] = ()


def evaluation(probabilities: Array, labels: Array, classes: Sequence[str], rule: str) -> Evaluation:
    answers = probabilities.argmax(axis=1)
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (labels, answers), 1)
    per_class = {}
    for label, name in enumerate(classes):
        own, scores = labels == label, probabilities[:, label]
        per_class[name] = ClassScores(
            int(own.sum()),
            *_share(answers[own] == label),
            *_share(answers[~own] != label),
            *_auc(scores[own], scores[~own]),
        )
    rates, sizes = recalls(answers, labels), np.unique(labels, return_counts=True)[1]
    accuracy, mean = float(np.mean(answers == labels)), float(rates.mean())
    variance = np.sum(rates * (1 - rates) / sizes) / len(sizes) ** 2
    # As many images as a plain share would need to be this certain, and at most those of a balanced set.
    effective = min(mean * (1 - mean) / variance if variance else np.inf, len(sizes) ** 2 / np.sum(1 / sizes))
    return Evaluation(
        rule, len(labels), accuracy, _wilson(accuracy, len(labels)), mean, _wilson(mean, effective),
        tuple(classes), per_class, confusion.tolist(),
    )  # fmt: skip


def recalls(answers: Array, labels: Array) -> Array:
    """The accuracy within each class that has images."""
    sizes = np.bincount(labels)
    return np.bincount(labels, answers == labels)[sizes > 0] / sizes[sizes > 0]


def _share(hits: Array) -> tuple[float | None, Interval | None]:
    return (float(hits.mean()), _wilson(hits.mean(), len(hits))) if len(hits) else (None, None)


def _auc(own: Array, others: Array) -> tuple[float | None, Interval | None]:
    """The area under the ROC curve. DeLong's variance gives the number of images for a Wilson interval."""
    if not len(own) or not len(others):
        return None, None
    beaten, beating = _share_below(others, own), _share_below(own, others)
    area = float(beaten.mean())
    variance = beaten.var() / len(own) + beating.var() / len(others)
    return area, _wilson(area, area * (1 - area) / variance if variance else min(len(own), len(others)))


def _share_below(scores: Array, marks: Array) -> Array:
    ordered = np.sort(scores)
    return (np.searchsorted(ordered, marks, "left") + np.searchsorted(ordered, marks, "right")) / (2 * len(scores))


def _wilson(share: float, count: float) -> Interval:
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * np.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return float(np.clip(centre - half, 0, share)), float(np.clip(centre + half, share, 1))
