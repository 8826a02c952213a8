"""The stacked vote: a linear discriminant on the committee's outputs, fitted from the sites' sums.

It takes the same sums as a ridge regression on one-hot labels, and gives every class the same prior.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import safetensors.numpy

from fedfrag.data.images import Images
from fedfrag.errors import FedfragError
from fedfrag.learners.panel import LARGEST_OUTPUT, Panel
from fedfrag.pool import claims
from fedfrag.pool.committee import MAX_MEMBERS, Committee, Seating
from fedfrag.pool.duels import Array, softmax
from fedfrag.study import FEWEST_IMAGES, Study

_RIDGE = 0.5  # times the width over the images, on features of unit variance
_TEMPERATURE = 6  # the columns are far from Gaussian, so the discriminant is much surer than it is right
_IMAGES_A_COLUMN = 5  # at which the stacker and the default rule count the same


def summed_part(images: Images, classes: int) -> Images:
    """Leaves out each class of which a site has fewer than ten different images."""
    return images[images.distinct_counts(classes)[images.labels] >= FEWEST_IMAGES]


def emphasis(counts: Mapping[int, Array]) -> dict[int, float]:
    """How often each site's scatter counts: once, unless it has one class and nobody else has that class.

    No member has learned such a class, so its images scatter widely, in directions where the others' don't. The
    shared covariance would hide that, and the class would lose its edges. So these sites get half of the weight.
    """
    table = np.array(list(counts.values()))
    held = table > 0
    is_lone = (held.sum(axis=1) == 1) & held[:, held.sum(axis=0) == 1].any(axis=1)
    times = max(1, table[~is_lone].sum() / max(1, table[is_lone].sum()))
    return dict(zip(counts, np.where(is_lone, times, 1).tolist(), strict=True))


@dataclass(frozen=True)
class Sums:
    """All that a site tells of its images: XᵀY as class means, and XᵀX as the scatter around them."""

    classes: Array  # (present,)
    counts: Array  # (present,)
    means: Array  # (present, width)
    scatter: Array  # (width, width)

    @classmethod
    def of(cls, features: Array, labels: Array) -> Self:
        classes, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
        means = np.zeros((len(classes), features.shape[1]))
        for place, mean in enumerate(means):
            mean[:] = features[places == place].mean(axis=0, dtype=np.float64)
        around = features - means[places]
        return cls(classes, counts, means, around.T @ around)

    @classmethod
    def at_site(cls, committee: Committee, panel: Panel, images: Images) -> Self:
        images = summed_part(images, len(committee.voters[0].study.classes))
        if not len(images):
            return cls.of(np.zeros((0, committee.width)), images.labels)
        return cls.of(np.concatenate(list(map(committee.features, panel.batches(images.pixels)))), images.labels)

    def weighted(self, share: float, emphasis: float = 1) -> Self:
        """As if the site had only this share of its images, with its scatter counted `emphasis` times."""
        return replace(self, counts=share * self.counts, scatter=share * emphasis * self.scatter)

    def narrowed(self, columns: Array) -> Self:
        return replace(self, means=self.means[:, columns], scatter=self.scatter[np.ix_(columns, columns)])

    def to_bytes(self) -> bytes:
        """The scatter goes as its diagonal and one triangle of 16-bit correlations."""
        spread = np.sqrt(np.diag(self.scatter))
        correlations = self.scatter / np.maximum(np.outer(spread, spread), 1e-30)
        triangle = correlations[np.triu_indices(len(spread) if len(self.classes) else 0, 1)]
        return safetensors.numpy.save(
            {
                "classes": self.classes.astype(np.uint16),
                "counts": self.counts.astype(np.uint32),
                "means": self.means.astype(np.float32, order="C"),  # safetensors writes memory as it lies
                "spread": spread.astype(np.float32),
                "correlations": np.rint(triangle * 32767).astype(np.int16),
            }
        )

    @classmethod
    def from_bytes(cls, file: bytes, width: int, classes: int) -> Self:
        try:
            arrays = safetensors.numpy.load(file)
            labels = arrays["classes"].astype(int).reshape(-1)
            counts = arrays["counts"].astype(int).reshape(len(labels))
            means = arrays["means"].astype(float).reshape(len(labels), width)
            spread = arrays["spread"].astype(float).reshape(width)
            upper = np.zeros((width, width))
            upper[np.triu_indices(width if len(labels) else 0, 1)] = arrays["correlations"] / 32767
            scatter = (upper + upper.T + np.eye(width)) * np.outer(spread, spread)
            if not (np.diff([-1, *labels, classes]) > 0).all() or (counts < 1).any():
                raise ValueError("their classes or counts are impossible")
            most = 2 * LARGEST_OUTPUT * MAX_MEMBERS  # of any column
            if not ((abs(means) <= most).all() and (abs(spread) <= most * counts.sum() ** 0.5).all()):
                raise ValueError("they are not all finite and within bounds")
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise FedfragError(f"These sums do not fit the committee ({error}). Send them again.") from error
        return cls(labels, counts, means, scatter)


@dataclass(frozen=True)
class Stacker:
    weights: Array  # (width, classes)
    offsets: Array  # (classes,)
    counts: Array  # (classes,): the images behind the fit

    @classmethod
    def fit(cls, sums: Iterable[Sums], width: int, classes: int) -> Self:
        """Exactly the fit on all the sites' images together, however the classes are spread."""
        counts, totals, squares = np.zeros(classes), np.zeros((classes, width)), np.zeros((width, width))
        for site in sums:
            counts[site.classes] += site.counts
            totals[site.classes] += site.counts[:, None] * site.means
            squares += site.scatter + (site.means.T * site.counts) @ site.means
        images = max(counts.sum(), 1)
        centre = totals.sum(axis=0) / images
        means = totals / np.maximum(counts, 1)[:, None]
        within = (squares - totals.T @ means) / images
        variances = np.maximum(np.diag(squares) / images - centre**2, 0) + 1e-8
        # The floor keeps the ridge above the rounding of the packed correlations.
        ridge = max(_RIDGE * width / images, 3e-4) * np.diag(variances)
        precision = np.linalg.inv(within + ridge)
        weights = precision @ (means - centre).T
        # A mean of few images is noisy, which puts every new image further from it, by this much on average.
        noise = np.sum(precision * within) / np.maximum(counts, 1)
        return cls(weights, (noise - ((means + centre).T * weights).sum(axis=0)) / 2, counts)

    @classmethod
    def of_sites(
        cls, files: Iterable[tuple[int, bytes]], claimed: Mapping[int, Sequence[int]], study: Study, width: int
    ) -> Self:
        """From the sums of those sites whose counts are in `claimed`, each weighed as far as these are believed."""
        believed, shape = claims.believed(claimed, study.trusted_sites), (width, len(study.classes))
        stressed = emphasis(believed)
        sums = (
            Sums.from_bytes(file, *shape).weighted(believed[site].sum() / sum(claimed[site]), stressed[site])
            for site, file in files
            if site in claimed
        )
        return cls.fit(sums, *shape)

    def __call__(self, features: Array, default: Array) -> Array:
        """Probabilities. `default` are those of the default rule, which it leans on where sums are thin.

        With few images, a member's outputs on its own site are recall and not skill, and the fit can't tell.
        A class that is in no site's sums keeps the default rule's probability.
        """
        fitted = self.counts > 0
        if not fitted.any() or not len(self.weights):
            return default
        own = softmax(np.where(fitted, features @ self.weights + self.offsets, -np.inf) / _TEMPERATURE)
        # Only as far as the default rule gives weight to classes outside the sums does the stacker give way.
        own = np.where(fitted, own * (default * fitted).sum(axis=1, keepdims=True), default)
        trust = 1 / (1 + (_IMAGES_A_COLUMN * len(self.weights) / self.counts.sum()) ** 2)
        blend: Array = trust * own + (1 - trust) * default
        return blend

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({key: np.ascontiguousarray(array) for key, array in vars(self).items()})

    @classmethod
    def from_bytes(cls, file: bytes) -> Self:
        return cls(**safetensors.numpy.load(file))


@dataclass(frozen=True)
class Stack:
    """A stacked vote that is in use."""

    committee: list[str]  # the members' ids
    seating: Seating | None  # None for the usual one
    stacker: Stacker
