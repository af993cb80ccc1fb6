"""Translates an upstream's failures into the gateway's errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp

from endstop.contract.errors import (
    BadGateway,
    BadRequest,
    EndstopError,
    NotFound,
    Overloaded,
    TimedOut,
    TooLarge,
    Unavailable,
    Unsatisfied,
)
from endstop.gateway.prepare.long_texts import TOO_LONG

_FORWARDED_ERRORS: dict[object, type[EndstopError]] = {
    kind.status: kind for kind in (BadRequest, NotFound, TooLarge, Unsatisfied, Overloaded)
}
# Other servers have no codes for these errors. Match the start, as the rest may quote a request.
_OVERFLOW = re.compile(
    # vLLM's
    r"This model's maximum context length is"
    r"|'max_tokens' or 'max_completion_tokens' is too large"
    r"|max_\w*tokens=\d+ cannot be greater than max_model_len"
    r"|max_tokens must be at least 1, got (0|-)"  # We never ask for that. The prompt left no room.
    r"|The \w+ prompt \(length \d+\) .*longer than the maximum model length"
    # SGLang's. vLLM uses the first one too.
    r"|Input length \(\d+( tokens)?\) exceeds"
    r"|The input \(\d+ tokens\) is longer than the model's context length"
    r"|Requested token count exceeds the model's maximum context length"
    r"|Multimodal prompt is too long"
)
_NO_MODEL = re.compile(
    r"The model `.*` does not exist"  # vLLM's
    r"|Got LoRA adapter that has never been loaded"  # SGLang's
    r"|LoRA adapter '.*' was requested, but LoRA is not enabled"
    r"|model '.*' not found",  # llama.cpp's router's
    re.DOTALL,
)


class ToolCallIntercepted(BadGateway):
    """The upstream's own tool parser removed a call from the reply's text."""

    def __init__(self) -> None:
        super().__init__(
            "The upstream's own parser intercepted a tool call. Give the sidecar --tokenizer."
        )


@contextmanager
def translate_errors() -> Iterator[None]:
    """Turn transport and parsing errors into ours. No message reveals an upstream's address."""
    try:
        yield
    except TimeoutError:
        raise TimedOut("The upstream didn't answer in time (--upstream-timeout).") from None
    except aiohttp.ClientConnectorError:
        raise Unavailable("The upstream can't be reached.") from None
    except aiohttp.ClientError as error:
        raise BadGateway(f"The upstream broke off its reply ({type(error).__name__}).") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadGateway("The upstream sent something that isn't OpenAI's format.") from None


def error_for(status: object, fields: Any) -> EndstopError:
    said = fields.get("error", fields) if isinstance(fields, dict) else None
    said = said if isinstance(said, dict) else {"message": said}
    message, param, code = (
        value[:2000] if isinstance(value := said.get(name), str) else None
        for name in ("message", "param", "code")
    )
    if status in (401, 403):
        return BadGateway("The upstream refused the sidecar's key. Check --upstream-api-key.")
    if message and status in (400, 404):
        if said.get("type") == "exceed_context_size_error" or _OVERFLOW.match(message):
            # Clients look for these words, or for the code, to decide to shorten a prompt.
            if "maximum context length" not in message:
                message = f"The request is over this model's maximum context length: {message}"
            return BadRequest(message, param, TOO_LONG)
        if _NO_MODEL.match(message):
            return NotFound(message, "model", "model_not_found")
    if status in _FORWARDED_ERRORS and (message or status == 429):
        return _FORWARDED_ERRORS[status](message or "The upstream is overloaded.", param, code)
    kind = Unavailable if status == 503 else TimedOut if status == 504 else BadGateway
    cause = f": {message}" if message else "."
    return kind(f"The upstream failed{f' with status {status}' if status else ''}{cause}")
