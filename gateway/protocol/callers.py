"""Who is calling. Each API key is a tenant, and no cache is shared between tenants."""

from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import sha256


@dataclass(frozen=True)
class Caller:
    tenant: str = ""
    """A digest of the caller's API key, the same in every process. Empty if there is no key."""
    usage_label: str | None = None
    """The `key` label of the metrics that the caller may read."""
    reads_all_metrics: bool = False


ANYONE = Caller()

caller: ContextVar[Caller] = ContextVar("caller", default=ANYONE)
"""The caller of the request that the running task is serving."""


def scoped(name: str) -> str:
    """Hashes a name that the caller chose, such as a `cache_salt`, together with its tenant.

    The result has a fixed length, so an upstream can append a caller's text without a collision.
    """
    if not (tenant := caller.get().tenant):
        return name
    return sha256(f"{tenant}{name}".encode(errors="surrogatepass")).hexdigest()
