"""What the stored counts say of a version: by class, by site, and as the pool grew."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedfrag.pool import metrics, scores
from fedfrag.pool.calibration import CENTRES, FEWEST_SCORED
from fedfrag.pool.counts import FEWEST_A_ROW, growth_sizes
from fedfrag.pool.database import VALIDATION
from fedfrag.pool.metrics import Evaluation, SiteScores
from fedfrag.pool.store import Store
from fedfrag.study import FEWEST_IMAGES


def assessment(store: Store, version: int, names: Mapping[int, str], threshold: float = 0) -> Evaluation | None:
    with store.reading():
        if not (scored := scores.read(store, version)):
            return None
        snapshot, sites = store.snapshot(version), store.sites(version)
    classes, own = store.study.classes, scored.by_site.values()
    cells, confusion = np.concatenate([counts.confusion for counts in own]), np.zeros((len(classes),) * 2, int)
    labels, answers, sizes = cells[cells[:, 0] >= 0].T
    np.add.at(confusion, (labels, answers), sizes)
    images, right = sum(counts.images for counts in own), sum(counts.right for counts in own)

    answering = sum(site != VALIDATION and counts.images > 0 for site, counts in scored.by_site.items())
    sources = [f"the held-out images of {answering} of {len(sites)} sites"] * bool(answering)
    notes = [f"Scored on {' and '.join(sources + ['a validation set'] * (VALIDATION in scored.by_site))}."]
    if silent := sum(not counts.images for counts in own):
        notes.append(f"Sites that hold out under {FEWEST_IMAGES} images count none: {silent} here. See held_out.")
    if unnamed := images - confusion.sum():
        notes.append(
            f"{unnamed:,} images are in no class's figures: their sites hold out under {FEWEST_A_ROW} of the class."
        )
    if scored.rule != snapshot.rule:
        notes.append(f"The {snapshot.rule} vote came later, and is uncalibrated until the pool is scored again.")
    if snapshot.benched:
        notes.append("These figures are of the vote with its faulty members, which `fedfrag pool prune` names.")
    if not ((fit := snapshot.calibrations.get(scored.rule)) or snapshot.benched):
        notes.append(f"The pool is uncalibrated: that takes {FEWEST_SCORED} images.")
    bins = np.sum([counts.bins[0] for counts in own], axis=0)
    growth = scored.total("growth") / scored.total("images")
    return replace(
        metrics.from_counts(confusion, images, right, classes, scored.rule),
        version=version,
        calibrated=snapshot.rule in snapshot.calibrations,
        answered=metrics.answered(fit.whole.chance(CENTRES), bins[:, 0], bins[:, 1], threshold) if fit else [],
        by_site=[
            SiteScores(
                None if site == VALIDATION else site,
                "validation set" if site == VALIDATION else names.get(site),
                counts.images,
                *metrics.share(counts.right, counts.images),
            )
            for site, counts in scored.by_site.items()
        ],
        growth=list(zip(growth_sizes(len(snapshot.files)).tolist(), growth.tolist(), strict=True)),
        notes=tuple(notes),
    )
