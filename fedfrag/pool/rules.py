"""How members' outputs become one answer.

A rule is a pure function that scores each class of each image. It takes `logits` and, by name, any of the
other fields of `Votes`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfrag.errors import FedfragError, failure, suggestion
from fedfrag.plugins import load_object

Array = NDArray[Any]
Rule = Callable[..., Array]

DEFAULT = "pairwise"
STACKED = "stacked"

_FEW_IMAGES_BONUS = 6  # a net knows its few images of a class by heart, and still misses new ones
_SOFTENING = 2  # or one member's confident mistake would veto a class
_RIVALS = 20
_PROFILE_SAY = 0.1  # less than that of a member with one image of each class
_PROFILE_SHARPNESS = 2


@dataclass(frozen=True)
class Votes:
    logits: Array  # (members, images, classes): log-probabilities
    class_counts: Array  # (members, classes): training images
    believed_counts: Array  # (members, classes): the same, cut down where one site's would rule the rest
    accuracies: Array  # (members,): on the site's held-out images; NaN where it had too few
    closeness: Array  # (images, classes): to the class's profiles; NaN where it has none


def soft(logits: Array) -> Array:
    return np.exp(logits).mean(axis=0)


def majority(logits: Array) -> Array:
    tops = logits.argmax(axis=2)[..., None] == np.arange(logits.shape[2])
    return tops.sum(axis=0) + soft(logits) / 2  # less than a vote, so it only breaks ties


def winner_soft(logits: Array, winners: int | None = None) -> Array:
    return soft(_most_confident(logits, winners))


def winner_majority(logits: Array, winners: int | None = None) -> Array:
    return majority(_most_confident(logits, winners))


def weighted(logits: Array, accuracies: Array) -> Array:
    known = ~np.isnan(accuracies)
    weights = np.where(known, accuracies, accuracies[known].mean() if known.any() else 1)
    return np.average(np.exp(logits), axis=0, weights=weights if weights.any() else None)


def pairwise(logits: Array, class_counts: Array, believed_counts: Array, closeness: Array) -> Array:
    """Classes meet in pairs, and a member has a say only as far as it has seen both.

    A pair that no member has seen goes by the profiles, or is a draw. With many classes, each meets
    only the image's 20 likeliest.
    """
    # Images go last, where numpy's loops are long: (classes, rivals, images).
    claimed, counts = class_counts.astype(np.float32), believed_counts.astype(np.float32)
    corrections = _FEW_IMAGES_BONUS / np.sqrt(claimed + 4) - np.log1p(claimed)
    beliefs = softmax((logits + corrections[:, None]) / _SOFTENING)
    beliefs = beliefs.transpose(0, 2, 1) + np.float32(1e-30)
    rivals = np.arange(counts.shape[1])[:, None]
    if len(rivals) > _RIVALS:
        rivals = np.argsort(-(counts[..., None] ** 0.5 * beliefs).sum(axis=0), axis=0)[:_RIVALS]

    near = closeness.T.astype(np.float32)
    lead = np.nan_to_num(near[:, None] - np.take_along_axis(near, rivals, axis=0))
    wins = _PROFILE_SAY / (1 + np.exp(-_PROFILE_SHARPNESS * lead))
    says = np.float32(_PROFILE_SAY)
    for belief, count in zip(beliefs, counts, strict=True):
        belief = np.ascontiguousarray(belief)
        own, other = count[:, None, None], count[rivals]
        say = own * other / np.maximum(own + other, 1)  # grows as the variance of its judgement shrinks
        wins += say * (belief[:, None] / (belief[:, None] + np.take_along_axis(belief, rivals, axis=0)))
        says = says + say
    scores = _SOFTENING * np.log(wins / says).sum(axis=1).T
    return softmax(np.where(class_counts.any(axis=0), scores, -np.inf))


RULES: dict[str, Rule] = {
    "soft": soft,
    "majority": majority,
    "winner-soft": winner_soft,
    "winner-majority": winner_majority,
    "weighted": weighted,
    "pairwise": pairwise,
}


def rule_named(name: str) -> Rule:
    """A built-in rule, `winner-soft:B` or `winner-majority:B`, or the user's `module:function`."""
    base, colon, detail = name.rpartition(":")
    if name in RULES:
        return RULES[name]
    if base in ("winner-soft", "winner-majority"):
        if not detail.isdecimal() or int(detail) < 1:
            raise FedfragError(f'"{name}" needs a number of winners, 1 or more, as in {base}:5.')
        return partial(RULES[base], winners=int(detail))
    if not colon:
        known = suggestion(name, [*RULES, STACKED], "rules")
        raise FedfragError(f'There is no rule "{name}". {known} Name your own as module:function.')
    rule: Rule = load_object(name)
    if not callable(rule):
        raise FedfragError(f"{name} is not a function. Name one that takes logits and returns scores.")
    return rule


def apply(rule: Rule, votes: Votes, name: str) -> Array:
    """The rule's scores as probabilities. Scores that go below zero are read as logits."""
    offered = [field.name for field in fields(Votes)][1:]
    try:
        asked = list(inspect.signature(rule).parameters)[1:]
        scores = np.asarray(rule(votes.logits, **{key: getattr(votes, key) for key in asked if key in offered}), float)
    except Exception as error:
        raise FedfragError(
            f"The rule {name} failed ({failure(error)}). It takes logits (members, images, "
            f"classes) and, by name, any of: {', '.join(offered)}."
        ) from error
    if scores.shape != votes.logits.shape[1:]:
        raise FedfragError(
            f"The rule {name} gave shape {scores.shape}. Return (images, classes), here {votes.logits.shape[1:]}."
        )
    if not np.isfinite(scores.max(axis=1)).all():
        raise FedfragError(f"The rule {name} gave NaN or infinity. Return finite scores.")
    are_logits = (scores.min(axis=1) < 0) | ~scores.any(axis=1)
    scores = np.where(are_logits[:, None], softmax(scores), scores)
    return scores / scores.sum(axis=1, keepdims=True)


def balanced(logits: Array, class_counts: Array) -> Array:
    """Members' probabilities with their own label mix taken out."""
    return softmax(logits - np.log1p(class_counts, dtype=np.float32)[..., None, :])


def agreement(votes: Votes, answers: Array) -> Array:
    """Among the members that have seen the answer's class and another, the share that side with it."""
    seen = votes.class_counts > 0
    able = (seen & (seen.sum(axis=1, keepdims=True) > 1))[:, answers]
    siding = balanced(votes.logits, votes.class_counts).argmax(axis=2) == answers
    return (able & siding).sum(axis=0) / np.maximum(able.sum(axis=0), 1)


def met_pairs(class_counts: Array) -> Array:
    """(classes, classes): whether some member has seen both."""
    seen = (class_counts > 0).astype(np.float32)
    return seen.T @ seen > 0


def softmax(scores: Array) -> Array:
    raised = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


def _most_confident(logits: Array, winners: int | None) -> Array:
    """For each image, the logits of the members surest of it: by default a quarter of them."""
    order = np.argsort(-logits.max(axis=2), axis=0, kind="stable")[: winners or -(-len(logits) // 4)]
    return np.take_along_axis(logits, order[..., None], axis=0)
