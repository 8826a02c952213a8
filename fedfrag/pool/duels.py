"""The pairwise rule's arithmetic. It is a sum over members, so one can be added or taken away cheaply."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

PROFILE_SAY = 0.1  # less than that of a member with one image of each class
_PROFILE_SHARPNESS = 2
_FEW_IMAGES_BONUS = 6  # a net knows its few images of a class by heart, and still misses new ones
_SOFTENING = 2  # or one member's confident mistake would veto a class
_RIVALS = 20
_VALUES_AT_ONCE = 2**16


class Standing(NamedTuple):
    """Both are (classes, rivals, images), or broadcast to it. Images go last, where numpy's loops are long."""

    wins: Array
    says: Array


class Duels:
    def __init__(self, logits: Array, class_counts: Array, believed_counts: Array) -> None:
        self._beliefs, self._counts = beliefs_of(logits, class_counts), believed_counts.astype(np.float32)
        self._rivals = None
        if class_counts.shape[1] > _RIVALS:
            self._rivals = np.argsort(-(self._counts[..., None] ** 0.5 * self._beliefs).sum(axis=0), axis=0)[:_RIVALS]

    def against(self, by_class: Array) -> Array:
        """From (any, classes, images or 1) to (any, rivals, images or 1)."""
        return by_class if self._rivals is None else np.take_along_axis(by_class, self._rivals[None], axis=1)

    def of(self, members: range) -> Standing:
        _, classes, images = self._beliefs.shape
        step, wins, says = max(1, _VALUES_AT_ONCE // (classes * min(classes, _RIVALS) * images)), 0, 0
        for start in members[::step]:
            some = slice(start, min(start + step, members.stop))
            belief, count = self._beliefs[some], self._counts[some, :, None]
            say = say_of(count[:, :, None], self.against(count)[:, None])
            wins = wins + (chance(belief[:, :, None], self.against(belief)[:, None]) * say).sum(axis=0)
            says = says + say.sum(axis=0)
        return Standing(wins, says)  # type: ignore[arg-type]

    def with_profiles(self, standing: Standing, closeness: Array) -> Standing:
        """They decide a pair that no member has seen. Where either class has none, it is a draw."""
        near = closeness.T.astype(np.float32)
        lead = near[:, None] - self.against(near[None])
        won = np.where(np.isnan(lead), 0.5, 1 / (1 + np.exp(-_PROFILE_SHARPNESS * lead)))
        return Standing(standing.wins + PROFILE_SAY * won, standing.says + PROFILE_SAY)


def beliefs_of(logits: Array, class_counts: Array) -> Array:
    """(members, classes, images): probabilities, softened, and with each member's own label mix taken out."""
    claimed = class_counts.astype(np.float32)
    corrections = _FEW_IMAGES_BONUS / np.sqrt(claimed + 4) - np.log1p(claimed)
    return softmax((logits + corrections[:, None]).transpose(0, 2, 1).copy() / _SOFTENING, axis=1) + np.float32(1e-30)


def chance(own: Array, other: Array) -> Array:
    """That one class beats another, from a member's beliefs in them."""
    return own / (own + other)


def say_of(own: Array, other: Array) -> Array:
    """A member's weight between two classes, from its counts. It grows as the variance of its judgement shrinks."""
    return own * other / np.maximum(own + other, 1)


def verdict(standing: Standing, held: Array) -> Array:
    """(images, classes): probabilities, among the classes that are `held`."""
    scores = _SOFTENING * np.log(standing.wins / standing.says).sum(axis=1)
    return softmax(np.where(held[:, None], scores, -np.inf), axis=0).T


def softmax(scores: Array, axis: int = -1) -> Array:
    raised = np.exp(scores - scores.max(axis=axis, keepdims=True))
    return raised / raised.sum(axis=axis, keepdims=True)
