"""All that a page shows of one version of a pool."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, Self

from fedfrag.member import Window
from fedfrag.pool import claims, inventory
from fedfrag.pool.assessment import assessment
from fedfrag.pool.inventory import MemberInfo
from fedfrag.pool.metrics import Evaluation
from fedfrag.pool.store import Store
from fedfrag.reports import pictures
from fedfrag.study import Study

REPORTS = "reports"
MEAN_IMAGE = "mean-image.png"  # in a simulation's reports


@dataclass(frozen=True)
class SiteRow:
    site: int
    name: str | None
    state: Literal["invited", "joined", "removed", "withdrawn"]
    revoked: bool
    class_counts: tuple[int, ...] | None  # its training images, while it has members


def site_rows(
    store: Store, version: int, names: Mapping[int, str] | None = None, revoked: Collection[int] = ()
) -> list[SiteRow]:
    with store.reading() as db:
        counts, withdrawn, names = store.class_counts(version), store.withdrawn(), names or {}
        query = "SELECT site FROM members JOIN terms ON member = id WHERE since <= ?"
        earlier = {site for [site] in db.execute(query, [version])}
    return [
        SiteRow(
            site,
            names.get(site),
            "joined"
            if site in counts
            else "withdrawn"
            if site in withdrawn
            else "removed"
            if site in earlier
            else "invited",
            site in revoked,
            counts.get(site),
        )
        for site in sorted({*names, *earlier, *withdrawn})
    ]


@dataclass(frozen=True)
class Overview:
    name: str
    study: Study
    version: int
    rule: str
    calibrated: bool
    notes: tuple[str, ...]
    sites: list[SiteRow]
    members: list[MemberInfo]
    scores: Evaluation | None
    way_to_score: str
    backdrop: str  # this and `coverage` are data: addresses
    has_mean_image: bool
    coverage: str
    least_seen: int
    unseen_share: float

    @classmethod
    def of(cls, store: Store, version: int, sites: list[SiteRow]) -> Self:
        study, mean = store.study, store.folder / REPORTS / MEAN_IMAGE
        names = {row.site: row.name for row in sites if row.name}
        with store.reading():
            pool, members = store.snapshot(version), inventory.members(store, version, names)
            scores = assessment(store, version, names, study.threshold_or(None))
        doubts = claims.doubts({row.site: row.class_counts for row in sites if row.class_counts}, study.trusted_sites)
        seen = pictures.times_seen((Window(**member.window) for member in members), study.image_size)
        backdrop = mean.read_bytes() if mean.is_file() else pictures.png(pictures.stand_in(study.image_size))
        return cls(
            store.folder.resolve().name, study, version, pool.rule, pool.rule in pool.calibrations, pool.notes + doubts,
            sites, members, scores, "" if scores else store.way_to_score, pictures.png_address(backdrop),
            mean.is_file(),
            pictures.data_address(pictures.heat_map(seen, len(members))), int(seen.min()), float((seen == 0).mean()),
        )  # fmt: skip
