"""A study folder's pool: its members, and its versions."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedfrag.errors import FedfragError, NotFound, listing
from fedfrag.learners.voter import Voter
from fedfrag.member import Member, manifest_of, member_id
from fedfrag.pool import faults, rules
from fedfrag.pool.calibration import Calibrations, bins_from_bytes
from fedfrag.pool.database import Database
from fedfrag.pool.stacking import Stack, Stacker
from fedfrag.study import FEWEST_IMAGES, Study

STUDY_FILE = "study.toml"
POOL_FILE = "pool.sqlite"

AT_VERSION = "FROM members JOIN terms ON member = id WHERE since <= :version AND coalesce(until > :version, TRUE)"
_CURRENT = "FROM members JOIN terms ON member = id WHERE until IS NULL"


class Cost(NamedTuple):
    up: int = 0
    down: int = 0
    cpu_seconds: float = 0

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        return cls(*map(sum, zip(*costs, strict=True)))


@dataclass(frozen=True)
class Snapshot:
    """One version of the pool. All that is derived belongs to one version, so a change leaves none of it stale."""

    version: int
    files: dict[str, bytes]  # by id, in order of site and slot, whatever the order of arrival
    stack: Stack | None = None
    calibrations: dict[str, Calibrations] = field(default_factory=dict)  # by rule
    notes: tuple[str, ...] = ()  # why it does not answer as one might expect
    benched: frozenset[int] = frozenset()  # sites with a faulty member, which have no say in `pairwise` or the stack

    @property
    def rule(self) -> str:
        return rules.STACKED if self.stack else rules.DEFAULT


@dataclass(frozen=True)
class Entry:
    """A site's members, checked. Both are by id."""

    site: int
    files: dict[str, bytes]
    slots: dict[str, int]


class Store(Database):
    def __init__(self, folder: Path, create: bool = False) -> None:
        if folder.is_file():
            raise FedfragError(f"{folder} is a file, and this needs a study folder. A kit is for `join` and `predict`.")
        if not (folder / STUDY_FILE).is_file() or not (create or (folder / POOL_FILE).is_file()):
            raise FedfragError(
                f"{folder} is not a study folder: it needs {STUDY_FILE} and {POOL_FILE}. "
                "Name a folder that `fedfrag simulate` or `fedfrag init` made."
            )
        self.folder, self.study = folder, Study.read(folder / STUDY_FILE)
        super().__init__(folder / POOL_FILE, create)

    @property
    def is_deployment(self) -> bool:
        with self.reading() as db:
            return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'deployment'").fetchone())

    @property
    def way_to_score(self) -> str:
        """For messages."""
        by_own = "`fedfrag calibrate STUDY --dataset PATH`"
        if self.study.epsilon:
            return f"run {by_own}"
        if 0 < max(map(sum, self.class_counts().values()), default=0) < FEWEST_IMAGES / max(self.study.held_out, 1e-9):
            return f"run {by_own}, as a site must hold out {FEWEST_IMAGES} images to score, and held_out is too low"
        by_sites = "`fedfrag request STUDY evaluate`" if self.is_deployment else "the same `simulate` with --evaluate"
        return f"run {by_sites}, or {by_own}"

    def admit(self, site: int, files: Sequence[bytes], cost: Cost) -> None:
        """The pool's one door. All of a site's files enter or none does, and they replace its earlier members."""
        self.enter(self.checked(site, files), cost)

    def checked(self, site: int, files: Sequence[bytes]) -> Entry:
        """The slow half of `admit`, which needs no lock."""
        entry, counts = Entry(site, {}, {}), set()
        for file in files:
            Voter(member := Member.from_bytes(file), self.study).check()
            slot = member.manifest.slot
            if member.manifest.site != site or slot >= self.study.members_per_site or slot in entry.slots.values():
                raise FedfragError(f"Site {site} sent a member for a site or slot that is not its to fill.")
            name = member_id(file)
            entry.files[name], entry.slots[name] = file, slot
            counts.add(member.manifest.class_counts)
        if len(counts) != 1:
            raise FedfragError(f"The members from site {site} must all have the same class counts. Train them again.")
        return entry

    def enter(self, entry: Entry, cost: Cost) -> bool:
        """Whether the pool changed. A repeated entry changes nothing, and a removed member stays out."""
        with self.writing() as db:
            if entry.site in self.withdrawn():
                raise FedfragError(f"Site {entry.site} was withdrawn, and stays out until it is invited again.")
            held, wanted = self.members_of(entry.site), entry.files.keys() - self.removed(entry.site)
            if wanted in (held, set()):
                return False
            rows = [(name, entry.site, entry.slots[name], entry.files[name]) for name in sorted(wanted)]
            db.executemany("INSERT OR IGNORE INTO members VALUES (?, ?, ?, ?)", rows)
            self.change("admit", f"site {entry.site}", wanted - held, held - wanted)
            self.spend("member", entry.site, cost)
        return True

    def change(self, action: str, detail: str, entering: Collection[str], leaving: Collection[str]) -> int:
        """Make the next version, from members that are stored."""
        with self.writing() as db:
            db.execute("INSERT INTO versions (change) VALUES (?)", [f"{action} {detail}"])
            version = self.version()
            for name in leaving:
                db.execute("UPDATE terms SET until = ? WHERE member = ? AND until IS NULL", [version, name])
            db.executemany("INSERT INTO terms VALUES (?, ?, NULL)", [(name, version) for name in sorted(entering)])
            self.log(action, detail)
        return version

    def members_of(self, site: int) -> set[str]:
        with self.reading() as db:
            return {name for [name] in db.execute(f"SELECT id {_CURRENT} AND site = ?", [site])}

    def removed(self, site: int) -> set[str]:
        """The site's members that the coordinator took out."""
        query = "SELECT id FROM removals JOIN members ON member = id WHERE site = ?"
        with self.reading() as db:
            return {name for [name] in db.execute(query, [site])}

    def withdrawn(self) -> set[int]:
        with self.reading() as db:
            return {site for [site] in db.execute("SELECT site FROM withdrawals")}

    def lineup(self, version: int | None = None) -> dict[str, int]:
        """Each member's site, by id, in order of site and slot. Here and below, `version` defaults to the latest."""
        with self.reading() as db:
            return dict(db.execute(f"SELECT id, site {AT_VERSION} ORDER BY site, slot", self._at(version)))

    def sites(self, version: int | None = None) -> set[int]:
        return set(self.lineup(version).values())

    def class_counts(self, version: int | None = None, site: int | None = None) -> dict[int, tuple[int, ...]]:
        """What each site claims, or only the one."""
        query = f"SELECT site, file {AT_VERSION}" + ("" if site is None else f" AND site = {site:d}")
        with self.reading() as db:
            rows = db.execute(query, self._at(version))
            return {own: manifest_of(file).counts(len(self.study.classes)) for own, file in rows}

    def file(self, name: str) -> bytes:
        with self.reading() as db:
            found: bytes = db.execute("SELECT file FROM members WHERE id = ?", [name]).fetchone()[0]
        return found

    def pinned(self) -> int | None:
        with self.reading() as db:
            number: int | None = db.execute("SELECT max(version) FROM pin").fetchone()[0]
        return number

    def answering(self, version: int | None = None) -> int:
        """The version that a user names, or else the pinned one, or else the latest."""
        latest = self.version()
        if version is not None and not 1 <= version <= latest:
            known = f"They go from 1 to {latest}" if latest else "It has none yet"
            raise NotFound(f"The pool has no version {version}. {known}; `fedfrag pool versions` lists them.")
        return version or self.pinned() or latest

    def shown(self, version: int | None) -> int:
        """The version that a user names, or else the latest, pinned or not."""
        return self.version() if version is None else self.answering(version)

    def snapshot(self, version: int | None = None) -> Snapshot:
        with self.reading() as db:
            at, latest = self._at(version), self.version()
            files = dict(db.execute(f"SELECT id, file {AT_VERSION} ORDER BY site, slot", at))
            row = db.execute("SELECT committee, seating, stacker FROM stacks WHERE version = :version", at).fetchone()
            asked = row or self.log_has("stack")
            lineup = self.lineup(at["version"])
            benched = frozenset(self.faulty(lineup, at["version"]).values())
            scored = () if benched else self.scored().get(at["version"], ())  # the scores are of votes with those sites
            bins = {rule: self.scores(at["version"], rule, "bins") for rule in scored}
            stacker = Stacker.from_bytes(row[2]) if row and row[2] else None
            if stacker and benched and set(lineup.values()) - benched:
                stacker = self.fitted_stacker(at["version"], len(stacker.weights), without=benched)
            is_behind = latest != at["version"] == self.pinned()
        for name, file in files.items():
            if member_id(file) != name:
                raise FedfragError(f"Member {name} in {self.path} is damaged. Restore the file from a copy.")
        stack = None
        notes = [f"The pool is pinned to version {version}, and the latest is {latest}."] * is_behind
        if stacker:
            stack = Stack(json.loads(row[0]), json.loads(row[1] or "null"), stacker)
        elif asked:
            cause = "Too few sums are in" if row else "Stacking was done for other members"
            notes.append(f"{cause}, so the pairwise rule answers in place of the stacked vote.")
        fits = {
            rule: Calibrations.fit({site: bins_from_bytes(own) for site, own in rows.items()}, self.study.trusted_sites)
            for rule, rows in bins.items()
        }
        if benched:
            named = listing(f"site {site}" for site in sorted(benched))
            notes.append(
                f"For a faulty member, these have no say in the pairwise or stacked vote: {named}. "
                "`fedfrag pool prune` says why, and removes them from every rule. Then score the pool again."
            )
        calibrations = {rule: fit for rule, fit in fits.items() if fit}
        return Snapshot(at["version"], files, stack, calibrations, tuple(notes), benched)

    def fitted_stacker(self, version: int, width: int, without: Collection[int] = ()) -> Stacker:
        with self.reading() as db:
            claimed = {site: own for site, own in self.class_counts(version).items() if site not in without}
            files = db.execute("SELECT site, file FROM sums WHERE version = ? ORDER BY site", [version])
            return Stacker.of_sites(files, claimed, self.study, width)

    def faulty(self, members: Mapping[str, int], version: int) -> dict[str, int]:
        """Those of `members`, sites by id, that were faulty when they were last scored, up to `version`."""
        unjudged, found = dict(members), set[str]()
        with self.reading() as db:
            for judged in sorted((own for own in self.scored() if own <= version), reverse=True):
                if unjudged and unjudged.keys() & (lineup := self.lineup(judged)):
                    names, files = list(lineup), self.counts(judged)[1]
                    counted = {site: faults.counted_in(file, len(names)) for site, file in files.items()}
                    places = faults.faults(list(lineup.values()), self.class_counts(judged), counted, self.study)
                    found |= unjudged.keys() & {names[place] for place in places}
                    unjudged = {name: site for name, site in unjudged.items() if name not in lineup}
            found |= unjudged.keys() & {name for [name] in db.execute("SELECT member FROM faults")}
        return {name: members[name] for name in found if members[name] not in self.study.trusted_sites}

    def counts(self, version: int) -> tuple[str, dict[int, bytes]]:
        """The rule that a version was scored by, `stacked` if both were, and each site's file."""
        with self.reading():
            scored = self.scored().get(version, ())
            rule = rules.STACKED if rules.STACKED in scored else rules.DEFAULT
            return rule, self.scores(version, rule, "file") if scored else {}

    def scored(self) -> dict[int, set[str]]:
        """By version, the rules that enough sites have scored."""
        query = "SELECT version, rule FROM scores WHERE trusted = ? GROUP BY 1, 2 HAVING count(*) >= min(needed)"
        found: dict[int, set[str]] = {}
        with self.reading() as db:
            for version, rule in db.execute(query, [self.trusted]):
                found.setdefault(version, set()).add(rule)
        return found

    def scores(self, version: int, rule: str, column: Literal["bins", "file", "source"]) -> dict[int, Any]:
        """By site."""
        query = f"SELECT site, {column} FROM scores WHERE version = ? AND rule = ? AND trusted = ? ORDER BY site"
        with self.reading() as db:
            return dict(db.execute(query, [version, rule, self.trusted]))

    @property
    def trusted(self) -> str:
        """Trusting a site changes the vote, and so outdates its scores."""
        return json.dumps(sorted(set(self.study.trusted_sites)))

    def _at(self, version: int | None) -> dict[str, int]:
        return {"version": self.version() if version is None else version}

    def spend(self, exchange: str, site: int, cost: Cost) -> None:
        with self.writing() as db:
            db.execute("INSERT INTO costs VALUES (?, ?, ?, ?, ?)", [exchange, site, *cost])

    def costs(self, exchange: str) -> dict[int, Cost]:
        """What each site spent on the exchange "member", "sums", "counts" or "fedavg"."""
        query = "SELECT site, sum(up), sum(down), sum(cpu_seconds) FROM costs WHERE exchange = ? GROUP BY site"
        with self.reading() as db:
            return {site: Cost(*cost) for site, *cost in db.execute(query, [exchange])}

    def total_cost(self, *exchanges: str) -> Cost:
        return Cost.total(cost for exchange in exchanges for cost in self.costs(exchange).values())
