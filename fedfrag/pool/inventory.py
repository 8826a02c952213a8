"""What there is to know about each member, version and change."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from fedfrag.errors import FedfragError, NotFound, listing
from fedfrag.member import manifest_of
from fedfrag.pool import scores
from fedfrag.pool.store import AT_VERSION, Store

_SHORTEST_ID = 4
_MADE = "strftime('%Y-%m-%dT%H:%M:%SZ', made)"


@dataclass(frozen=True)
class MemberInfo:
    id: str
    site: int
    name: str | None  # of its site, in a deployment
    slot: int
    learner: str
    window: dict[str, int]
    samples: int | None
    class_counts: dict[str, int]  # of the classes that it has seen
    accuracy: float | None  # on the images that its site held out
    curve: tuple[float, ...] | None  # the loss by epoch
    recipe: dict[str, bool | int | float | str]
    epsilon: float | None
    delta: float | None
    bytes: int
    added: str  # when it first entered
    age_days: float
    worth: float | None  # the accuracy that the vote loses without it; None until this version is scored
    last_voter_of: list[str]


@dataclass(frozen=True)
class Version:
    version: int
    made: str
    change: str
    members: int
    stacked: bool
    scored: bool
    answering: bool
    pinned: bool


@dataclass(frozen=True)
class Event:
    number: int
    made: str
    actor: str
    action: str
    version: int
    detail: str
    entered: list[str]  # ids, less those of sites that were withdrawn since
    left: list[str]


def members(
    store: Store, version: int, names: Mapping[int, str] | None = None, scored: scores.Scores | None = None
) -> list[MemberInfo]:
    """Their worth is by the version's stored counts, unless others are `scored`."""
    first = "SELECT min(since) FROM terms WHERE member = id"
    query = f"SELECT id, file, (SELECT {_MADE} FROM versions WHERE number = ({first})) {AT_VERSION} ORDER BY site, slot"
    with store.reading() as db:
        rows, scored = db.execute(query, {"version": version}).fetchall(), scored or scores.read(store, version)
    worths = ((scored.total("lost") - scored.total("gained")) / scored.total("images")).tolist() if scored else None
    classes, manifests, now = store.study.classes, [manifest_of(file) for _, file, _ in rows], datetime.now(UTC)
    counts = np.array([m.counts(len(classes)) for m in manifests]).reshape(-1, len(classes))
    is_last = (counts > 0) & ((counts > 0).sum(axis=0) == 1)
    return [
        MemberInfo(
            name, m.site, (names or {}).get(m.site), m.slot, m.learner, m.window._asdict(),
            sum(m.class_counts) if m.class_counts else None,
            {own: count for own, count in zip(classes, m.class_counts or (), strict=False) if count},
            m.accuracy, m.curve, m.recipe, m.epsilon, m.delta, len(file), added,
            max(0, (now - datetime.fromisoformat(added)).total_seconds() / 86_400),
            worths[place] if worths else None, [classes[label] for label in np.flatnonzero(is_last[place])],
        )
        for place, ((name, file, added), m) in enumerate(zip(rows, manifests, strict=True))
    ]  # fmt: skip


def find(store: Store, given: str) -> tuple[str, int]:
    """The stored member whose id starts so, and the last version that has it."""
    query = "SELECT member, max(coalesce(until - 1, ?)) FROM terms WHERE substr(member, 1, ?) = ? GROUP BY member"
    start = given.strip().lower()
    with store.reading() as db:
        found: list[tuple[str, int]] = db.execute(query, [store.version(), len(start), start]).fetchall()
    if len(start) < _SHORTEST_ID or not found:
        raise NotFound(
            f'No member has the id "{given}". Give {_SHORTEST_ID} or more characters of one from `fedfrag pool list`.'
        )
    if len(found) > 1:
        raise FedfragError(f'Several ids start with "{given}": {listing(name for name, _ in found)}. Give more of one.')
    return found[0]


def versions(store: Store) -> list[Version]:
    with store.reading() as db:
        steps = np.zeros(store.version() + 2, int)
        for column, sign in (("since", 1), ("until", -1)):
            for number, count in db.execute(f"SELECT {column}, count(*) FROM terms WHERE {column} GROUP BY 1"):
                steps[number] += sign * count
        stacked = {number for [number] in db.execute("SELECT version FROM stacks WHERE stacker NOT NULL")}
        scored, sizes = store.scored(), steps.cumsum().tolist()
        answering, pinned = store.answering(), store.pinned()
        return [
            Version(n, made, change, sizes[n], n in stacked, n in scored, n == answering, n == pinned)
            for n, made, change in db.execute(f"SELECT number, {_MADE}, change FROM versions ORDER BY number")
        ]


def events(store: Store, copies_of: int | None = None) -> list[Event]:
    """The audit log, or those entries with which something of one site left the folder."""
    where = "WHERE ?1 IS NULL OR number IN (SELECT entry FROM copies WHERE site = ?1)"
    query = f"SELECT number, {_MADE}, actor, action, version, detail FROM log {where} ORDER BY number"
    with store.reading() as db:
        entered, left = defaultdict(list), defaultdict(list)
        for member, since, until in db.execute("SELECT member, since, until FROM terms"):
            entered[since].append(member)
            left[until].append(member)
        # A version's first entry is the one that made it.
        firsts = {number for [number] in db.execute("SELECT min(number) FROM log GROUP BY version")}
        return [
            Event(
                n, made, actor, action, version, detail, entered[version] * (n in firsts), left[version] * (n in firsts)
            )
            for n, made, actor, action, version, detail in db.execute(query, [copies_of])
        ]
