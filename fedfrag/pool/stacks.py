"""The stored side of the stacked vote: each version's committee, each site's sums, and the fit."""

import json
from collections.abc import Sequence

import numpy as np

from fedfrag.errors import FedfragError
from fedfrag.learners.voter import Voter
from fedfrag.member import Member
from fedfrag.pool import rules
from fedfrag.pool.committee import UNUSED, Seating, choose, seating_of, width_of
from fedfrag.pool.stacking import Sums
from fedfrag.pool.store import Cost, Store


def stacker_file(store: Store, version: int) -> bytes:
    with store.reading() as db:
        found: bytes = db.execute("SELECT max(stacker) FROM stacks WHERE version = ?", [version]).fetchone()[0] or b""
    return found


def is_fitted(store: Store, version: int) -> bool:
    return bool(stacker_file(store, version))


def is_narrowed(store: Store, version: int) -> bool:
    with store.reading() as db:
        return bool(db.execute("SELECT 1 FROM stacks WHERE version = ? AND narrowed", [version]).fetchone())


def summed(store: Store, version: int) -> set[int]:
    with store.reading() as db:
        return {site for [site] in db.execute("SELECT site FROM sums WHERE version = ?", [version])}


def open_stack(store: Store, version: int) -> list[str]:
    """Record a request for sums, and give its committee. Sums that fit it are kept."""
    with store.writing() as db:
        if is_narrowed(store, version):
            drop(store, version)
        lineup = store.lineup(version)
        if not db.execute("SELECT 1 FROM stacks WHERE version = ?", [version]).fetchone():
            names = list(lineup)
            voters = _voters(store, names)
            places = choose(voters, [len(store.file(name)) for name in names])
            row = json.dumps([names[place] for place in places]), json.dumps(seating_of([voters[p] for p in places]))
            db.execute("INSERT INTO stacks (version, committee, seating) VALUES (?, ?, ?)", [version, *row])
        committee, _ = _layout(store, version)
        detail = f"a committee of {len(committee)} members, sent to the sites"
        store.log("stack", detail, version, copied=map(lineup.__getitem__, committee))
    return committee


def admit_sums(store: Store, version: int, site: int, file: bytes, cost: Cost) -> None:
    with store.writing() as db:
        sums = Sums.from_bytes(file, width_of(_layout(store, version)[1]), len(store.study.classes))
        if (sums.counts > np.array(store.class_counts(version, site)[site])[sums.classes]).any():
            raise FedfragError(f"The sums from site {site} count more images than its member does. Join again.")
        if db.execute("INSERT OR IGNORE INTO sums VALUES (?, ?, ?)", [version, site, file]).rowcount:
            store.spend("sums", site, cost)


def fit(store: Store, version: int) -> None:
    with store.writing() as db:
        stacker = store.fitted_stacker(version, width_of(_layout(store, version)[1]))
        db.execute("UPDATE stacks SET stacker = ? WHERE version = ?", [stacker.to_bytes(), version])
        _drop_scores(store, version)
        store.log("fit", f"the stacked vote, from the sums of {len(summed(store, version))} sites", version)


def drop(store: Store, version: int) -> None:
    with store.writing() as db:
        for table in ("sums", "stacks"):
            db.execute(f"DELETE FROM {table} WHERE version = ?", [version])
        _drop_scores(store, version)


def copy(store: Store, source: int, target: int) -> None:
    with store.writing() as db:
        for table, columns in {"stacks": "committee, stacker, seating, narrowed", "sums": "site, file"}.items():
            db.execute(f"INSERT INTO {table} SELECT ?, {columns} FROM {table} WHERE version = ?", [target, source])


def narrow(store: Store, version: int) -> None:
    """Fit a version's stack anew for the members that it has now, or drop it where no sums are free of the others.

    The sums of a site without members go, and so do a lost member's rows and columns in all other sums. If that leaves
    every column that a new request would ask for, the result is what that request would give.
    """
    with store.writing() as db:
        if not is_fitted(store, version):
            return drop(store, version)
        lineup, (committee, seating) = store.lineup(version), _layout(store, version)
        kept = {name: own for name, own in zip(committee, seating, strict=True) if name in lineup}
        for site in summed(store, version) - set(lineup.values()):
            db.execute("DELETE FROM sums WHERE version = ? AND site = ?", [version, site])
        if not (kept and summed(store, version)):
            return drop(store, version)
        used = [column for own in seating for column in own if column != UNUSED]
        if len(kept) < len(committee) and len(used) > len(set(used)):  # shared seats can't be taken apart
            return drop(store, version)

        old, fresh = np.concatenate(list(kept.values())).astype(int), seating_of(_voters(store, list(kept)))
        wanted = np.concatenate(fresh).astype(int)
        is_exact = len(kept) == len(lineup) and (old[wanted != UNUSED] != UNUSED).all()
        if is_exact:
            columns = np.zeros(width_of(fresh), int)
            columns[wanted[wanted != UNUSED]] = old[wanted != UNUSED]
        else:
            columns = np.unique(old[old != UNUSED])
            fresh = [np.where(np.equal(own, UNUSED), own, columns.searchsorted(own)).tolist() for own in kept.values()]
        if not np.array_equal(columns, np.arange(width_of(seating))):
            for site in summed(store, version):
                where = "WHERE version = ? AND site = ?"
                [file] = db.execute(f"SELECT file FROM sums {where}", [version, site]).fetchone()
                narrowed = Sums.from_bytes(file, width_of(seating), len(store.study.classes)).narrowed(columns)
                db.execute(f"UPDATE sums SET file = ? {where}", [narrowed.to_bytes(), version, site])
        row = [json.dumps(list(kept)), json.dumps(fresh), not is_exact, version]
        db.execute("UPDATE stacks SET committee = ?, seating = ?, narrowed = ? WHERE version = ?", row)
        fit(store, version)


def _layout(store: Store, version: int) -> tuple[list[str], Seating]:
    with store.reading() as db:
        row = db.execute("SELECT committee, seating FROM stacks WHERE version = ?", [version]).fetchone()
        committee = json.loads(row[0])
        return committee, json.loads(row[1]) if row[1] else seating_of(_voters(store, committee))


def _voters(store: Store, names: Sequence[str]) -> list[Voter]:
    return [Voter(Member.from_bytes(store.file(name)), store.study) for name in names]


def _drop_scores(store: Store, version: int) -> None:
    with store.writing() as db:
        db.execute("DELETE FROM scores WHERE version = ? AND rule = ?", [version, rules.STACKED])
