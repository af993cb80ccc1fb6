"""Guards against web pages, which can send requests to whatever their visitor's machine can reach.

`RequireOrigin` refuses a page on another origin. `RequireHost` refuses a page that has made itself
the same origin, by pointing its own name at this server (DNS rebinding).
"""

import re
import socket
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache, partial

from starlette.datastructures import Headers
from starlette.types import Scope

from endstop.contract.errors import BadRequest
from endstop.gateway.http.api_dialects import header
from endstop.gateway.options import GatewayOptions
from endstop.gateway.protocol.host_names import address_of, host_of, is_listed, is_loopback

_DEFAULT_PORT = re.compile(r":(80|443)$")


class Forbidden(BadRequest):
    status = 403


class RequireHost:
    """Checks `Host`, unless the server is reached from outside and has no `--allowed-hosts`."""

    def __init__(self, options: GatewayOptions) -> None:
        on_loopback = _resolves_to_loopback(options.host)
        self._checks = on_loopback or bool(options.allowed_hosts)
        listed = tuple(filter(None, (*options.allowed_hosts, options.host.lower())))
        self._admits = lru_cache(64)(partial(_is_ours, listed, on_loopback))

    def __call__(self, scope: Scope) -> None:
        if self._checks and not self._admits(header(scope, b"host")):
            message = "This server doesn't answer to the name in Host. Add it to --allowed-hosts."
            raise Forbidden(message, code="host_not_allowed")


@dataclass(frozen=True)
class RequireOrigin:
    """CORS alone only hides the reply: a form or a `text/plain` POST would still be served."""

    origins: Collection[str]

    def __call__(self, scope: Scope) -> None:
        if not self._admits(scope):
            message = "A page on another origin can't use this server. Add it to --allowed-origins."
            raise Forbidden(message, code="origin_not_allowed")

    def _admits(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if "*" in self.origins or origin in self.origins or site == "same-origin":
            return True
        if origin is None:
            # The request is from a program, a typed address or a followed link.
            is_link = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
            return site in (None, "none") or is_link
        if site is not None:
            return False
        # Over plain HTTP to any host but loopback, a browser sends no Sec-Fetch-Site. A page on
        # another origin can add neither of the x- headers, since its preflight would be refused.
        hosts = (headers.get("host", ""), headers.get("x-forwarded-host", "").partition(",")[0])
        theirs = _without_default_port(origin.partition("://")[2])
        is_ours = bool(theirs) and theirs in map(_without_default_port, hosts)
        return is_ours or "x-endstop-page" in headers


def _is_ours(listed: Collection[str], on_loopback: bool, authority: bytes) -> bool:
    if not authority or "*" in listed:  # Every browser sends a Host.
        return True
    if not (host := host_of(authority.decode("latin-1"))):
        return False
    # Probes and scrapes ask for a pod by its address, and only a name can be rebound.
    is_own_address = not on_loopback and address_of(host) is not None
    return is_own_address or is_loopback(host) or is_listed(host, listed)


def _resolves_to_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", None)
    except OSError:  # On Ray, the host may be a name that only the proxy's node knows.
        return False
    return all(is_loopback(str(address[0])) for *_, address in found)


def _without_default_port(authority: str) -> str:
    return _DEFAULT_PORT.sub("", authority.strip().lower())
