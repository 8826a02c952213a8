"""Which members are broken or dishonest, by the counts from held-out images.

No test here goes by the vote, which such members may have taken over, and no site vouches for its own members.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.numpy

from fedfrag.pool import claims
from fedfrag.pool.database import VALIDATION
from fedfrag.pool.duels import Array, beliefs_of
from fedfrag.study import FEWEST_IMAGES, Study

# Images, and those that a member gets right against one rival: any two of its classes; its commonest against another;
# another against its commonest. Whatever ignores the image gets half of the first kind, or of the other two together.
TRIALS = 3, 2
SURE = 3  # standard errors, since every member is put to the test
_USUAL_HELD_OUT, _SHORTFALL = 0.05, 4


def trials(logits: Array, class_counts: Array, labels: Array) -> Array:
    """(members, *TRIALS). An image's rival is each of the member's other classes in turn."""
    found = np.zeros((len(logits), *TRIALS), int)
    for own, beliefs, counts in zip(found, beliefs_of(logits, class_counts), class_counts, strict=True):
        seen, commonest = np.flatnonzero(counts), counts.argmax()
        if len(seen) > 1:
            rows = np.flatnonzero(counts[labels])
            truth = labels[rows]
            rivals = seen[(seen.searchsorted(truth) + 1 + rows % (len(seen) - 1)) % len(seen)]
            beats_rival, beats_commonest = (
                beliefs[truth, rows] > beliefs[other, rows] for other in (rivals, commonest)
            )
            kinds = beats_rival, beats_rival[truth == commonest], beats_commonest[truth != commonest]
            own[:] = [(len(kind), kind.sum()) for kind in kinds]
    return found


def faults(
    sites: Sequence[int],
    claimed: Mapping[int, Sequence[int]],
    counted: Mapping[int, tuple[int, Array]],
    study: Study,
) -> dict[int, str]:
    """The cause, by a member's place. `sites` are the members'; `counted` has each site's images and its trials."""
    found = _guessing(np.array(sites), counted, study)
    doubted = claims.doubted(claimed, study.trusted_sites)
    for place, site in enumerate(sites):
        expected = sum(claimed[site]) * min(study.held_out, _USUAL_HELD_OUT) / _SHORTFALL
        if site in counted and expected > FEWEST_IMAGES + (images := counted[site][0]) and (images or site in doubted):
            found[place] = f"its site claims {sum(claimed[site]):,} images, and holds out only {images:,}"
    return {place: found[place] for place in sorted(found) if sites[place] not in study.trusted_sites}


def _guessing(sites: Array, counted: Mapping[int, tuple[int, Array]], study: Study) -> dict[int, str]:
    """Members that are surely nearer to guessing than to the median member."""
    shares = claims.shares({site: images for site, (images, _) in counted.items()}, study.trusted_sites)
    total = np.zeros((len(sites), *TRIALS))
    for site, (_, own) in counted.items():
        others = own * (sites != site)[:, None, None]
        images, right = others[:, 0].sum(axis=0)
        if site == VALIDATION or 2 * right > images:  # or else most members contradict this site's labels
            total += shares[site] * others
    images, right = total[..., 0], total[..., 1]
    rates, variances = (right + 1) / (images + 2), 0.25 / np.maximum(images, 1e-9)
    tests = {
        "between two of its classes": (rates[:, 0], variances[:, 0]),
        "between its commonest class and another": (rates[:, 1:].mean(axis=1), variances[:, 1:].sum(axis=1) / 4),
    }
    found: dict[int, str] = {}
    for choice, (rate, variance) in tests.items():
        if (is_tested := variance < 0.01).sum() > 2:
            usual = np.median(rate[is_tested])
            for place in np.flatnonzero(rate + SURE * np.sqrt(variance) < (0.5 + usual) / 2).tolist():
                figures = f"it is right for {rate[place]:.0%} of images, and the median member for {usual:.0%}"
                found.setdefault(place, f"it is faulty, perhaps from wrong labels: choosing {choice}, {figures}")
    return found


def counted_in(file: bytes, members: int) -> tuple[int, Array]:
    """The images and the trials, from counts that were checked when they were stored."""
    arrays = safetensors.numpy.load(file)
    found = arrays.get("trials", np.zeros((members, *TRIALS))).reshape(members, *TRIALS)
    return int(arrays["confusion"].reshape(-1, 3)[:, 2].sum()), found
