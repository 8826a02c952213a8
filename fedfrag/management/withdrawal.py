"""Erasing a site from a study folder."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fedfrag.deployment.coordinator import mail, roster
from fedfrag.management import editing
from fedfrag.management.folder import Folder
from fedfrag.pool import changes, inventory, scores, stacks
from fedfrag.pool.inventory import Event
from fedfrag.reports.overview import REPORTS


@dataclass(frozen=True)
class Withdrawn:
    site: int
    name: str | None
    members: int  # in any version
    folders: list[str]  # that go with it: FedAvg's models to which it contributed, and reports
    already_left: list[Event]  # what no command can call back
    version: int  # the latest
    done: bool
    warnings: tuple[str, ...]
    notes: tuple[str, ...] = ()  # what followed from it


def withdraw(
    study: str | Path,
    site: str | int,
    *,
    confirm: Callable[[Withdrawn], bool] = lambda preview: True,
    actor: str = "",
) -> Withdrawn:
    """Erase a site's members, and all that was made from them, from every version and from the disk, for good.

    Its kit stops working. Calling it again finishes an erasure that was interrupted.

    >>> [event.detail for event in fedfrag.withdraw("eyes", "north").already_left]
    """
    folder = Folder(study)
    store, number = folder.store, folder.site(site)
    if not confirm(preview := _preview(folder, number)):
        return preview
    with folder.changing(actor), store.writing() as db:
        found, before = _preview(folder, number), store.version()
        had = stacks.is_fitted(store, before), bool(scores.read(store, before))
        is_pinned = bool(store.pinned()) and number in store.sites(store.pinned())
        if folder.deployment:
            _dismiss(folder, number)
        changes.erase(store, number)
        if folder.deployment and mail.open_requests(db):
            from fedfrag.deployment.coordinator import inbox  # which loads Flower, slowly

            inbox.advance(folder.deployment, db)
        notes = editing.consequences(store, before, *had)
        notes += (
            f"The pinned version has lost these members too, and is uncalibrated. To score it, {store.way_to_score}.",
        ) * is_pinned
        found = replace(found, version=store.version(), done=True, notes=notes)
    for path in found.folders:
        shutil.rmtree(path)
    for upload in folder.deployment.uploads.glob(f"{number}-*") if folder.deployment else ():
        upload.unlink(missing_ok=True)
    store.scrub()
    return found


def _preview(folder: Folder, site: int) -> Withdrawn:
    store = folder.store
    with store.reading() as db:
        [count] = db.execute("SELECT count(*) FROM members WHERE site = ?", [site]).fetchone()
        folders = [store.folder / REPORTS]
        if folder.deployment:
            folders = list(map(folder.deployment.model_folder, sorted(mail.answered_by(db, site))))
        pool = inventory.members(store, store.version())
        return Withdrawn(
            site, folder.names().get(site), count, [str(path) for path in folders if path.is_dir()],
            inventory.events(store, copies_of=site), store.version(), False,
            editing.orphaned(pool, [member for member in pool if member.site == site]),
        )  # fmt: skip


def _dismiss(folder: Folder, site: int) -> None:
    """Stop its kit, and close each request whose messages hold anything of it."""
    store = folder.store
    with store.writing() as db:
        holder = folder.holders()[site]
        roster.note_training(db, holder, None)
        roster.revoke(db, holder)
        for request in mail.open_requests(db).values():
            if request.kind == "fedavg" and request.number in mail.answered_by(db, site):
                mail.close(db, request, "superseded")
            if request.kind != "fedavg" and site in store.sites(request.settings["version"]):
                mail.close(db, request, "superseded")
        mail.excuse(db, site)
