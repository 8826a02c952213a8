"""Who has joined, and who still owes what."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

from fedfrag.deployment.coordinator import coverage, mail, roster
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.errors import listing
from fedfrag.pool import claims, stacks

_TELLING_COUNT = 40


@dataclass(frozen=True)
class SiteStatus:
    name: str
    site: int | None  # None for a kit that may only predict
    joined: bool
    removed: bool  # it had joined, and the coordinator took out all its members
    revoked: bool
    withdrawn: bool
    expires: str
    members: int
    samples: int
    owes: list[str]


@dataclass(frozen=True)
class RequestStatus:
    number: int
    kind: str
    state: str
    round: int
    rounds: int
    answered: int  # in this round
    owing: list[str]
    refused: dict[str, str]  # the reason, by the site's name
    model: str | None  # FedAvg's study folder, once a round is complete
    lacking: str | None  # from whom the stacked vote needs sums before it comes into use


@dataclass(frozen=True)
class Status:
    version: int  # the one that answers
    members: int
    rule: str
    calibrated: bool
    allow: tuple[str, ...]
    sites: list[SiteStatus]
    requests: list[RequestStatus]
    bytes: dict[str, int]
    notes: tuple[str, ...]


def status(study: str | Path) -> Status:
    """The state of a deployment.

    >>> [site.name for site in fedfrag.status("eyes").sites if not site.joined]
    """
    deployment = Deployment(study)
    store = deployment.store
    with store.reading() as db:
        pool, counts, withdrawn = store.snapshot(store.answering()), store.class_counts(), store.withdrawn()
        removed = {site for [site] in db.execute("SELECT site FROM members")} - counts.keys()
        requests = [request_status(deployment, db, request) for request in mail.requests(db)]
        sites = [
            SiteStatus(
                holder.name, holder.site, holder.site in counts, holder.site in removed, not holder.key,
                holder.site in withdrawn,
                holder.expires, 0 if holder.site is None else len(store.members_of(holder.site)),
                0 if holder.site is None else sum(counts.get(holder.site, ())),
                [request.kind for request in requests if holder.name in request.owing],
            )
            for holder in roster.holders(db)
        ]  # fmt: skip
        notes = pool.notes + claims.doubts(counts, store.study.trusted_sites) + kit_notes(deployment, db)
        notes += _twins({holder.name: counts[holder.site] for holder in roster.holders(db) if holder.site in counts})
        spent = store.total_cost("member", "sums", "counts", "fedavg")
    return Status(
        pool.version, len(pool.files), pool.rule, pool.rule in pool.calibrations, store.study.allow, sites,
        requests, {"up": spent.up, "down": spent.down}, notes,
    )  # fmt: skip


def kit_notes(deployment: Deployment, db: Connection) -> tuple[str, ...]:
    terms = roster.terms_of(deployment.study)
    stale = [
        holder.name for holder in roster.holders(db) if holder.key and holder.site is not None and holder.terms != terms
    ]
    return (f"These sites go by an earlier study.toml until they are invited again: {listing(stale)}.",) * bool(stale)


def _twins(counts: dict[str, tuple[int, ...]]) -> tuple[str, ...]:
    """Which images a site holds out follows from their pixels, so different images rarely give equal counts."""
    alike = defaultdict(list)
    for name, own in counts.items():
        alike[own].append(name)
    return tuple(
        f"These sites have the same class counts, so check that they did not use the same images: {listing(names)}."
        for own, names in alike.items()
        if len(names) > 1 and sum(count >= _TELLING_COUNT for count in own) > 1
    )


def request_status(deployment: Deployment, db: Connection, request: mail.Request) -> RequestStatus:
    names, letters = {holder.site: holder.name for holder in roster.holders(db)}, mail.letters(db, request)
    store, model = deployment.store, deployment.model_folder(request.number)
    is_stacking = (request.kind, request.state) == ("stack", "open") and not stacks.is_fitted(store, store.version())
    return RequestStatus(
        request.number, request.kind, request.state, request.round, request.settings.get("rounds", 1),
        sum(letter.state == "answered" for letter in letters),
        [names[letter.site] for letter in letters if letter.state == "owed"],
        {names[site]: reason for site, reason in mail.refusals(db, request).items()},
        str(model) if model.is_dir() else None,
        coverage.shortfall(store, *coverage.progress(store, db, request)) if is_stacking else None,
    )  # fmt: skip
