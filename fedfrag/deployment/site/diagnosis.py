"""Why a server can't be reached. To gRPC, a wrong password, a foreign certificate and a cut cable look alike."""

import http.client
import re
import socket
import ssl
from contextlib import closing
from typing import Literal, NamedTuple

from cryptography import x509
from cryptography.x509.oid import NameOID

from fedfrag.deployment import certificates
from fedfrag.deployment.kit import Kit
from fedfrag.deployment.site.proxies import Proxy
from fedfrag.errors import printable

_SECONDS = 10
_WRONG_DATES, _WRONG_NAME = (9, 10), (62, 64)  # OpenSSL's verification codes


class Problem(NamedTuple):
    """Waiting may cure an outage, and a failed lookup of a name that has worked. It won't cure the set-up."""

    kind: Literal["outage", "lookup", "set-up"]
    text: str


def diagnose(kit: Kit, proxy: Proxy | None) -> Problem:
    """Take the connection's steps one by one, and name the first that fails."""
    context = ssl.create_default_context(cadata=kit.authority)
    try:
        try:
            _handshake(kit, proxy, context)
        except ssl.SSLCertVerificationError as error:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            return Problem("set-up", _wrong_certificate(kit, error, _handshake(kit, proxy, context)))
    except socket.gaierror:
        name = f"The proxy's name {proxy.address.host}" if proxy else f"The server's name {kit.server.host}"
        way_out = (
            "Check HTTPS_PROXY" if proxy else "Check it with the coordinator, or set HTTPS_PROXY if you need a proxy"
        )
        return Problem("lookup", f"{name} can't be looked up. {way_out}.")
    except (OSError, http.client.HTTPException) as error:
        return _no_connection(kit, proxy, error)
    return Problem("outage", f"The server at {kit.server} answers, but dropped the call. Try again.")


class _NoProxy(OSError):
    pass


def _handshake(kit: Kit, proxy: Proxy | None, context: ssl.SSLContext) -> bytes:
    """The certificate at the far end. Nothing is sent through the connection."""
    context.set_alpn_protocols(["h2"])
    with closing(http.client.HTTPConnection(*(proxy.address if proxy else kit.server), timeout=_SECONDS)) as link:
        if proxy:
            link.set_tunnel(*kit.server, headers=proxy.headers)
        try:
            link.connect()
        except (ConnectionRefusedError, TimeoutError) as error:
            raise _NoProxy(error.errno, error.strerror or "timed out") if proxy and not link.sock else error from None
        with context.wrap_socket(link.sock, server_hostname=kit.server.host) as secured:
            return secured.getpeercert(binary_form=True) or b""


def _no_connection(kit: Kit, proxy: Proxy | None, error: Exception) -> Problem:
    cause = printable(getattr(error, "strerror", None) or str(error), 100)
    if proxy and isinstance(error, _NoProxy):
        return Problem("lookup", f"The proxy {proxy.address} can't be reached ({cause}). Check HTTPS_PROXY.")
    status = re.match(r"Tunnel connection failed: (\d+)", cause)
    if proxy and status and status[1] in ("401", "407"):
        wanted = "refused the name and password" if proxy.headers else "wants a name and password"
        return Problem(
            "set-up",
            f"The proxy {proxy.address} {wanted}. Set HTTPS_PROXY=http://USER:PASSWORD@{proxy.address} "
            f"(Basic authentication only).",
        )
    if proxy and status and status[1].startswith("4"):
        return Problem(
            "set-up",
            f"The proxy {proxy.address} forbids connections to {kit.server} ({status[1]}). "
            f"Have it allowed, or ask the coordinator for a kit with port 443.",
        )
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError):
        return Problem(
            "set-up",
            f"What answers at {kit.server} is no fedfrag server ({error.reason}). "
            f"Check the address with the coordinator, or have any TLS inspection of it turned off.",
        )
    route = f"through the proxy {proxy.address} " if proxy else ""
    advice = "" if proxy else ", and set HTTPS_PROXY if you need a proxy"
    return Problem(
        "outage",
        f"The server at {kit.server} can't be reached {route}({cause}). Check that it runs{advice}.",
    )


def _wrong_certificate(kit: Kit, error: ssl.SSLCertVerificationError, shown: bytes) -> str:
    certificate = x509.load_der_x509_certificate(shown)
    if certificates.is_issued_by(certificate, kit.issuer):
        if error.verify_code in _WRONG_DATES:
            today = f"{certificates.now():%Y-%m-%d}"
            return f"The server's certificate is not valid on {today}. Check this computer's clock, then the server's."
        cause = f"does not cover {kit.server.host}" if error.verify_code in _WRONG_NAME else "is not a server's"
        return f"The server's certificate {cause}. Ask the coordinator for a new kit with this address."
    issuers = [name.value for name in certificate.issuer.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)]
    if issuers == [certificates.ORGANIZATION]:
        return f"The server at {kit.server} serves another study. Ask the coordinator for the right kit."
    return (
        f'{kit.server} shows a certificate from "{printable(certificate.issuer.rfc4514_string(), 100)}", and not the '
        f"study's. That is TLS inspection, or another service. Have this address exempted from inspection."
    )
