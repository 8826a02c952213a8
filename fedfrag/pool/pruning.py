"""Which members the pool would be no worse without, by the counts from held-out images."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedfrag.errors import listing
from fedfrag.pool.counts import main_classes
from fedfrag.pool.faults import SURE
from fedfrag.pool.inventory import MemberInfo
from fedfrag.pool.metrics import wilson
from fedfrag.pool.scores import Scores

_MOST_OUTDATED = 0.25  # of the pool at a time: the counts tell what one member's loss costs, and not that of many


@dataclass(frozen=True)
class Finding:
    member: MemberInfo
    reason: str


def findings(
    members: Sequence[MemberInfo],
    classes: Sequence[str],
    scored: Scores,
    among: Collection[str],
    old: Collection[str],
    faulty: Mapping[int, str],
) -> tuple[list[Finding], list[Finding]]:
    """Of the ids `among` a version's `members`: those to drop, the worst first, and those that are spared after all.

    While some are `faulty`, the others' worth is that in a spoilt vote, and none goes for it.
    """
    counts = np.array([[member.class_counts.get(name, not member.samples) for name in classes] for member in members])
    lost, gained, duties, choices = *map(scored.total, ("lost", "gained", "duties")), main_classes(counts).sum(axis=1)
    voters, room = (counts > 0).sum(axis=0), max(1, int(_MOST_OUTDATED * len(members)))
    poor = {place: _fault(lost[place], gained[place], duties[place], choices[place]) for place in range(len(members))}
    if faulty:
        poor = dict.fromkeys(poor, "") | dict(faulty)
    dropped, spared = [], []
    for place in sorted(poor, key=lambda place: (not poor[place], lost[place] - gained[place])):
        member, reason, seen = members[place], poor[place], counts[place] > 0
        if member.id not in among or not (reason or member.id in old):
            continue
        cause = reason or f"it is {member.age_days:.1f} days old"
        if last := np.compress(seen & (voters == 1), classes).tolist():
            way_out = ", so only `pool remove` takes it out" * (place in faulty)
            spared.append(Finding(member, f"{cause}, but it is the last voter for {listing(last, 5)}{way_out}"))
        elif not reason and _surely_more(lost[place], gained[place], 1):
            spared.append(Finding(member, f"{cause}, but the vote is worse without it"))
        elif not reason and room < 1:
            spared.append(Finding(member, f"{cause}, but the pool must be scored again before more go"))
        else:
            dropped.append(Finding(member, reason or f"{cause}, and the vote does as well without it"))
            voters, room = voters - seen, room - 1
    return dropped, spared


def _fault(lost: float, gained: float, duties: Sequence[float], choices: int) -> str:
    if _surely_more(gained, lost, SURE):
        return f"without it the vote gets {gained:,.0f} more images right, and {lost:,.0f} more wrong"
    images, right, vote_right = duties
    # Nearer to guessing than to the vote, on the classes that it had most images of.
    if images and wilson(right / images, images, SURE)[1] < (1 / choices + vote_right / images) / 2:
        return f"it gets {right / images:.0%} of its main classes right, and the vote {vote_right / images:.0%}"
    return ""


def _surely_more(first: float, second: float, errors: float) -> bool:
    """A sign test."""
    return bool(first - second > errors * (first + second) ** 0.5)
