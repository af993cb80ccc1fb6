"""API keys, which are checked before a request's body is read."""

import hashlib
from collections.abc import Container
from dataclasses import replace

from starlette.types import Scope

from endstop.contract.errors import BadRequest
from endstop.gateway.http.api_dialects import ApiDialect
from endstop.gateway.http.exchange import CALLER, DIALECT, KEY_HOLDER, KeyHolder
from endstop.gateway.options import GatewayOptions
from endstop.gateway.protocol.callers import ANYONE, Caller

UNNAMED = "(unnamed)"


class Unauthorized(BadRequest):
    status = 401


class RequireKey:
    """Finds out who is calling. If the server has API keys, only `open_paths` need none."""

    def __init__(self, options: GatewayOptions, open_paths: Container[str]) -> None:
        self._holders = {
            (digest := _digest(key.encode())): KeyHolder(UNNAMED, digest.hex())
            for key in options.api_key
        }
        for name, _, key in (pair.partition("=") for pair in options.named_api_key):
            self._holders[_digest(key.encode())] = KeyHolder(name, name)
        self._callers = _callers(self._holders, options.metrics_api_key)
        self._open_paths = open_paths

    def __call__(self, scope: Scope) -> None:
        dialect: ApiDialect = scope[DIALECT]
        # Only a digest is looked up, so timing reveals nothing about a key.
        digest = _digest(dialect.read_key(scope))
        if self._holders and route_path(scope) not in self._open_paths:
            if digest not in self._holders:
                message = f"The API key is missing or wrong. Send it as `{dialect.key_usage}`."
                raise Unauthorized(message, code="invalid_api_key")
            scope[KEY_HOLDER] = self._holders[digest]
        scope[CALLER] = self._callers.get(digest, ANYONE)


def route_path(scope: Scope) -> str:
    """The request's path without `--root-path`."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path


def _callers(holders: dict[bytes, KeyHolder], metrics_key: str | None) -> dict[bytes, Caller]:
    # Unnamed keys share one label in the metrics, so if there are several, none may read it.
    shared = UNNAMED if sum(each.name == UNNAMED for each in holders.values()) > 1 else None
    callers = {
        digest: Caller(_digest(b"tenant" + digest).hex(), None if name == shared else name)
        for digest, (name, _) in holders.items()
    }
    if metrics_key:
        digest = _digest(metrics_key.encode())
        callers[digest] = replace(callers.get(digest, ANYONE), reads_all_metrics=True)
    return callers


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
