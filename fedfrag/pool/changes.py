"""What a coordinator can do to the pool. Each change makes a version, and none but an erasure can't be undone."""

from collections.abc import Collection
from sqlite3 import Connection

from fedfrag.errors import FedfragError
from fedfrag.member import Member, manifest_of, member_id
from fedfrag.pool import stacks
from fedfrag.pool.store import Store


def remove(store: Store, names: Collection[str], action: str = "remove") -> int:
    """They stay out, though their sites send them again. The stacked vote is fitted anew without them."""
    with store.writing() as db:
        before, lineup = store.version(), store.lineup()
        if gone := sorted(set(names) - lineup.keys()):
            raise FedfragError(f"Member {gone[0]} is not in the pool's latest version. See `fedfrag pool list`.")
        version = store.change(action, _described({name: lineup[name] for name in names}), (), names)
        _bar(db, names)
        stacks.copy(store, before, version)
        stacks.narrow(store, version)
    return version


def put(store: Store, file: bytes) -> bool:
    """Add one member, in place of those of its site that it does not go with. False if it is there already."""
    manifest, name = Member.from_bytes(file).manifest, member_id(file)
    store.checked(manifest.site, [file])
    with store.writing() as db:
        held = {own: manifest_of(store.file(own)) for own in store.members_of(manifest.site)}
        if name in held:
            return False
        leaving = [own for own, m in held.items() if m.slot == manifest.slot or m.class_counts != manifest.class_counts]
        db.execute("INSERT OR IGNORE INTO members VALUES (?, ?, ?, ?)", [name, manifest.site, manifest.slot, file])
        db.execute("DELETE FROM removals WHERE member = ?", [name])
        readmit(store, manifest.site)
        _bar(db, leaving)
        [last] = db.execute("SELECT max(until) - 1 FROM terms WHERE member = ?", [name]).fetchone()
        version = store.change("add", _described({name: manifest.site}), [name], leaving)
        if last and store.lineup(last) == store.lineup():  # it undoes a removal
            _copy_derived(store, last, version)
    return True


def roll_back(store: Store, target: int) -> int:
    """Make a new version that is a copy of `target`, with its stacked vote and its scores."""
    with store.writing() as db:
        if store.answering(target) == store.version():
            raise FedfragError(f"Version {target} is the latest already. Nothing was changed.")
        now, then = set(store.lineup()), _able_to_answer(store, target)
        version = store.change("rollback", f"to version {target}", then - now, now - then)
        _bar(db, now - then)
        db.executemany("DELETE FROM removals WHERE member = ?", [[name] for name in then])
        _copy_derived(store, target, version)
    return version


def pin(store: Store, version: int | None) -> None:
    with store.writing() as db:
        if version is not None:
            _able_to_answer(store, version)
        if version != store.pinned():
            db.execute("DELETE FROM pin")
            db.execute("INSERT INTO pin SELECT ?1 WHERE ?1 NOT NULL", [version])
            store.log("pin" if version else "unpin", f"version {version or store.version()} answers", version)


def erase(store: Store, site: int) -> None:
    """Take a site out of every version, with all that was made from it. Call `scrub` once this is committed."""
    own = "SELECT id FROM members WHERE site = :site"
    touched = (
        f"EXISTS (SELECT 1 FROM terms WHERE member IN ({own}) AND since <= version AND coalesce(until > version, 1))"
    )
    with store.writing() as db:
        if site in store.withdrawn():
            return
        given, before = {"site": site}, store.version()
        stacked = [version for [version] in db.execute(f"SELECT version FROM stacks WHERE {touched}", given)]
        faulty = store.faulty(dict(db.execute("SELECT id, site FROM members WHERE site != :site", given)), before)
        db.execute("DELETE FROM faults")
        db.executemany("INSERT INTO faults VALUES (?)", [[name] for name in sorted(faulty)])
        db.execute(f"DELETE FROM scores WHERE site = :site OR {touched}", given)
        if held := store.members_of(site):
            store.change("withdraw", f"site {site}", (), held)
        else:
            store.log("withdraw", f"site {site}")
        for table in ("terms", "removals"):
            db.execute(f"DELETE FROM {table} WHERE member IN ({own})", given)
        for version in stacked:
            stacks.narrow(store, version)
        if held:
            stacks.copy(store, before, store.version())
        db.execute("DELETE FROM members WHERE site = :site", given)
        db.execute("INSERT INTO withdrawals VALUES (:site)", given)


def readmit(store: Store, site: int) -> None:
    with store.writing() as db:
        db.execute("DELETE FROM withdrawals WHERE site = ?", [site])


def _able_to_answer(store: Store, version: int) -> set[str]:
    """The members of a version that a user names."""
    if not (lineup := store.lineup(store.answering(version))):
        raise FedfragError(f"Version {version} has no members, so it can't answer. Choose another.")
    return set(lineup)


def _copy_derived(store: Store, source: int, target: int) -> None:
    columns = "rule, site, needed, source, trusted, bins, file"
    with store.writing() as db:
        stacks.copy(store, source, target)
        db.execute(f"INSERT INTO scores SELECT ?, {columns} FROM scores WHERE version = ?", [target, source])


def _bar(db: Connection, names: Collection[str]) -> None:
    db.executemany("INSERT OR IGNORE INTO removals VALUES (?)", [[name] for name in names])


def _described(sites: dict[str, int]) -> str:
    """By site, since an id is a hash of the member, and must not outlast a withdrawal."""
    numbers = sorted(set(sites.values()))
    members = "a member" if len(sites) == 1 else f"{len(sites)} members"
    return f"{members} of site{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
