"""Probabilities that mean what they say, fitted from counts alone.

Held-out images are binned by the log-odds of their answer. A smooth, rising curve through the bins maps those log-odds
to the chance of being right. It never changes an answer.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedfrag.pool import claims
from fedfrag.pool.duels import Array

FEWEST_SCORED = 100  # images
_WIDTH = 0.5
CENTRES = np.arange(-4, 16, _WIDTH) + _WIDTH / 2
# Of the whole vote, of the images that stop early, and of those that don't; a bin; its images and its hits.
BINS = 3, len(CENTRES), 2
_STIFFNESS = 50
_TINY = 1e-30
_LEAD = 1e-3  # in log-odds: what the answer keeps over the runner-up


def binned(probabilities: Array, labels: Array) -> Array:
    odds = _log_odds(probabilities, _is_answer(probabilities))[:, 0]
    places = abs(odds[:, None] - CENTRES).argmin(axis=1)
    hits = places[probabilities.argmax(axis=1) == labels]
    return np.stack([np.bincount(own, minlength=len(CENTRES)) for own in (places, hits)], axis=1)


def bins_from_bytes(packed: bytes) -> Array:
    return np.frombuffer(packed, "<u4").reshape(BINS).astype(int)


@dataclass(frozen=True)
class Calibration:
    curve: Array  # the log-odds of being right, at each of `CENTRES`
    slope: float  # of the straight line that fits best

    @classmethod
    def fit(cls, bins: Array) -> Self | None:
        if bins[:, 0].sum() < FEWEST_SCORED:
            return None
        slope = np.diff(_logistic(bins, stiffness=1e7))[0] / _WIDTH
        return cls(np.maximum.accumulate(_logistic(bins, _STIFFNESS)), max(float(slope), 0.01))

    def chance(self, log_odds: Array) -> Array:
        return _sigmoid(self._on_curve(log_odds[:, None]))[:, 0]

    def _on_curve(self, log_odds: Array) -> Array:
        rises = (log_odds - CENTRES[:-1]).clip(0, _WIDTH) * (np.diff(self.curve) / _WIDTH)
        return self.curve[0] + rises.sum(axis=1, keepdims=True)

    def __call__(self, probabilities: Array) -> Array:
        """The other classes share the rest, as sharpened or softened as the answer was."""
        is_answer = _is_answer(probabilities)
        others = np.where(is_answer, 0, probabilities + _TINY)
        others = (others / others.max(axis=1, keepdims=True)) ** self.slope
        total = others.sum(axis=1, keepdims=True)
        odds = self._on_curve(_log_odds(probabilities, is_answer))
        chance = _sigmoid(np.maximum(odds, _LEAD - np.log(total)))
        return np.where(is_answer, chance, (1 - chance) * others / total)


@dataclass(frozen=True)
class Calibrations:
    whole: Calibration
    stopped: Calibration | None
    unsettled: Calibration | None

    @classmethod
    def fit(cls, bins: Mapping[int, Array], trusted: Collection[int]) -> Self | None:
        """From each site's bins."""
        shares = claims.shares({site: own[0, :, 0].sum() for site, own in bins.items()}, trusted)
        whole, *early = map(Calibration.fit, np.sum([shares[site] * own for site, own in bins.items()], axis=0))
        return cls(whole, *early) if whole else None


def _logistic(bins: Array, stiffness: float) -> Array:
    """A value for each bin, by Newton's method, with a penalty on bends.

    A weak pull towards no change keeps it finite where every answer was right.
    """
    (images, hits), identity = bins.T, np.eye(len(CENTRES))
    bends, steps = np.diff(identity, 2, axis=0), np.diff(identity, axis=0)
    penalty = stiffness * bends.T @ bends + (steps.T @ steps + identity / 100) / len(CENTRES)
    curve = np.zeros(len(CENTRES))
    for _ in range(30):
        chance = _sigmoid(curve)
        gradient = hits - images * chance - penalty @ (curve - CENTRES)
        step = np.linalg.solve(np.diag(images * chance * (1 - chance)) + penalty, gradient)
        curve += step / max(1, abs(step[images > 0]).max() / 2)
    return curve


def _is_answer(probabilities: Array) -> Array:
    return probabilities.argmax(axis=1, keepdims=True) == np.arange(probabilities.shape[1])


def _log_odds(probabilities: Array, is_answer: Array) -> Array:
    rest = np.where(is_answer, 0, probabilities).sum(axis=1, keepdims=True)
    return np.log(probabilities.max(axis=1, keepdims=True) / (rest + _TINY))


def _sigmoid(log_odds: Array) -> Array:
    return 0.5 + np.tanh(log_odds / 2) / 2
