"""The HTTP proxy, if any, between a site and its server."""

import base64
from typing import NamedTuple, Self
from urllib import request
from urllib.parse import unquote, urlsplit

from fedfrag.deployment.addresses import Address
from fedfrag.errors import FedfragError


class Proxy(NamedTuple):
    address: Address
    headers: dict[str, str]

    @classmethod
    def towards(cls, server: Address) -> Self | None:
        """From HTTPS_PROXY and NO_PROXY in either case, or else the system's settings on Windows and macOS."""
        url = request.getproxies().get("https")
        if not url or request.proxy_bypass(str(server)):
            return None
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme != "http" or not parts.hostname:
                raise ValueError
            address = Address(parts.hostname, parts.port or 80)
        except ValueError:
            # Not quoted, as it may hold a password.
            raise FedfragError(
                "HTTPS_PROXY is not an HTTP proxy's address. Write http://USER:PASSWORD@HOST:PORT, "
                "with any / ? # in the password as %2F %3F %23."
            ) from None
        if parts.username is None:
            return cls(address, {})
        secret = base64.b64encode(f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()).decode()
        return cls(address, {"Proxy-Authorization": f"Basic {secret}"})
