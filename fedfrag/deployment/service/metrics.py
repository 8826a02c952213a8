"""What the server shows to Prometheus. No site's name is in it."""

from collections.abc import Callable
from sqlite3 import Connection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fedfrag.deployment.coordinator import mail, roster
from fedfrag.pool.store import Store


class Metrics:
    def __init__(self, store: Store) -> None:
        self.registry = registry = CollectorRegistry()
        self.calls = Counter("fedfrag_calls", "Calls, by gRPC status.", ["method", "code"], registry=registry)
        self.seconds = Histogram("fedfrag_call_seconds", "Time to answer a call.", ["method"], registry=registry)
        self.bytes = Counter("fedfrag_message_bytes", "Flower messages' bytes.", ["direction"], registry=registry)
        self.predictions = Counter("fedfrag_predictions", "Images classified.", registry=registry)
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, measure: Callable[[Connection], int]) -> None:
            def read() -> float:
                with store.reading() as db:
                    return measure(db)

            Gauge(name, meaning, registry=registry).set_function(read)

        gauge("fedfrag_pool_version", "The pool's version.", lambda db: store.version())
        gauge("fedfrag_kits", "Kits that are not revoked.", lambda db: sum(bool(h.key) for h in roster.holders(db)))
        gauge("fedfrag_sites_joined", "Sites with members in the pool.", lambda db: len(store.sites()))
        gauge("fedfrag_sites_owing", "Sites that owe an answer.", lambda db: len(mail.owing_sites(db)))
