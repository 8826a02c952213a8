"""The stored side of evaluation: each site's counts for a version, and the coordinator's own."""

from dataclasses import dataclass

import numpy as np

from fedfrag.errors import FedfragError
from fedfrag.pool import claims
from fedfrag.pool.counts import Counts
from fedfrag.pool.database import VALIDATION
from fedfrag.pool.duels import Array
from fedfrag.pool.store import AT_VERSION, Cost, Store

_SPARE_IMAGES = 30  # a site holds out at most half of its images on average, and chance may add some


@dataclass(frozen=True)
class Scores:
    rule: str
    by_site: dict[int, Counts]
    shares: dict[int, float]  # how much each site counts

    def total(self, field: str) -> Array:
        return np.sum([self.shares[site] * getattr(own, field) for site, own in self.by_site.items()], axis=0)


def arrivals(store: Store, version: int) -> list[int]:
    """The members' places, the earliest first. In a simulation, whose order is chance, they go by site."""
    query = f"SELECT id {AT_VERSION} ORDER BY {'since, ' * store.is_deployment}site, slot"
    with store.reading() as db:
        places = {name: place for place, name in enumerate(store.lineup(version))}
        return [places[name] for [name] in db.execute(query, {"version": version})]


def sources(store: Store, version: int, rule: str) -> dict[int, str]:
    """The sites that have scored a version. Under `VALIDATION` is the fingerprint of the coordinator's images."""
    return store.scores(version, rule, "source")


def admit_counts(store: Store, version: int, rule: str, asked: int, site: int, file: bytes, cost: Cost) -> None:
    """They come into use once half of the sites that were `asked` have answered."""
    with store.writing():
        counts = Counts.from_bytes(file, len(store.lineup(version)), len(store.study.classes))
        if counts.images > 2 * sum(store.class_counts(version, site)[site]) + _SPARE_IMAGES:
            raise FedfragError(f"The counts from site {site} are of more images than it can have held out. Join again.")
        _keep(store, version, rule, site, -(-asked // 2), "", counts)
        store.log("score", f"site {site}, on {counts.images:,} held-out images", version)
        store.spend("counts", site, cost)


def keep_validation(store: Store, version: int, rule: str, counts: Counts, name: str, fingerprint: str) -> None:
    with store.writing():
        _keep(store, version, rule, VALIDATION, 1, fingerprint, counts)
        store.log("score", f"{name}, a validation set of {counts.images:,} images", version)


def _keep(store: Store, version: int, rule: str, site: int, needed: int, source: str, counts: Counts) -> None:
    row = [version, rule, site, needed, source, store.trusted, counts.bins.astype("<u4").tobytes(), counts.to_bytes()]
    with store.writing() as db:
        db.execute("INSERT OR REPLACE INTO scores VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)


def read(store: Store, version: int) -> Scores | None:
    """None until enough sites have counted any image."""
    with store.reading():
        rule, files = store.counts(version)
        shape = len(store.lineup(version)), len(store.study.classes)
    by_site = {site: Counts.from_bytes(file, *shape) for site, file in files.items()}
    images = {site: own.images for site, own in by_site.items()}
    return Scores(rule, by_site, claims.shares(images, store.study.trusted_sites)) if any(images.values()) else None
