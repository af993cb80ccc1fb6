"""Parses host names, and matches them against loopback or a list such as `--allowed-hosts`."""

import ipaddress
import re
from collections.abc import Collection
from contextlib import suppress

from endstop.gateway.option_types import HOST

_AUTHORITY = re.compile(rf"({HOST})(:[0-9]{{0,5}})?")


def host_of(authority: str) -> str | None:
    """The host in HOST or HOST:PORT, with no trailing dot. None if the text is anything else."""
    match = _AUTHORITY.fullmatch(authority.lower()) if authority.isascii() else None
    return match and match[1].removesuffix(".")


def is_listed(host: str, listed: Collection[str]) -> bool:
    """In the list, `*` is any host, and `*.example.com` is any host under that domain."""
    return any(host.endswith(each[1:]) if each[0] == "*" else host == each for each in listed)


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]"))
    return None


def is_loopback(host: str) -> bool:
    if address := address_of(host):
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost" or host.endswith(".localhost")
