"""What a coordinator does to a study under way. Each works whether or not the server runs."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from fedfrag.deployment import certificates, parcels
from fedfrag.deployment.coordinator import evaluate_request, fedavg_request, grid, inbox, mail, roster, stack_request
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.deployment.coordinator.status import RequestStatus, kit_notes, request_status
from fedfrag.deployment.coordinator.superseding import supersede
from fedfrag.errors import FedfragError, suggestion
from fedfrag.federation import averaging
from fedfrag.pool import stacks
from fedfrag.pool.store import STUDY_FILE
from fedfrag.study import Request

_KINDS = get_args(Request)


@dataclass(frozen=True)
class Requested:
    request: RequestStatus
    files: dict[str, str]  # by the site's name
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Revoked:
    name: str
    site: int | None
    members: int  # which stay in the pool


def request(
    study: str | Path,
    kind: str,
    *,
    rounds: int | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    version: int | None = None,
    files: str | Path | None = None,
    cancel: bool = False,
) -> Requested:
    """Ask the sites that have joined for stacking sums, evaluation counts, or rounds of FedAvg.

    An open request stays as it is. `version` is the one to evaluate, by default the one that answers.
    `files` is a folder, in which each site that owes an answer gets a file for `join --request`.

    >>> fedfrag.request("eyes", "stack").request.owing
    """
    if kind not in _KINDS:
        raise FedfragError(f'There is no request "{kind}". {suggestion(kind, _KINDS, "requests")}')
    options = {"rounds": rounds, "epochs": epochs, "learning_rate": learning_rate}
    given = {key: value for key, value in options.items() if value is not None}
    if cancel and (given or files or version):
        raise FedfragError("--cancel takes no other option. Leave them out.")
    if version is not None and kind != "evaluate":
        raise FedfragError("--version is for evaluate. Leave it out.")
    if given and kind != "fedavg":
        raise FedfragError("--rounds, --epochs and --learning-rate are for fedavg. Leave them out.")
    deployment = Deployment(study)
    with deployment.store.writing() as db:
        standing = mail.open_requests(db).get(kind)
        if cancel:
            if not standing:
                raise FedfragError(f"No {kind} request is open. `fedfrag status` lists them.")
            mail.close(db, standing, "cancelled")
            deployment.store.log("cancel", f"request {standing.number}, for {kind}")
        elif not standing:
            _check_possible(deployment, kind)
            if kind == "stack":
                stack_request.start(deployment, db)
            elif kind == "evaluate":
                if version not in (None, deployment.store.version(), deployment.store.pinned()):
                    raise FedfragError("Sites evaluate only the latest version or the pinned one. Pin that one first.")
                evaluate_request.start(deployment, db, deployment.store.answering(version))
            else:
                fedavg_request.start(deployment, db, _plan(given))
        elif any(standing.settings[key] != value for key, value in (given | {"version": version}).items() if value):
            raise FedfragError(f"Another {kind} request, with other settings, is open. End it with --cancel first.")
        supersede(deployment.store, db)
        latest = [request for request in mail.requests(db) if request.kind == kind][-1]
        found, notes = request_status(deployment, db, latest), kit_notes(deployment, db)
        if {"stack", "evaluate"} <= mail.open_requests(db).keys():
            notes += (
                "These counts can't calibrate a stacked vote that is still to come. Ask for them again after it.",
            )
    return Requested(found, _write_files(deployment, latest, Path(files).expanduser()) if files else {}, notes)


def add_parcel(deployment: Deployment, path: Path) -> tuple[int, dict[str, str]]:
    """Take in a file from `join --offline`, under the checks of an upload. Gives its site, and each part's outcome."""
    signer, messages = parcels.read(path, deployment.authority.certificate)
    try:
        if signer == deployment.authority.certificate:
            raise FedfragError("It is a request, for a site to answer with `fedfrag join --request`.")
        if signer.not_valid_after_utc < certificates.now():
            raise FedfragError("The kit that signed it has expired. Invite the site again.")
        with deployment.store.writing() as db:  # all of the file enters, or none
            try:
                holder = roster.holding(db, certificates.key_id(signer))
            except roster.Denied:
                raise FedfragError("Its kit has been revoked or replaced. Have it written with a new kit.") from None
            outcomes = dict(inbox.receive(deployment, holder, message, from_file=True) for message in messages)
            return holder.as_site(), dict(outcomes)
    except FedfragError as error:
        raise FedfragError(f"{path} is refused. {error}") from error


def revoke(study: str | Path, site: str) -> Revoked:
    """Stop a kit from working, at once. Its site's members stay, and no request waits for it any longer."""
    deployment = Deployment(study)
    with deployment.store.writing() as db:
        roster.revoke(db, holder := roster.named(db, site))
        deployment.store.log("revoke", holder.name)
        if holder.site is None:
            return Revoked(holder.name, None, 0)
        mail.excuse(db, holder.site)
        inbox.advance(deployment, db)
        return Revoked(holder.name, holder.site, len(deployment.store.members_of(holder.site)))


def _check_possible(deployment: Deployment, kind: str) -> None:
    if deployment.study.epsilon:
        raise FedfragError(
            f"Answers to requests are outside the privacy budget. To score the pool, {deployment.store.way_to_score}."
        )
    if kind not in deployment.study.allow:
        raise FedfragError(
            f'This study does not allow {kind} requests. Add "{kind}" to allow in {deployment.folder / STUDY_FILE}, '
            "and invite the sites again: each goes by the study in its kit."
        )
    with deployment.store.reading() as db:
        if not grid.joined(deployment.store, db):
            raise FedfragError("No site has joined yet, so there is nobody to ask. See `fedfrag status`.")
    store, version = deployment.store, deployment.store.version()
    if kind == "stack" and stacks.summed(store, version) == store.sites() and not stacks.is_narrowed(store, version):
        raise FedfragError("Every site's sums are in, and the pool has not changed since. The stacked vote is in use.")


def _plan(given: dict[str, float]) -> averaging.Plan:
    try:
        return averaging.Plan.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise FedfragError(f"--{str(problem['loc'][0]).replace('_', '-')} is wrong: {problem['msg']}.") from None


def _write_files(deployment: Deployment, request: mail.Request, folder: Path) -> dict[str, str]:
    written = {}
    with deployment.store.reading() as db:
        names = {holder.site: holder.name for holder in roster.holders(db)}
        for letter in mail.letters(db, request):
            if letter.state in ("owed", "refused"):
                name = re.sub(r"\W+", "-", names[letter.site])[:40]
                path = folder / f"{letter.site}-{name}-{request.kind}.request"
                parcels.write(path, [grid.addressed(db, letter)], deployment.authority)
                written[names[letter.site]] = str(path)
    return written
