"""What differs between APIs at the level of HTTP: the key, errors and the framing of a stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from starlette.types import Scope

from endstop.contract.errors import BadRequest, EndstopError
from endstop.gateway.messages.replies import AnthropicErrorReply, error_reply
from endstop.gateway.protocol.reply_bodies import ErrorReply, Json
from endstop.gateway.responses.reader import responses_param


@dataclass(frozen=True)
class ApiDialect:
    read_key: Callable[[Scope], bytes]
    """Returns the request's API key, which is empty if there is none."""
    key_usage: str
    """How to send a key, as a 401 shows it."""
    error_body: Callable[[EndstopError, str], Json]
    """Takes the error and the request's id."""
    error_type: Any = ErrorReply
    """The type of `error_body`'s result, for the OpenAPI document."""
    id_headers: tuple[str, ...] = ("x-request-id",)
    """The response headers that hold the request's id."""
    named_events: bool = False
    """Each server-sent event is named after its `type`, and the stream has no [DONE]."""
    ping: Json | None = None
    """The event that keeps a stream alive. With None, a comment does."""
    own_param: Callable[[str], str] = str
    """Maps a field's path in the pipeline's request body to its path in this API's."""

    @contextmanager
    def with_own_params(self) -> Iterator[None]:
        """Makes a `BadRequest` from the pipeline name the field as the caller wrote it."""
        try:
            yield
        except BadRequest as error:
            if not error.param or (param := self.own_param(error.param)) == error.param:
                raise
            message = error.message.replace(error.param, param)
            raise type(error)(message, param, error.code) from None


def header(scope: Scope, wanted: bytes) -> bytes:
    return next((value for name, value in scope["headers"] if name == wanted), b"")


def _bearer_key(scope: Scope) -> bytes:
    scheme, _, key = header(scope, b"authorization").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _anthropic_key(scope: Scope) -> bytes:
    return header(scope, b"x-api-key").strip() or _bearer_key(scope)


OPENAI = ApiDialect(_bearer_key, "Authorization: Bearer KEY", lambda e, _: {"error": e.as_json()})
RESPONSES = replace(OPENAI, named_events=True, own_param=responses_param)
ANTHROPIC = ApiDialect(
    _anthropic_key,
    "x-api-key: KEY",
    error_reply,
    AnthropicErrorReply,
    id_headers=("x-request-id", "request-id"),
    named_events=True,
    ping={"type": "ping"},
)


def is_from_anthropic_client(scope: Scope) -> bool:
    return bool(header(scope, b"anthropic-version"))


def for_caller(dialect: ApiDialect, scope: Scope) -> ApiDialect:
    """A route's dialect, with Anthropic's keys and errors if one of its clients is calling."""
    if not is_from_anthropic_client(scope):
        return dialect
    return replace(
        ANTHROPIC, named_events=dialect.named_events, ping=dialect.ping, own_param=dialect.own_param
    )
