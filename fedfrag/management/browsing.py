"""Reading a pool. Nothing here changes an answer."""

from dataclasses import dataclass
from pathlib import Path

from fedfrag.data.images import plain
from fedfrag.errors import FedfragError, NotFound, suggestion
from fedfrag.files import write_private
from fedfrag.management.folder import Folder
from fedfrag.pool import inventory
from fedfrag.pool.assessment import assessment
from fedfrag.pool.inventory import Event, MemberInfo, Version
from fedfrag.pool.metrics import Evaluation
from fedfrag.reports.overview import SiteRow, site_rows


@dataclass(frozen=True)
class Shown(MemberInfo):
    version: int  # the last that has it, to which its worth belongs
    in_pool: bool


def members(
    study: str | Path,
    *,
    site: str | int | None = None,
    learner: str | None = None,
    with_class: str | None = None,
    older_than: float | None = None,
    version: int | None = None,
) -> list[MemberInfo]:
    """The members of the latest version, or of `version`, that pass every filter. `older_than` is in days.

    >>> [member.id for member in fedfrag.members("eyes", with_class="glaucoma")]
    """
    folder = Folder(study)
    with folder.store.reading():
        found = inventory.members(folder.store, folder.store.shown(version), folder.names())
    return filtered(folder, found, site, learner, with_class, older_than)


def filtered(
    folder: Folder,
    found: list[MemberInfo],
    site: str | int | None,
    learner: str | None,
    with_class: str | None,
    older_than: float | None,
) -> list[MemberInfo]:
    study = folder.store.study
    number = None if site is None else folder.site(site)
    learners = dict.fromkeys([*study.learners, *(member.learner for member in found)])
    if learner is not None and learner not in learners:
        raise FedfragError(f'No member has the learner "{learner}". {suggestion(learner, learners, "learners")}')
    name = with_class and {plain(name): name for name in study.classes}.get(plain(with_class))
    if with_class is not None and not name:
        raise FedfragError(f'There is no class "{with_class}". {suggestion(with_class, study.classes, "classes")}')
    if older_than is not None and not older_than >= 0:
        raise FedfragError(f"--older-than is {older_than}. Give a number of days, 0 or more.")
    return [
        member
        for member in found
        if number in (None, member.site)
        and learner in (None, member.learner)
        and (not name or name in member.class_counts)
        and (older_than is None or member.age_days > older_than)
    ]


def show(study: str | Path, member: str, *, save: str | Path | None = None) -> Shown:
    """One member, by the start of its id, also one that has left the pool. `save` writes its file."""
    folder = Folder(study)
    store, path = folder.store, Path(save).expanduser() if save else None
    with store.writing() if path else store.reading():
        name, version = inventory.find(store, member)
        [found] = [own for own in inventory.members(store, version, folder.names()) if own.id == name]
        if path:
            if path.exists():
                raise FedfragError(f"{path} already exists. Choose another name; nothing was written.")
            store.log("save", str(path.absolute()), version, copied=[found.site])
            write_private(path, store.file(name))
        return Shown(**vars(found), version=version, in_pool=version == store.version())


def sites(folder: Folder, version: int) -> list[SiteRow]:
    holders = folder.holders()
    return site_rows(folder.store, version, folder.names(), {site for site, own in holders.items() if not own.key})


def versions(study: str | Path) -> list[Version]:
    """Every version of the pool, the earliest first."""
    return inventory.versions(Folder(study).store)


def audit(study: str | Path) -> list[Event]:
    """Every change to the pool, and every copy that left it, the earliest first."""
    return inventory.events(Folder(study).store)


def assess(study: str | Path, *, threshold: float | None = None, version: int | None = None) -> Evaluation:
    """What the sites' counts and any validation set say of the version that answers, or of `version`.

    >>> [(site.name, site.accuracy) for site in fedfrag.assess("eyes").by_site]
    """
    folder = Folder(study)
    store, number = folder.store, folder.store.answering(version)
    if found := assessment(store, number, folder.names(), store.study.threshold_or(threshold)):
        return found
    if not store.lineup(number):
        raise NotFound("The pool has no members, so there is nothing to score.")
    raise NotFound(
        f"Too few held-out images have scored version {number}, so it is uncalibrated and its accuracy is unknown. "
        f"Give --dataset, or {store.way_to_score}."
    )
