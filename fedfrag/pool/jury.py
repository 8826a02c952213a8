"""From members' opinions to a rule's probabilities. It is pure arithmetic, so that `export` can trace it."""

from collections.abc import Mapping

import numpy as np

from fedfrag.learners.panel import Opinions
from fedfrag.learners.voter import Voter
from fedfrag.pool import rules
from fedfrag.pool.committee import Committee
from fedfrag.pool.duels import Array
from fedfrag.pool.rules import Rule, Votes
from fedfrag.pool.stacking import Stack


class Jury:
    def __init__(self, voters: Mapping[str, Voter], believed: Mapping[int, Array], stack: Stack | None = None) -> None:
        """`voters` are by id, in the order of the opinions. `believed` are each site's counts."""
        self.voters, self._stack = list(voters.values()), stack
        self.counts = np.array([voter.class_counts for voter in self.voters])
        self.believed = np.array([believed[voter.member.manifest.site] for voter in self.voters])
        self._accuracies = np.array([voter.member.manifest.accuracy for voter in self.voters], float)
        for array in (self.counts, self.believed, self._accuracies):
            array.flags.writeable = False  # one rule must not change what the next one sees
        self._owners = np.repeat(range(len(voters)), [len(voter.profiled) for voter in self.voters])
        self.profiled = np.concatenate([voter.profiled for voter in self.voters])
        self._profile_shares = self._shares_among(np.ones(len(voters), bool))
        if stack:
            self._committee = Committee([voters[name] for name in stack.committee], stack.seating, self.voters)

    def votes(self, opinions: Opinions) -> Votes:
        logits, closeness = opinions.logits.transpose(1, 0, 2), self.closeness(opinions)
        if isinstance(logits, np.ndarray):
            logits.flags.writeable = closeness.flags.writeable = False
        return Votes(logits, self.counts, self.believed, self._accuracies, closeness)

    def closeness(self, opinions: Opinions, among: Array | None = None) -> Array:
        """(images, classes): the mean over each class's profiles, of all members or of those marked."""
        shares, lacking = self._profile_shares if among is None else self._shares_among(among)
        return (opinions.closeness @ shares if len(shares) else opinions.logits[:, 0]) + lacking

    def _shares_among(self, among: Array) -> tuple[Array, Array]:
        weights = np.zeros((len(self.profiled), self.counts.shape[1]), np.float32)
        own = np.sqrt(self.believed[self._owners, self.profiled]) * among[self._owners]
        weights[range(len(own)), self.profiled] = own
        totals = weights.sum(axis=0)
        return weights / np.where(totals, totals, 1), np.where(totals, 0, np.nan)

    def probabilities(self, opinions: Opinions, votes: Votes, name: str, rule: Rule | None) -> Array:
        """A `rule` of None is the stacked vote."""
        found = rules.apply(rule or rules.pairwise, votes, name)
        if rule:
            return found
        assert self._stack
        stacked = self._stack.stacker(self._committee.features(opinions), found)
        if len(self._stack.committee) == len(self.voters):
            return stacked
        # The members outside the committee get their say through the default rule, on the classes that it can judge.
        is_weak = self.weak(rules.met_pairs(self.counts))
        stacked = stacked * np.sqrt(np.where(is_weak, found.max(axis=1, keepdims=True), found))
        return stacked / stacked.sum(axis=1, keepdims=True)

    def decide(self, opinions: Opinions, name: str, rule: Rule | None) -> tuple[Array, Array]:
        """The probabilities, and the agreement with their answers."""
        probabilities = self.probabilities(opinions, votes := self.votes(opinions), name, rule)
        return probabilities, rules.agreement(votes, probabilities.argmax(axis=1))

    def weak(self, judged: Array) -> Array:
        """Marks the classes that are judged against fewer than half of the others."""
        held = self.counts.any(axis=0)
        return ~held | (2 * (judged.sum(axis=1) - 1) < max(1, held.sum() - 1))
