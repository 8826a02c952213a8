"""The server's port, and the certificate that it shows there."""

import errno
import socket
from typing import Any

import grpc

from fedfrag.deployment import certificates
from fedfrag.deployment.addresses import Address
from fedfrag.deployment.coordinator import roster
from fedfrag.deployment.coordinator.deployment import Deployment
from fedfrag.errors import FedfragError, StorageError

_LOCAL = [Address(host, 0) for host in ("localhost", "127.0.0.1", "::1")]  # for health checks
_WAYS_OUT = {
    errno.EADDRINUSE: "Stop what listens there, or choose another port",
    errno.EACCES: "Ports below 1024 need a privilege; choose a higher one",
}


class ServerCertificate:
    """Made in memory, and anew whenever an address is invited or it is half spent. No restart is needed."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._covered: set[Address] = set()
        self._current: certificates.Identity | None = None

    def credentials(self) -> grpc.ServerCredentials:
        first = self._changed()
        assert first
        fetch: Any = self._before_handshake  # None keeps the last one, which gRPC's type stubs don't know
        return grpc.dynamic_ssl_server_credentials(first, fetch, require_client_authentication=True)

    def _before_handshake(self) -> grpc.ServerCertificateConfiguration | None:
        try:
            return self._changed()
        except StorageError:
            return None  # the call that follows reports it

    def _changed(self) -> grpc.ServerCertificateConfiguration | None:
        with self._deployment.store.reading() as db:
            wanted = {*roster.addresses(db), *_LOCAL}
        if self._current and wanted == self._covered and not certificates.is_half_spent(self._current.certificate):
            return None
        authority = self._deployment.authority
        self._current, self._covered = authority.server(sorted(wanted)), wanted
        pair = self._current.key_pem, certificates.pem(self._current.certificate)
        return grpc.ssl_server_certificate_configuration([pair], certificates.pem(authority.certificate))


def check_free(address: Address) -> None:
    """gRPC would settle for one of a name's addresses, and would not say why it has none."""
    try:
        for family, *_, place in socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM):
            try:
                socket.create_server(place[:2], family=family).close()
            except OSError as error:
                if error.errno in _WAYS_OUT:
                    raise
    except OSError as error:
        raise unusable(address, error) from error


def unusable(address: Address, error: Exception) -> FedfragError:
    way_out = _WAYS_OUT.get(getattr(error, "errno", 0), "Give an address of this machine")
    cause = (getattr(error, "strerror", None) or "it can't be bound").partition(" (")[0]
    return FedfragError(f"The server can't listen on {address}: {cause}. {way_out}.")
