"""Bearer keys, checked before anything else is done for a request."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from endstop.contract.errors import BadRequest
from endstop.gateway.http.admission import Admission
from endstop.gateway.http.exchange import Exchange, header


class Unauthorized(BadRequest):
    status = 401


class RequireKey:
    """ASGI middleware, so that every path needs a key unless it is in `open_paths`."""

    def __init__(
        self, app: ASGIApp, keys: Collection[str], open_paths: Collection[str], admission: Admission
    ) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]
        self._open_paths = open_paths
        self._admission = admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._admits(scope):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        error = Unauthorized(message, code="invalid_api_key")
        await self._admission.refuse(Exchange(scope, send), error)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"].removeprefix(scope.get("root_path", "")) in self._open_paths:
            return True
        given = _digest(bearer_key(scope))
        # Every digest is compared and all have one length, so timing reveals nothing of a key.
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return matches > 0


def bearer_key(scope: Scope) -> bytes:
    """Empty if the request has none."""
    scheme, _, key = header(scope, b"authorization").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
