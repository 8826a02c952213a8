"""Handing out kits."""

from dataclasses import dataclass
from pathlib import Path

from fedfrag.data.images import plain
from fedfrag.deployment import certificates
from fedfrag.deployment.addresses import Address
from fedfrag.deployment.coordinator import roster
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.deployment.kit import Kit
from fedfrag.errors import FedfragError
from fedfrag.pool import changes

_LONGEST_NAME = 100


@dataclass(frozen=True)
class Invitation:
    kit: str  # the file
    name: str
    site: int | None
    address: str
    expires: str
    reissued: bool  # an earlier kit of this name has stopped working


def invite(study: str | Path, site: str, *, address: str, out: str | Path, predict_only: bool = False) -> Invitation:
    """Write the kit of the site with this name. Inviting a name again replaces its kit, and keeps its number.

    >>> fedfrag.invite("eyes", "north", address="pool.example.org:443", out="north.kit")
    """
    deployment, server, path, name = Deployment(study), Address.parse(address), Path(out).expanduser(), site.strip()
    if not name.isprintable() or not 0 < len(name) <= _LONGEST_NAME:
        raise FedfragError(f"A site's name needs 1 to {_LONGEST_NAME} printable characters. Choose another.")
    if server.ip and server.ip.is_unspecified:
        raise FedfragError(f"No site can connect to {server}. Give the name or address by which it reaches the server.")
    authority = certificates.pem(deployment.authority.certificate).decode()
    if path.exists() and not _is_kit_of(path, name, authority):
        raise FedfragError(f'{path} exists, and is not a kit of "{name}" for this study. Choose another --out.')
    identity = deployment.authority.client()
    key, expires = certificates.key_id(identity.certificate), identity.certificate.not_valid_after_utc
    with deployment.store.writing() as db:
        earlier = roster.find(db, name)
        if earlier and (earlier.site is None) != predict_only:
            role = "for prediction only" if earlier.site is None else "as a site"
            raise FedfragError(f'"{earlier.name}" was invited {role}. Choose another name for the other role.')
        holder = roster.enrol(db, name, not predict_only, key, expires, server, deployment.study)
        if holder.site is not None:
            changes.readmit(deployment.store, holder.site)
        deployment.store.log("invite", holder.name + ("" if holder.site is None else f", as site {holder.site}"))
        # Before the commit, so that the earlier kit still works if this one can't be written.
        Kit(
            name=holder.name, site=holder.site, address=str(server), study=deployment.study, authority=authority,
            certificate=certificates.pem(identity.certificate).decode(), key=identity.key_pem.decode(),
        ).write(path)  # fmt: skip
    return Invitation(str(path), holder.name, holder.site, str(server), holder.expires, bool(earlier))


def _is_kit_of(path: Path, name: str, authority: str) -> bool:
    try:
        kit = Kit.read(path)
    except FedfragError:
        return False
    return (plain(kit.name), kit.authority) == (plain(name), authority)
