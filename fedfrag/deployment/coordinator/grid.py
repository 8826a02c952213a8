"""The Flower grid of a deployment. Sites fetch its messages and bring their replies, over gRPC or as files."""

from collections.abc import Iterable
from sqlite3 import Connection

from flwr.app import Message

from fedfrag.deployment.coordinator import mail, roster
from fedfrag.federation import wire
from fedfrag.federation.grids import BaseGrid
from fedfrag.pool.store import Store


class SiteGrid(BaseGrid):
    """One round of one request. Node n is site n, whether or not it is online."""

    def __init__(self, store: Store, request: mail.Request) -> None:
        super().__init__()
        self._store, self._request = store, request

    def get_node_ids(self) -> list[int]:
        with self._store.reading() as db:
            return sorted(joined(self._store, db) - mail.refusals(db, self._request).keys())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages, names = list(messages), []
        with self._store.writing() as db:
            contents = {id(message.content): message.content for message in messages}
            digests = {key: mail.keep(db, wire.encode_content(content)) for key, content in contents.items()}
            for message in messages:
                site, kind = message.metadata.dst_node_id, message.metadata.message_type
                names.append(mail.post(db, self._request, site, kind, digests[id(message.content)]))
        return names

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        with self._store.reading() as db:
            return [wire.decode(reply) for reply in mail.replies(db, message_ids)]


def joined(store: Store, db: Connection) -> set[int]:
    """The sites that have members in the pool and still hold a kit."""
    return store.sites() & {holder.site for holder in roster.holders(db) if holder.key}


def addressed(db: Connection, letter: mail.Letter) -> bytes:
    """The letter as the Flower message that its site gets."""
    content = wire.decode_content(mail.content(db, letter.digest))
    return wire.encode(wire.lasting(content, letter.site, letter.type, letter.id, str(letter.request)))
