"""How far a site's class counts are believed. They set its weight, and nobody can check them."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

_DOUBTED_ABOVE = 4  # times the next-largest site
_SEVERAL, _TOWERING = 8, 10  # sites; times the largest of the lower three quarters
_MARGIN = 1.25  # by which a site may always pass the next-largest

Counts = NDArray[np.float64]


def believed(claims: Mapping[int, Sequence[int] | NDArray[np.intp]], trusted: Collection[int]) -> dict[int, Counts]:
    """Each site's images by class, with the largest sites' cut down where they would rule the rest.

    The largest may weigh half as much as all others together, or a little more than the next-largest. If it claims
    several times the next-largest, it counts as the median site: under skew even that much weight would decide most
    pairs. So does any site that towers over three quarters of them, since several may lie together.
    """
    counts = {site: np.array(claim, float) for site, claim in claims.items()}
    if len(counts) >= _SEVERAL:
        table = np.array(list(counts.values()))
        bar, usual = _TOWERING * np.sort(table.sum(axis=1))[-1 - len(table) // 4], np.median(table, axis=0).clip(1)
        counts |= {
            site: np.minimum(own, usual) for site, own in counts.items() if own.sum() > bar and site not in trusted
        }
    if len(counts) < 2 or (top := max(counts, key=lambda site: counts[site].sum())) in trusted:
        return counts
    own, others = counts[top], np.array([row for site, row in counts.items() if site != top])
    runner_up = others.sum(axis=1).max()
    if own.sum() > _DOUBTED_ABOVE * runner_up:
        counts[top] = np.minimum(own, np.maximum(np.median(others, axis=0), 1))
    else:
        counts[top] = own * min(1, max(_MARGIN * runner_up, others.sum() / 2) / own.sum())
    return counts


def doubted(claims: Mapping[int, Sequence[int] | NDArray[np.intp]], trusted: Collection[int]) -> dict[int, float]:
    """The sites whose weight is cut to under half, with that weight."""
    weights = {site: float(counts.sum()) for site, counts in believed(claims, trusted).items()}
    return {site: weight for site, weight in weights.items() if 2 * weight < sum(claims[site])}


def doubts(claims: Mapping[int, Sequence[int] | NDArray[np.intp]], trusted: Collection[int]) -> tuple[str, ...]:
    found = doubted(claims, trusted)
    return tuple(
        f"Site {site} claims {sum(claims[site]):,} images, far more than most, and weighs as {weight:,.0f}. "
        f"If the claim is true, put trusted_sites = [{site}] in the study file."
        for site, weight in list(found.items())[:_SEVERAL]
    ) + (f"The like goes for {len(found) - _SEVERAL:,} more sites.",) * (len(found) > _SEVERAL)


def shares(images: Mapping[int, int], trusted: Collection[int]) -> dict[int, float]:
    """How much each site's scores count, by the same bound on the images that it claims to have scored.

    The coordinator's own, under a negative number, count in full.
    """
    bounded = believed({site: [count] for site, count in images.items() if site >= 0 and count}, trusted)
    return {site: float(bounded[site][0] / count) if site in bounded else 1 for site, count in images.items()}
