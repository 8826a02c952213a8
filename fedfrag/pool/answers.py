"""A vote's answers as users get them: calibrated where that is possible, and held back below a threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedfrag.data.images import Pixels
from fedfrag.pool.duels import Array
from fedfrag.pool.inputs import Prediction
from fedfrag.pool.rules import Rule
from fedfrag.pool.vote import Vote

_UNCALIBRATED = "The probabilities are uncalibrated"


class Answers(NamedTuple):
    rule: str
    probabilities: Array  # (images, classes)
    agreement: Array  # this and the rest: (images,)
    asked: Array
    calibrated: Array


def answer(vote: Vote, pixels: Pixels, rule: str | Rule | None, early: bool, threshold: float = 0) -> Answers:
    """It never falls below `threshold` without asking every member."""
    [(name, chosen)] = vote.chosen(rule).items()
    probabilities, agreement, asked = vote.hear(pixels, name, chosen, early)
    calibrated, stopped = np.zeros(len(pixels), bool), asked < len(vote.voters)
    if fits := vote.snapshot.calibrations.get(name):
        for rows, fit in ((~stopped, (early and fits.unsettled) or fits.whole), (stopped, fits.stopped)):
            if fit and rows.any():
                probabilities[rows], calibrated[rows] = fit(probabilities[rows]), True
    found = Answers(name, probabilities, agreement, asked, calibrated)
    if (doubtful := stopped & (probabilities.max(axis=1) < threshold)).any():
        for column, whole in zip(found[1:], answer(vote, pixels[doubtful], rule, early=False)[1:], strict=True):
            column[doubtful] = whole
    return found


def predictions(
    vote: Vote,
    pixels: Pixels,
    paths: Sequence[str | None],
    rule: str | Rule | None,
    threshold: float | None,
    early: bool,
) -> list[Prediction]:
    least, classes, version = vote.study.threshold_or(threshold), vote.study.classes, vote.snapshot.version
    name, *columns = answer(vote, pixels, rule, early, least)
    found = []
    rows = zip(paths, columns[0].argmax(axis=1).tolist(), *(column.tolist() for column in columns), strict=True)
    for path, top, row, agreement, asked, calibrated in rows:
        reason = None if row[top] >= least else _doubt(classes, row, least, calibrated)
        label, probabilities = None if reason else classes[top], dict(zip(classes, row, strict=True))
        found.append(Prediction(path, label, probabilities, agreement, name, version, calibrated, reason, asked))
    return found


def notes(vote: Vote, rule: str | None = None) -> tuple[str, ...]:
    """What a reader of the answers by this rule, or by the default, should know."""
    rule = rule or vote.snapshot.rule
    if rule in vote.snapshot.calibrations:
        return vote.notes
    if vote.snapshot.benched:
        return (*vote.notes, f"{_UNCALIBRATED}: the pool was scored with its faulty members.")
    if rule != vote.snapshot.rule or vote.snapshot.calibrations:
        return (*vote.notes, f"{_UNCALIBRATED}: held-out images have not scored the rule {rule}.")
    return (*vote.notes, f"{_UNCALIBRATED}: too few held-out images have scored version {vote.snapshot.version}.")


def _doubt(classes: Sequence[str], row: Sequence[float], least: float, calibrated: bool) -> str:
    first, second = sorted(range(len(row)), key=lambda label: -row[label])[:2]
    shown = min(row[first], least - 0.001)  # rounding must not lift it to the threshold
    return (
        f"{classes[first]} has {max(shown, 0):.1%}{', uncalibrated' * (not calibrated)}, below the threshold of "
        f"{100 * least:g}%; {classes[second]} has {row[second]:.1%}."
    )
