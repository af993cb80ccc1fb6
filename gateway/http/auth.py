"""Bearer keys, checked before anything else is done for a request."""

import hashlib

from starlette.types import ASGIApp, Receive, Scope, Send

from endstop.contract.errors import BadRequest
from endstop.gateway.http.admission import Admission
from endstop.gateway.http.exchange import KEY_HOLDER, Exchange, KeyHolder, header
from endstop.gateway.options import GatewayOptions

UNNAMED = "(unnamed)"


class Unauthorized(BadRequest):
    status = 401


class RequireKey:
    """ASGI middleware, so that every path needs a key unless it is in `open_paths`."""

    def __init__(
        self, app: ASGIApp, options: GatewayOptions, open_paths: set[str], admission: Admission
    ) -> None:
        self._app = app
        self._holders = {
            (digest := _digest(key.encode())): KeyHolder(UNNAMED, digest.hex())
            for key in options.api_key
        }
        for name, _, key in (pair.partition("=") for pair in options.named_api_key):
            self._holders[_digest(key.encode())] = KeyHolder(name, name)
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
        path, root = scope["path"], scope.get("root_path", "")
        if (
            path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path
        ) in self._open_paths:
            return True
        # Only a digest is looked up, so timing reveals nothing of a key.
        scope[KEY_HOLDER] = self._holders.get(_digest(bearer_key(scope)))
        return scope[KEY_HOLDER] is not None


def bearer_key(scope: Scope) -> bytes:
    """Empty if the request has none."""
    scheme, _, key = header(scope, b"authorization").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
