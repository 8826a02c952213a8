"""One version of a pool, ready to answer for pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from loky import cpu_count

from fedfrag.data.images import Pixels
from fedfrag.errors import FedfragError
from fedfrag.learners.panel import Panel
from fedfrag.learners.voter import Voter
from fedfrag.member import Member
from fedfrag.plugins import unused_name
from fedfrag.pool import claims, rules
from fedfrag.pool.duels import Array
from fedfrag.pool.early import Early, Hearing, can_stop
from fedfrag.pool.jury import Jury
from fedfrag.pool.rules import Rule
from fedfrag.pool.store import Snapshot
from fedfrag.study import Study


@dataclass(frozen=True)
class Tally:
    probabilities: dict[str, Array]  # by rule: (images, classes), not calibrated
    members: Array  # (members, images): each member's own answer


class Vote:
    def __init__(
        self, snapshot: Snapshot, study: Study, threads: int | None = None, earlier: "Vote | None" = None
    ) -> None:
        """What an `earlier` vote has built of the same members is not built again."""
        if not snapshot.files:
            raise FedfragError("The pool has no members. Let a site join, or run the simulation again.")
        ready = earlier.voters if earlier else {}
        self.voters: dict[str, Voter] = {
            name: ready.get(name) or Voter(Member.from_bytes(file), study) for name, file in snapshot.files.items()
        }
        if {voter.member.manifest.study for voter in self.voters.values()} != {study.hash}:
            raise FedfragError(
                "The classes, image size, channels or resizing in study.toml are not those that the members "
                "were trained for. Put them back."
            )
        self.study, self.snapshot, self._threads = study, snapshot, threads or cpu_count()
        claimed = {voter.member.manifest.site: voter.class_counts for voter in self.voters.values()}
        self._believed = claims.believed(claimed, study.trusted_sites)
        if self._believed.keys() - snapshot.benched:
            self._believed |= {site: 0 * self._believed[site] for site in snapshot.benched}
        self.notes = snapshot.notes + claims.doubts(claimed, study.trusted_sites)
        self.jury = Jury(self.voters, self._believed, snapshot.stack)
        self.panel: Panel = Panel(self.jury.voters, self._threads, earlier.panel if earlier else None)

    def unjudged(self, rule: str) -> list[str]:
        """The classes that `rule` can tell from fewer than half of the others, and so will hardly name."""
        profiled = np.isin(range(len(self.study.classes)), self.jury.profiled)
        judged = rules.met_pairs(self.jury.counts) | np.outer(profiled, profiled)
        if rule == rules.STACKED and self.snapshot.stack:
            judged |= rules.met_pairs(self.snapshot.stack.stacker.counts[None])
        return np.compress(self.jury.weak(judged), self.study.classes).tolist()

    def chosen(self, *given: str | Rule | None) -> dict[str, Rule | None]:
        """Rules by name (see `resolve`), where None asks for the pool's default."""
        found = resolve(*(rule or self.snapshot.rule for rule in given))
        if None in found.values() and not self.snapshot.stack:
            raise FedfragError("This pool has no stacked vote. It takes `simulate --stack`, or `request STUDY stack`.")
        return found

    def __call__(self, pixels: Pixels, chosen: Mapping[str, Rule | None]) -> Tally:
        """Run the members once, and each of the `chosen` rules on their outputs."""
        found: dict[str, list[Array]] = {name: [] for name in chosen}
        members = []
        for opinions in self.panel.batches(pixels):
            votes = self.jury.votes(opinions)
            members.append(votes.logits.argmax(axis=2).astype(np.int16))
            for name, rule in chosen.items():
                found[name].append(self.jury.probabilities(opinions, votes, name, rule))
        return Tally({name: np.concatenate(parts) for name, parts in found.items()}, np.hstack(members))

    def hear(self, pixels: Pixels, name: str, rule: Rule | None, early: bool = False) -> Hearing:
        """One rule's answers, from all members or from as few as will do."""
        if early and name not in (rules.DEFAULT, rules.STACKED):
            raise FedfragError(f"Only {rules.DEFAULT} and {rules.STACKED} can stop early. Leave out --rule.")
        if early and self.can_stop:
            return self._early(pixels, name)
        parts = [self.jury.decide(opinions, name, rule) for opinions in self.panel.batches(pixels)]
        probabilities, agreement = map(np.concatenate, zip(*parts, strict=True))
        return Hearing(probabilities, agreement, np.full(len(pixels), len(self.voters)))

    @cached_property
    def can_stop(self) -> bool:
        return can_stop(self.jury.counts) and not any(voter.shares_a_pass for voter in self.jury.voters)

    @cached_property
    def _early(self) -> Early:
        return Early(self.voters, self._believed, self.snapshot.stack, self.panel, self._threads)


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
