"""Asking one member at a time, and no further once an image's answer is settled.

Each image goes next to the member with most to say between its leading class and the rivals that this has not yet
clearly beaten. When none is left, the image leaves with the pairwise vote so far. The others get the whole vote.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedfrag.data.images import Indexes, Pixels
from fedfrag.learners.panel import Opinions, Panel, spread
from fedfrag.learners.voter import Voter
from fedfrag.pool import duels, rules
from fedfrag.pool.duels import Array, Standing
from fedfrag.pool.jury import Jury
from fedfrag.pool.stacking import Stack

MOST_CLASSES = 64  # beyond this, following every pair would cost more than asking every member
_CANDIDATES = 64
_LOOKS = 16
# A rival is beaten at this mean lead over even odds, plus the second times the share of the pair's say not yet heard.
_LEAD, _DOUBT = 0.1, 0.2
_SATED = 30  # a say at which a member is worth asking
_HABIT = 0.98  # among equals the earlier member is asked, so that many images go to one at once
_IMAGES_AT_ONCE = 2000
_VALUES_AT_ONCE = 2**22


class Hearing(NamedTuple):
    probabilities: Array  # (images, classes)
    agreement: Array  # (images,)
    asked: Array  # (images,): members


def can_stop(class_counts: Array) -> bool:
    """Whether there are few enough classes, and one of them has met all others."""
    held = class_counts.sum(axis=0) > 0
    return len(held) <= MOST_CLASSES and bool(rules.met_pairs(class_counts)[held][:, held].all(axis=1).any())


class Early:
    def __init__(
        self,
        voters: Mapping[str, Voter],
        believed: Mapping[int, Array],
        stack: Stack | None,
        panel: Panel,
        threads: int,
    ) -> None:
        counts = Jury(voters, believed).believed.astype(np.float32)
        says = duels.say_of(counts[:, :, None], counts[:, None]) * ~np.eye(counts.shape[1], dtype=bool)
        names, first = list(voters), _covering(says)
        self._jury = Jury({names[n]: voters[names[n]] for n in [*first, *range(len(names))]}, believed, stack)
        self._alone = [Panel([voter], 1, panel) for voter in self._jury.voters[: len(first)]]
        self._rest = [Panel(rest, threads, panel)] if (rest := self._jury.voters[len(first) :]) else []
        self._says, self._all_says = says[first], says.sum(axis=0) + duels.PROFILE_SAY
        self._held = counts.sum(axis=0) > 0
        self._looks, self._threads = min(_LOOKS, 3 * len(voters) // 5), threads
        self._size = min(_IMAGES_AT_ONCE, max(1, _VALUES_AT_ONCE // counts.size))

    def __call__(self, pixels: Pixels, rule: str) -> Hearing:
        batches = np.array_split(pixels, max(-(-len(pixels) // self._size), min(self._threads, len(pixels))))
        parts = spread(self._sift, batches, self._threads)
        return Hearing(*map(np.concatenate, zip(*(self._finish(part, rule) for part in parts), strict=True)))

    def _sift(self, pixels: Pixels) -> "_Sifted":
        classes, record = len(self._held), _Record(self._alone, pixels)
        found = Hearing(np.zeros((len(pixels), classes)), np.zeros(len(pixels)), np.zeros(len(pixels), int))
        rows, next_up = np.arange(len(pixels)), np.zeros(len(pixels), int)
        says: Array = np.full((1, 1, 1), duels.PROFILE_SAY, np.float32)
        wins = says / 2
        choices = np.full((len(self._alone), len(pixels)), -1)
        for look in range(1, self._looks + 1):
            logits = np.zeros((len(rows), classes), np.float32)
            for place in np.unique(next_up):
                logits[next_up == place] = record.ask(place, rows[next_up == place])
            claimed, counts = self._jury.counts[next_up], self._jury.believed[next_up].T.astype(np.float32, order="C")
            choices[next_up, rows] = rules.choices(logits[:, None], claimed)[:, 0]
            belief = duels.beliefs_of(logits[:, None], claimed)[..., 0].T.copy()
            say = duels.say_of(counts[:, None], counts)
            wins, says = wins + duels.chance(belief[:, None], belief) * say, says + say

            probabilities = duels.verdict(Standing(wins, says), self._held)
            leaders, images = probabilities.argmax(axis=1), np.arange(len(rows))
            won, said = wins[leaders, :, images], says[leaders, :, images]
            is_open = (won - said / 2) / (said + 1) <= _LEAD + _DOUBT * (1 - said / self._all_says[leaders])
            is_open &= self._held & (leaders[:, None] != np.arange(classes))
            going = is_open.any(axis=1) | (look == 1)  # no member decides alone
            done, answers = rows[~going], leaders[~going]
            judging = rules.able(self._jury.counts)[: len(choices), answers] & (choices[:, done] >= 0)
            found.probabilities[done], found.asked[done] = probabilities[~going], look
            found.agreement[done] = rules.share_siding(judging, choices[:, done], answers)

            rows, wins, says = rows[going], wins.compress(going, 2), says.compress(going, 2)
            if not len(rows):
                break
            offered = self._says[:, leaders[going]]
            worth = (np.sqrt(offered / (offered + said[going] + _SATED)) * is_open[going]).sum(axis=2)
            worth = (worth + 1e-6) * _HABIT ** np.arange(len(worth), dtype=np.float32)[:, None]
            next_up = np.where(choices[:, rows] < 0, worth, -1).argmax(axis=0)
        return _Sifted(found, rows, record.complete(rows) if len(rows) else [], pixels[rows])

    def _finish(self, sifted: "_Sifted", rule: str) -> Hearing:
        found, rows, heard, pixels = sifted
        if len(rows):
            opinions = Opinions.joined([*heard, *(panel(pixels) for panel in self._rest)], axis=1)
            found.probabilities[rows], found.agreement[rows] = self._jury.decide(opinions, rule, rules.RULES.get(rule))
            found.asked[rows] = len(self._jury.voters)
        return found


class _Sifted(NamedTuple):
    found: Hearing
    unsettled: Indexes
    heard: list[Opinions]  # each candidate's, of the unsettled images
    pixels: Pixels


class _Record:
    """What each member has said of a batch, so that none is asked twice about an image."""

    def __init__(self, panels: list[Panel], pixels: Pixels) -> None:
        self._panels, self._pixels = panels, pixels
        self._said: list[list[tuple[Indexes, Opinions]]] = [[] for _ in panels]

    def ask(self, place: int, rows: Indexes) -> Array:
        opinions = self._panels[place](self._pixels[rows])
        self._said[place].append((rows, opinions))
        return opinions.logits[:, 0]

    def complete(self, rows: Indexes) -> list[Opinions]:
        found = []
        for place, said in enumerate(self._said):
            lacking = np.zeros(len(self._pixels), bool)
            lacking[rows] = True
            for asked, _ in said:
                lacking[asked] = False
            if lacking.any():
                self.ask(place, np.flatnonzero(lacking))
            order = np.concatenate([asked for asked, _ in said])
            places = np.zeros(len(self._pixels), int)
            places[order] = np.arange(len(order))
            found.append(Opinions.joined([opinions for _, opinions in said], axis=0).on(places[rows]))
        return found


def _covering(says: Array) -> list[int]:
    """The members that may be asked early. Each adds most to the pairs of classes that the ones before cover least."""
    shares = (says / np.maximum(says.sum(axis=0), 1e-9)).reshape(len(says), -1)
    chosen: list[int] = []
    while len(chosen) < min(_CANDIDATES, len(says)):
        coverage = np.sqrt(shares + shares[chosen].sum(axis=0)).sum(axis=1)
        coverage[chosen] = -1
        chosen.append(int(coverage.argmax()))
    return chosen
