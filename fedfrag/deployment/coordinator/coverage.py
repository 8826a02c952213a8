"""When enough sites have sent their sums for the stacked vote to come into use."""

from sqlite3 import Connection

import numpy as np

from fedfrag.deployment.coordinator import mail
from fedfrag.errors import listing
from fedfrag.pool import claims, stacks
from fedfrag.pool.store import Store


def progress(store: Store, db: Connection, request: mail.Request) -> tuple[set[int], set[int]]:
    """The sites whose sums are in, and those that count: all that were asked, less any that were revoked since."""
    answered = stacks.summed(store, request.settings["version"])
    return answered, answered | {letter.site for letter in mail.letters(db, request) if letter.state != "void"}


def shortfall(store: Store, answered: set[int], asked: set[int]) -> str | None:
    """What is lacking. It takes half of the sites, with half of each class: under skew, a class may rest on one."""
    if not answered or 2 * len(answered) < len(asked):
        return "half of the sites"
    counts = claims.believed(store.class_counts(), store.study.trusted_sites)
    covered, total = (np.sum([counts[site] for site in sorted(sites)], axis=0) for sites in (answered, asked))
    short = np.compress(2 * covered < total, store.study.classes).tolist()
    return f"sites with half of the images of: {listing(short)}" if short else None
