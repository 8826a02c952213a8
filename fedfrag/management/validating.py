"""What a validation set, or the sites' counts, are used for: calibrating, and pruning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedfrag.errors import FedfragError
from fedfrag.management import browsing, editing
from fedfrag.management.folder import Folder
from fedfrag.pool import changes, inventory, rules, scores
from fedfrag.pool.counts import Counts
from fedfrag.pool.database import VALIDATION
from fedfrag.pool.faults import faults
from fedfrag.pool.metrics import Evaluation
from fedfrag.pool.origin import Unseen, unseen_images
from fedfrag.pool.prediction import check_finished
from fedfrag.pool.pruning import Finding, findings
from fedfrag.pool.store import Snapshot, Store
from fedfrag.pool.vote import Vote, resolve


@dataclass(frozen=True)
class Pruned:
    dropped: list[Finding]
    spared: list[Finding]
    images: int  # behind the judgement
    accuracy_before: float  # of the pairwise vote
    accuracy_after: float | None  # known only with a validation set
    version: int  # the latest
    done: bool
    warnings: tuple[str, ...]
    notes: tuple[str, ...] = ()  # what followed from it


def calibrate(study: str | Path, dataset: str | Path, *, version: int | None = None) -> Evaluation:
    """Score the version that answers, or `version`, on labelled images that no site has. Only counts are kept.

    >>> fedfrag.calibrate("eyes", "validation-images").calibrated
    """
    store = Folder(study).store
    number, unseen = store.answering(version), _validation_set(store, dataset)
    earlier = scores.sources(store, number, store.snapshot(number).rule).get(VALIDATION, unseen.fingerprint)
    _score(store, number, unseen)
    found = browsing.assess(study, version=number)
    replaced = ("It replaces this version's earlier validation set.",) * (earlier != unseen.fingerprint)
    return replace(found, notes=unseen.notes + found.notes + replaced)


def prune(
    study: str | Path,
    dataset: str | Path | None = None,
    *,
    older_than: float | None = None,
    site: str | int | None = None,
    learner: str | None = None,
    apply: bool | Callable[[Pruned], bool] = False,
) -> Pruned:
    """Find the latest version's poor members, and those `older_than` so many days that the vote can do without.

    It goes by `dataset`, or else by the version's stored counts. They are removed only if `apply` is true, or is a
    function that returns true for the preview.

    >>> [finding.reason for finding in fedfrag.prune("eyes").dropped]
    """
    folder = Folder(study)
    store, unseen = folder.store, _validation_set(folder.store, dataset) if dataset else None
    with store.reading():
        pool, scored = store.snapshot(), scores.read(store, store.version())
    if not pool.files:
        raise FedfragError("The pool has no members, so there is nothing to prune.")
    if unseen:
        scored = scores.Scores(pool.rule, {VALIDATION: _counts(store, pool, unseen)}, {VALIDATION: 1})
    if not scored:
        raise FedfragError(
            f"Version {pool.version} is uncalibrated: too few held-out images have scored it, and pruning does not "
            f"guess. Give --dataset, or {store.way_to_score}."
        )
    members = inventory.members(store, pool.version, folder.names(), scored)
    among = browsing.filtered(folder, members, site, learner, None, None)
    old = [] if older_than is None else browsing.filtered(folder, members, None, None, None, older_than)
    counted = {own: (counts.images, counts.trials) for own, counts in scored.by_site.items()}
    faulty = faults([m.site for m in members], store.class_counts(pool.version), counted, store.study)
    dropped, spared = findings(members, store.study.classes, scored, {m.id for m in among}, {m.id for m in old}, faulty)
    names = [finding.member.id for finding in dropped]
    preview = Pruned(
        dropped, spared, sum(own.images for own in scored.by_site.values()),
        float(scored.total("growth")[-1] / scored.total("images")),
        _accuracy_without(store, pool, names, unseen) if unseen and names else None, pool.version, False,
        unseen.notes if unseen else (),
    )  # fmt: skip
    if not (apply(preview) if callable(apply) else apply) or not names:
        return preview
    with folder.changing():
        if store.version() != pool.version:
            raise FedfragError("The pool has changed since the preview, so nothing was removed. Run this again.")
        version = changes.remove(store, names, "prune")
    if unseen:
        _score(store, version, unseen)
    return replace(preview, version=version, done=True, notes=editing.consequences(store, pool.version))


def _validation_set(store: Store, dataset: str | Path) -> Unseen:
    check_finished(store)
    unseen = unseen_images(store, dataset)
    if unseen.were_trained_on:
        raise FedfragError(f"The pool was trained on all of {unseen.name}. Give images that no site has.")
    return unseen


def _counts(store: Store, pool: Snapshot, unseen: Unseen) -> Counts:
    everyone = replace(pool, benched=frozenset())  # as at the sites
    return Counts.of(Vote(everyone, store.study), unseen.images, scores.arrivals(store, pool.version))


def _score(store: Store, version: int, unseen: Unseen) -> None:
    pool = store.snapshot(version)
    counts = _counts(store, pool, unseen)
    with store.writing():
        now = store.snapshot(version)
        stackers = [own.stack and own.stack.stacker.to_bytes() for own in (pool, now)]
        if now.files != pool.files or stackers[0] != stackers[1]:
            raise FedfragError(f"Version {version} changed while it was scored, so nothing was kept. Run this again.")
        scores.keep_validation(store, version, pool.rule, counts, unseen.name, unseen.fingerprint)


def _accuracy_without(store: Store, pool: Snapshot, names: list[str], unseen: Unseen) -> float:
    rest = Snapshot(pool.version, {name: file for name, file in pool.files.items() if name not in names})
    found = Vote(rest, store.study)(unseen.images.pixels, resolve(rules.DEFAULT)).probabilities[rules.DEFAULT]
    return float(np.mean(found.argmax(axis=1) == unseen.images.labels))
