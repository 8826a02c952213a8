"""Asking every member, and applying rules to what they say."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from loky import cpu_count

from fedfrag.data.images import Pixels
from fedfrag.errors import FedfragError
from fedfrag.learners.voter import Opinion, Voter
from fedfrag.member import Member
from fedfrag.plugins import unused_name
from fedfrag.pool import claims, rules
from fedfrag.pool.committee import Committee
from fedfrag.pool.rules import Array, Rule, Votes
from fedfrag.pool.store import Snapshot
from fedfrag.study import Study

_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Tally:
    probabilities: dict[str, Array]  # by rule: (images, classes)
    agreement: Array  # (images,): with the first rule's answer
    members: Array  # (members, images): each member's own answer


class Vote:
    """One version of a pool, ready to answer for pixels."""

    def __init__(
        self, snapshot: Snapshot, study: Study, threads: int | None = None, ready: Mapping[str, Voter] | None = None
    ) -> None:
        """Voters that are `ready`, by id, are not built again."""
        if not snapshot.files:
            raise FedfragError("The pool has no members yet. Let a site join, or run the simulation again.")
        self.voters = {
            name: (ready or {}).get(name) or Voter(Member.from_bytes(file), study)
            for name, file in snapshot.files.items()
        }
        if any(voter.member.manifest.study != study.hash for voter in self.voters.values()):
            raise FedfragError(
                "The classes, image size, channels or resizing in study.toml are not those that the members "
                "were trained for. Put them back."
            )
        self.default_rule = rules.STACKED if snapshot.stacker else rules.DEFAULT
        self._study, self.snapshot, self._threads = study, snapshot, threads or cpu_count()
        self._counts = np.array([voter.class_counts for voter in self.voters.values()])
        sites = [voter.member.manifest.site for voter in self.voters.values()]
        claimed = dict(zip(sites, self._counts, strict=True))
        believed = claims.believed(claimed, study.trusted_sites)
        self._believed = np.array([believed[site] for site in sites])
        self.notes = snapshot.notes() + claims.doubts(claimed, study.trusted_sites)
        self._accuracies = np.array([voter.member.manifest.accuracy for voter in self.voters.values()], float)
        self._committee = Committee([self.voters[name] for name in snapshot.committee]) if snapshot.stacker else None

    def unjudged(self, rule: str) -> list[str]:
        """The classes that `rule` can tell from fewer than half of the others, and so will hardly name."""
        profiled = np.zeros(len(self._study.classes), bool)
        for voter in self.voters.values():
            profiled[voter.profiled] = True
        judged = rules.met_pairs(self._counts) | np.outer(profiled, profiled)
        if rule == rules.STACKED and self.snapshot.stacker:
            judged |= rules.met_pairs(self.snapshot.stacker.counts[None])
        return [name for name, is_weak in zip(self._study.classes, self._weak(judged), strict=True) if is_weak]

    def _weak(self, judged: Array) -> Array:
        held = self._counts.any(axis=0)
        return ~held | (2 * (judged.sum(axis=1) - 1) < max(1, held.sum() - 1))

    def __call__(self, pixels: Pixels, chosen: Mapping[str, Rule | None]) -> Tally:
        """Run the members once, and each of the `chosen` rules (see `resolve`) on their outputs."""
        if None in chosen.values() and not self._committee:
            raise FedfragError("This pool has no stacked vote. It takes `simulate --stack`, or `request STUDY stack`.")
        parts = []
        for opinions in self._opinions(pixels):
            votes = self._votes(list(opinions.values()))
            found = {
                name: rules.apply(rule, votes, name) if rule else self._stacked(opinions, votes)
                for name, rule in chosen.items()
            }
            answers = next(iter(found.values())).argmax(axis=1)
            parts.append(Tally(found, rules.agreement(votes, answers), votes.logits.argmax(axis=2).astype(np.int16)))
        return Tally(
            {name: np.concatenate([part.probabilities[name] for part in parts]) for name in chosen},
            np.concatenate([part.agreement for part in parts]),
            np.hstack([part.members for part in parts]),
        )

    def _opinions(self, pixels: Pixels) -> Iterator[dict[str, Opinion]]:
        size = max(1, _VALUES_AT_ONCE // (len(self._study.classes) * max(100, len(self.voters))))
        with ThreadPoolExecutor(self._threads) as threads:
            for start in range(0, len(pixels), size):
                batch = pixels[start : start + size]
                asked = {name: threads.submit(voter, batch) for name, voter in self.voters.items()}
                yield {name: answer.result() for name, answer in asked.items()}

    def _votes(self, opinions: list[Opinion]) -> Votes:
        logits = np.stack([opinion.logits for opinion in opinions])
        closeness, weights = np.zeros(logits.shape[1:]), np.zeros(logits.shape[2])
        for voter, counts, opinion in zip(self.voters.values(), self._believed, opinions, strict=True):
            weight = np.sqrt(counts[voter.profiled])
            closeness[:, voter.profiled] += weight * opinion.closeness
            weights[voter.profiled] += weight
        closeness /= np.where(weights, weights, np.nan)
        votes = Votes(logits, self._counts, self._believed, self._accuracies, closeness)
        for array in vars(votes).values():
            array.flags.writeable = False  # one rule must not change what the next one sees
        return votes

    def _stacked(self, opinions: Mapping[str, Opinion], votes: Votes) -> Array:
        assert self._committee and self.snapshot.stacker
        features = self._committee.features([opinions[name] for name in self.snapshot.committee])
        default = rules.apply(rules.pairwise, votes, rules.DEFAULT)
        stacked = self.snapshot.stacker(features, default)
        if len(self.snapshot.committee) == len(self.voters):
            return stacked
        # The members outside the committee get their say through the default rule, on the classes that it can judge.
        stacked *= (
            np.where(self._weak(rules.met_pairs(self._counts)), default.max(axis=1, keepdims=True), default) ** 0.5
        )
        return stacked / stacked.sum(axis=1, keepdims=True)


def resolve(*given: str | Rule) -> dict[str, Rule | None]:
    """Rules by name. The stacked vote is None, being no pure function of the votes."""
    found: dict[str, Rule | None] = {}
    for rule in given:
        if isinstance(rule, str):
            found[rule] = None if rule == rules.STACKED else rules.rule_named(rule)
        else:
            found[unused_name(rule, [*found, *rules.RULES, rules.STACKED])] = rule
    return found


def several(given: str | Rule | Sequence[str | Rule]) -> Sequence[str | Rule]:
    return [given] if isinstance(given, str) or callable(given) else given
