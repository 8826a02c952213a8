"""What a sweep found, and the cost-benefit score between its neighbouring settings."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any, NamedTuple, Self

from fedfrag.reports.tables import csv_text

SIGMA = 1_000  # for an accuracy as a fraction
ETA = 100_000  # milliseconds of CPU time for training, over all members
SIZE_AXES = "sample_size", "window", "members"


class Point(NamedTuple):
    learner: str | None
    sample_size: int | None
    window: str | None
    members: int

    def label(self, without: str = "") -> str:
        texts = self.learner, f"{self.sample_size} images", f"window {self.window}", f"{self.members} members"
        return ", ".join(
            str(text) for axis, text, own in zip(self._fields, texts, self, strict=True) if own and axis != without
        )


@dataclass(frozen=True)
class Epoch:
    epoch: int
    members: list[float]
    vote: float
    full_model: float | None


@dataclass(frozen=True)
class Repeat:
    seed: int
    rules: dict[str, float]
    members: list[float]  # each one's accuracy alone
    full_model: float | None
    training_cpu_seconds: float
    bytes: int  # of the members' files
    curve: list[Epoch]

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        return replace(cls(**values), curve=[Epoch(**own) for own in values["curve"]])


@dataclass(frozen=True)
class Setting:
    """Means over the repeats."""

    learner: str | None
    sample_size: int | None
    window: str | None
    members: int
    accuracy: float  # of the first rule
    accuracy_spread: float | None  # a standard deviation
    rules: dict[str, float]
    mean_member: float
    full_model: float | None
    training_cpu_seconds: float
    repeats: Sequence[Repeat]

    @classmethod
    def of(cls, point: Point, repeats: Sequence[Repeat]) -> Self:
        first = [next(iter(own.rules.values())) for own in repeats]
        full = [own.full_model for own in repeats if own.full_model is not None]
        return cls(
            *point, fmean(first), stdev(first) if len(first) > 1 else None,
            {name: fmean(own.rules[name] for own in repeats) for name in repeats[0].rules},
            fmean(fmean(own.members) for own in repeats), fmean(full) if full else None,
            fmean(own.training_cpu_seconds for own in repeats), repeats,
        )  # fmt: skip

    @property
    def point(self) -> Point:
        return Point(self.learner, self.sample_size, self.window, self.members)


@dataclass(frozen=True)
class Step:
    axis: str
    others: str  # the settings that stay as they are
    start: int | str
    end: int | str
    accuracy_gain: float
    added_milliseconds: float
    score: float


@dataclass(frozen=True)
class Sweep:
    folder: str
    dataset: str
    epochs: int
    settings: list[Setting]
    steps: list[Step]
    trained_members: int  # in this call
    seconds: float
    notes: tuple[str, ...]


def lines_along(settings: Sequence[Setting], axis: str) -> dict[str, list[Setting]]:
    """The settings that differ only in `axis`, by what they share."""
    lines: dict[str, list[Setting]] = {}
    for setting in settings:
        lines.setdefault(setting.point.label(without=axis), []).append(setting)
    return lines


def steps_between(settings: Sequence[Setting]) -> list[Step]:
    steps = []
    for axis in SIZE_AXES:
        for others, line in lines_along(settings, axis).items():
            for start, end in pairwise(line):
                gain, added = (
                    end.accuracy - start.accuracy,
                    1000 * (end.training_cpu_seconds - start.training_cpu_seconds),
                )
                score = SIGMA * gain * math.exp(min(-added / ETA, 700))  # a float holds no more
                steps.append(Step(axis, others, getattr(start, axis), getattr(end, axis), gain, added, score))
    return steps


def as_csv(result: Sweep) -> dict[str, str]:
    """The tables, by name."""
    runs = [(setting.point, own) for setting in result.settings for own in setting.repeats]
    results = [
        (*point, own.seed, rule, accuracy, fmean(own.members), own.full_model, own.training_cpu_seconds, own.bytes)
        for point, own in runs
        for rule, accuracy in own.rules.items()
    ]
    curves = [
        (*point, own.seed, at.epoch, min(at.members), fmean(at.members), max(at.members), at.vote, at.full_model)
        for point, own in runs
        for at in own.curve
    ]
    run = *Point._fields, "seed"
    return {
        "results": csv_text(
            [(*run, "rule", "accuracy", "mean_member", "full_model", "training_cpu_seconds", "bytes"), *results]
        ),
        "steps": csv_text([[field.name for field in fields(Step)], *map(astuple, result.steps)]),
        "curves": csv_text(
            [(*run, "epoch", "worst_member", "mean_member", "best_member", "vote", "full_model"), *curves]
        ),
    }
