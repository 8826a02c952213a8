"""The members that the stacked vote reads, and the columns that their outputs make."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedfrag.data.images import Indexes
from fedfrag.errors import FedfragError
from fedfrag.learners.profiles import RANK
from fedfrag.learners.voter import Opinion, Voter
from fedfrag.pool.rules import met_pairs, softmax
from fedfrag.rounding import Floats

MAX_BYTES = 980_000  # for one site, both ways; the rest of 1 MB is left for the messages around them
MAX_MEMBERS = 32
MAX_WIDTH = 512
_IMAGES_A_DETAIL = 20  # more columns than the images can pin down would only cost bytes


class Committee:
    """Each member gives a centred logit and the root of a probability for each class that it knows.

    Where some pair of classes met at no site, profiles add their closeness. If all that passes `MAX_WIDTH`,
    members share seats: those on one seat add their outputs into the same columns. Any room that is left
    goes to details, evenly: the profiles' projections, then the members' last hidden units.
    """

    def __init__(self, voters: Sequence[Voter]) -> None:
        self.voters = voters
        counts = np.array([voter.class_counts for voter in voters])
        held = counts.any(axis=0)
        self._uses_profiles = not met_pairs(counts)[np.ix_(held, held)].all()
        self._known = [_known_classes(row) for row in counts]

        keys = []  # a number for each of a member's main outputs, by kind and class
        for voter, known in zip(voters, self._known, strict=True):
            kinds = [known, known, voter.profiled][: 2 + self._uses_profiles]
            keys.append(np.concatenate([kind * counts.shape[1] + labels for kind, labels in enumerate(kinds)]))
        for seats in range(len(voters), 0, -1):
            seated = [own * seats + place % seats for place, own in enumerate(keys)]
            main = np.unique(np.concatenate(seated))
            if len(main) <= MAX_WIDTH:
                break

        ranks = [self._detail_ranks(voter.blank) for voter in voters]
        places = len(main) + np.argsort(np.argsort(np.concatenate(ranks), kind="stable"))
        details = np.split(places, np.cumsum([len(own) for own in ranks])[:-1])
        self._columns = [np.r_[np.searchsorted(main, own), more] for own, more in zip(seated, details, strict=True)]
        room = max(0, int(counts.sum()) // _IMAGES_A_DETAIL - len(main))
        self.width = min(MAX_WIDTH, len(main) + min(len(places), room))

    def _detail_ranks(self, opinion: Opinion) -> Indexes:
        _, profiles, rank = opinion.projections.shape
        hidden = RANK + np.arange(opinion.hidden.shape[1])
        return np.concatenate([np.tile(np.arange(rank), profiles * self._uses_profiles), hidden])

    def features(self, opinions: Iterable[Opinion]) -> Floats:
        """(images, width), from the members' opinions in the committee's order."""
        features = None
        for voter, known, columns, opinion in zip(self.voters, self._known, self._columns, opinions, strict=True):
            outputs = []
            if len(known):
                logits = opinion.logits[:, known] - np.log1p(voter.class_counts[known], dtype=np.float32)
                outputs += [softmax(logits) ** 0.5, logits - logits.mean(axis=1, keepdims=True)]
            if self._uses_profiles:
                outputs += [opinion.closeness, *opinion.projections.swapaxes(0, 1)]
            if features is None:
                features = np.zeros((self.width, len(opinion.logits)), np.float32)
            kept = columns < self.width
            features[columns[kept]] += np.hstack([*outputs, opinion.hidden]).T[kept]
        assert features is not None
        return features.T


def choose(voters: Sequence[Voter], sizes: Sequence[int]) -> list[int]:
    """The places of the members that cover the classes best, within the bounds. `sizes` are their bytes."""
    counts = np.array([voter.class_counts for voter in voters], float)
    chosen: list[int] = []
    while len(chosen) < min(len(voters), MAX_MEMBERS):
        coverage = np.sqrt(counts + counts[chosen].sum(axis=0)).sum(axis=1)
        coverage[chosen] = -1
        trial = sorted([*chosen, int(coverage.argmax())])
        width = Committee([voters[place] for place in trial]).width
        sums = width * (width + 4 * counts.shape[1] + 4) + 8 * counts.shape[1]
        if sum(sizes[place] for place in trial) + sums > MAX_BYTES:
            break
        chosen = trial
    if not chosen:
        raise FedfragError(
            "Stacking would cost more than 1 MB a site, with these classes and members. Leave out --stack."
        )
    return chosen


def _known_classes(counts: Indexes) -> Indexes:
    """The classes of which a member saw enough for its output to be worth a column."""
    known = np.flatnonzero((counts > 0) & (counts >= min(10, counts.max() / 10)))
    return known if len(known) > 1 else known[:0]
