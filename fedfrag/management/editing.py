"""Adding and removing members, and choosing the version that answers. All of it can be undone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedfrag.deployment import limits
from fedfrag.errors import FedfragError, listing
from fedfrag.files import read_at_most
from fedfrag.management.folder import Folder
from fedfrag.member import manifest_of
from fedfrag.pool import changes, inventory, scores, stacks
from fedfrag.pool.inventory import MemberInfo
from fedfrag.pool.store import Store


@dataclass(frozen=True)
class Added:
    name: str | None
    site: int
    outcomes: dict[str, str]  # for "members", and for each kind of request that the file answers
    version: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Removed:
    members: list[MemberInfo]
    version: int  # the latest
    done: bool
    warnings: tuple[str, ...]
    notes: tuple[str, ...] = ()  # what followed from it


@dataclass(frozen=True)
class Standing:
    version: int  # the latest
    answering: int
    members: int  # of the one that answers
    notes: tuple[str, ...]


def add(study: str | Path, file: str | Path) -> Added:
    """Take in a file from `join --offline` or, in a simulation, a member's file. An id puts a removed member back.

    >>> fedfrag.add("eyes", "north.member")
    """
    folder, path = Folder(study), Path(file).expanduser()
    store, is_id = folder.store, not path.exists() and str(file).isalnum()
    with folder.changing():
        before, withdrawn = store.version(), store.withdrawn()
        if folder.deployment and not is_id:
            from fedfrag.deployment.coordinator.commands import add_parcel  # which loads Flower, slowly

            site, outcomes = add_parcel(folder.deployment, path)
        else:
            most = limits.UPLOAD_BYTES
            content = store.file(inventory.find(store, str(file))[0]) if is_id else read_at_most(path, most, "a member")
            outcomes = {"members": "stored" if changes.put(store, content) else "held already"}
            site = manifest_of(content).site
        notes = (f"Site {site} had been withdrawn, and this lets it in again.",) * (site in withdrawn)
        notes += consequences(store, before) if store.version() > before else ()
        return Added(folder.names().get(site), site, outcomes, store.version(), notes)


def remove(
    study: str | Path,
    members: str | Sequence[str],
    *,
    confirm: Callable[[Removed], bool] = lambda preview: True,
    actor: str = "",
) -> Removed:
    """Take members out of the next version, by the starts of their ids. Earlier versions keep them.

    `confirm` sees what would go. The log names the `actor`, by default this process's user.
    """
    folder = Folder(study)
    store = folder.store
    with store.reading():
        found = dict(inventory.find(store, own) for own in ([members] if isinstance(members, str) else members))
        version, pool = store.version(), inventory.members(store, store.version(), folder.names())
    if not found:
        raise FedfragError("No member was named. Give an id from `fedfrag pool list`.")
    if gone := [name for name, last in found.items() if last != version]:
        raise FedfragError(f"Member {gone[0]} has left the pool already. Nothing was changed.")
    leaving = [member for member in pool if member.id in found]
    preview = Removed(leaving, version, False, orphaned(pool, leaving))
    if not confirm(preview):
        return preview
    with folder.changing(actor):
        before, version = store.version(), changes.remove(store, found)
        return replace(preview, version=version, done=True, notes=consequences(store, before))


def pin(study: str | Path, version: int | None) -> Standing:
    """Answer from this version, however the pool changes. None goes back to the latest."""
    folder = Folder(study)
    with folder.changing():
        changes.pin(folder.store, version)
        return _standing(folder.store, ())


def rollback(study: str | Path, version: int) -> Standing:
    """Make a new version that is a copy of an earlier one. Members that came since stay out until they are added."""
    folder = Folder(study)
    store = folder.store
    with folder.changing():
        before = store.version()
        changes.roll_back(store, version)
        lost = len(store.lineup(before).keys() - store.lineup().keys())
        undo = f"Members taken out: {lost}. They stay out until `pool add ID`, or a rollback to version {before}."
        return _standing(store, (undo,) * bool(lost) + consequences(store, before))


def orphaned(pool: Sequence[MemberInfo], leaving: Sequence[MemberInfo]) -> tuple[str, ...]:
    """A warning, if a class would have no voter left."""
    names = {member.id for member in leaving}
    staying = {name for member in pool if member.id not in names for name in member.class_counts}
    if leaving and len(names) == len(pool):
        return ("No member is left, so the pool can't answer.",)
    lost = dict.fromkeys(name for member in leaving for name in member.class_counts if name not in staying)
    return (f"No member is left that has seen these, so the pool can't name them: {listing(lost)}.",) * bool(lost)


def consequences(store: Store, before: int, was_stacked: bool = False, was_scored: bool = False) -> tuple[str, ...]:
    """What a change from version `before` has done to all that is derived."""
    now, notes = store.version(), []
    if pinned := store.pinned():
        notes.append(f"Answers still come from version {pinned}, which is pinned.")
    if stacks.is_narrowed(store, now):
        notes.append(
            "The stacked vote is fitted anew on what is left of the sums. New sums would make it a little fuller."
        )
    elif (was_stacked or stacks.is_fitted(store, before)) and not stacks.is_fitted(store, now):
        notes.append("This version has no stacked vote, so the pairwise rule answers until sums are asked for again.")
    if (was_scored or scores.read(store, before)) and store.sites() and not scores.read(store, now):
        notes.append(f"Version {now} is uncalibrated." + f" To score it, {store.way_to_score}." * (not pinned))
    return tuple(notes)


def _standing(store: Store, notes: tuple[str, ...]) -> Standing:
    return Standing(store.version(), store.answering(), len(store.lineup(store.answering())), notes)
