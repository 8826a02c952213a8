"""A study folder of either kind."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedfrag.deployment.coordinator import roster, superseding
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.errors import FedfragError, NotFound
from fedfrag.pool.store import Store


class Folder:
    def __init__(self, study: str | Path) -> None:
        self.store = Store(Path(study).expanduser())
        self.deployment = Deployment(self.store) if self.store.is_deployment else None

    def holders(self) -> dict[int, roster.Holder]:
        """The sites that were invited, by number. A simulation has none."""
        with self.store.reading() as db:
            found = roster.holders(db) if self.deployment else []
        return {holder.site: holder for holder in found if holder.site is not None}

    def names(self) -> dict[int, str]:
        return {site: holder.name for site, holder in self.holders().items()}

    def site(self, given: str | int) -> int:
        """A site's number, from its name or else from that number."""
        text = str(given).strip()
        with self.store.reading() as db:
            if self.deployment:
                is_number = isinstance(given, int) or not roster.find(db, text)
                if is_number and text.isdecimal() and int(text) in self.holders():
                    return int(text)
                if (holder := roster.named(db, text)).site is None:
                    raise FedfragError(f'"{holder.name}" may only predict, and has no members. Use `fedfrag revoke`.')
                return holder.site
            known = {site for [site] in db.execute("SELECT site FROM members UNION SELECT site FROM withdrawals")}
        if not (text.isdecimal() and int(text) in known):
            raise NotFound(f'There is no site "{text}". In a simulation they have numbers, as `pool list` shows.')
        return int(text)

    @contextmanager
    def changing(self, actor: str = "") -> Iterator[None]:
        """One transaction, which also closes the requests that the change outdates."""
        with self.store.writing(actor) as db:
            yield
            if self.deployment:
                superseding.supersede(self.store, db)
