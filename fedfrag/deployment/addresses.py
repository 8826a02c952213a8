"""HOST:PORT, as people write it."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from fedfrag.errors import FedfragError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(f"//{text.strip()}")
            host = (parts.hostname or "").rstrip(".").encode("idna").decode()
            if parts.port and "@" not in parts.netloc and not parts.path and re.fullmatch(r"[\w.:-]{1,253}", host):
                return cls(host, parts.port)
        except ValueError:
            pass
        raise FedfragError(f'"{text}" is not an address. Write HOST:PORT, as in 192.0.2.7:8470 or [2001:db8::7]:443.')

    @property
    def ip(self) -> IPv4Address | IPv6Address | None:
        try:
            return ip_address(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
