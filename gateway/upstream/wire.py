"""Reads an upstream's replies: its events as chunks of text, and its failures as our errors."""

import asyncio
import json
import math
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import aiohttp
import orjson
from yarl import URL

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
from endstop.contract.events import LOWEST_LOGPROB, Logprob
from endstop.gateway.metrics.tracing import traceparent

_FORWARDED_ERRORS: dict[object, type[EndstopError]] = {
    kind.status: kind for kind in (BadRequest, NotFound, TooLarge, Unsatisfied, Overloaded)
}
_RETRIES = 2
_LONGEST_ERROR = 65_536
_LONGEST_EVENT = 16 * 1024 * 1024
# vLLM's `repetition_detection` cuts a reply short, as its budget does.
_FINISH_REASONS = {None: None, "stop": "stop", "length": "length", "repetition": "length"}
# Only Endstop has codes for these. The words must begin the message, which may quote a request.
_OVERFLOW = re.compile(
    # vLLM's
    r"This model's maximum context length is"
    r"|'max_tokens' or 'max_completion_tokens' is too large"
    r"|max_\w*tokens=\d+ cannot be greater than max_model_len"
    r"|max_tokens must be at least 1, got (0|-)"  # We never ask for that. The prompt left no room.
    r"|The \w+ prompt \(length \d+\) .*longer than the maximum model length"
    # SGLang's, and the first is vLLM's too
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
    """The upstream's own parser read a call out of the reply."""

    def __init__(self) -> None:
        super().__init__(
            "The upstream's own parser took a tool call. Give the sidecar --tokenizer."
        )


@dataclass(slots=True)
class TokenCounts:
    completion: int
    prompt: int
    cached: int


@dataclass(slots=True)
class Piece:
    """One choice's part of an event. An event with no choices gives a chunk with only `usage`."""

    index: int | None
    usage: TokenCounts | None
    text: str = ""
    reasoning: str = ""
    logprobs: tuple[Logprob, ...] = ()
    finish: str | None = None
    stop_reason: object = None


ChunkStream = AsyncGenerator[Piece, None]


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


class Client:
    """Only the URL decides where requests go: not a proxy variable, a redirect or a header."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.timeout = timeout
        self._base = base = URL(url.rstrip("/").removesuffix("/v1"))
        self.name = f"{base.host_port_subcomponent}{base.raw_path.rstrip('/')}"
        self.token_at = 0.0
        """When it last drew a token for any request, by the event loop's clock."""
        self._headers = {"Authorization": f"Bearer {key}"} if key and not base.user else {}

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # Below the 5 s after which vLLM's and llama.cpp's servers close an idle connection.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=5),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def call(self, path: str, body: dict[str, Any] | None, seconds: float) -> Any:
        with self._without_address(), translate_errors():
            async with asyncio.timeout(seconds), await self._send(path, body) as response:
                await _check(response)
                return json.loads(await response.read())

    async def stream(self, path: str, body: dict[str, Any]) -> ChunkStream:
        """Stream a reply. Raises `TimedOut` if any token takes longer than `timeout` to come.

        Comments and empty events don't restart that timer, and the consumer's time isn't counted.
        """
        clock, seconds = asyncio.get_running_loop().time, self.timeout
        with self._without_address(), translate_errors():
            async with asyncio.timeout(seconds):
                response = await self._send(path, body)
            async with response:
                async with asyncio.timeout(seconds):
                    await _check(response)
                if response.content_type != "text/event-stream":
                    raise BadGateway("The upstream's reply isn't a stream of events.")
                deadline, generated, events = clock() + seconds, 0, EventStream()
                while True:
                    async with asyncio.timeout_at(deadline):
                        data = await response.content.readany()
                    if not data:
                        return
                    for chunk in events.feed(data):
                        yield chunk
                        before, generated = (
                            generated,
                            chunk.usage.completion if chunk.usage else generated,
                        )
                        if chunk.text or chunk.reasoning or generated > before:
                            self.token_at = clock()
                            deadline = self.token_at + seconds

    @contextmanager
    def _without_address(self) -> Iterator[None]:
        """A failing upstream, or a proxy before it, may name the upstream.

        A refusal is left as it is: it quotes the caller, so a change would confirm a guess.
        """
        try:
            yield
        except (BadGateway, Unavailable, TimedOut) as error:
            host = re.escape(self._base.host_subcomponent or "")
            # A host such as `model` is also a word, so without a port it must look like a host.
            port = r"(:\d+)?" if "." in host or ":" in host else r":\d+"
            error.message = re.sub(rf"(?<![\w.-]){host}{port}(?!\w)", "UPSTREAM", error.message)
            raise

    async def _send(self, path: str, body: dict[str, Any] | None) -> aiohttp.ClientResponse:
        method, url = "GET" if body is None else "POST", self._base / path
        headers = {"traceparent": parent} if (parent := traceparent.get()) else {}
        send = partial(
            self._session.request, method, url, json=body, headers=headers, allow_redirects=False
        )
        # llama.cpp closes a connection after a stream without saying so, and we may have reused it.
        for _ in range(_RETRIES):
            with suppress(aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                return await send()
        return await send()


class EventStream:
    """Server-sent events, from bytes that may be cut anywhere."""

    def __init__(self) -> None:
        self._rest = b""
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, data: bytes) -> Iterator[Piece]:
        text = self._rest + (data.removeprefix(b"\n") if self._after_return else data)
        lines, self._after_return = text.splitlines(keepends=True), data.endswith(b"\r")
        self._rest = lines.pop() if lines and not text.endswith((b"\n", b"\r")) else b""
        if len(self._rest) > _LONGEST_EVENT:
            raise BadGateway("The upstream sent an event that is too long.")
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif line.isspace():
                event, self._data = b"".join(self._data).strip(), []
                yield from () if event in (b"", b"[DONE]") else _read(_parse(event))


def _parse(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return json.loads(data)  # A logprob may be -Infinity.


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    body, fields = b"", None
    async for part in response.content.iter_any():
        if len(body := body + part) > _LONGEST_ERROR:
            break
    with suppress(ValueError):
        fields = json.loads(body)
    raise _error(response.status, fields)


def _error(status: object, fields: Any) -> EndstopError:
    said = fields.get("error", fields) if isinstance(fields, dict) else None
    said = said if isinstance(said, dict) else {"message": said}
    message, param, code = (
        value[:2000] if isinstance(value := said.get(name), str) else None
        for name in ("message", "param", "code")
    )
    if status in (401, 403):
        return BadGateway("The upstream refused our key (--upstream-api-key).")
    if message and status in (400, 404):
        if said.get("type") == "exceed_context_size_error" or _OVERFLOW.match(message):
            return _overflow(message, param)
        if _NO_MODEL.match(message):
            return NotFound(message, "model", "model_not_found")
    if status in _FORWARDED_ERRORS and (message or status == 429):
        return _FORWARDED_ERRORS[status](message or "The upstream is overloaded.", param, code)
    kind = Unavailable if status == 503 else TimedOut if status == 504 else BadGateway
    cause = f": {message}" if message else "."
    return kind(f"The upstream failed{f' with status {status}' if status else ''}{cause}")


def _overflow(message: str, param: str | None) -> BadRequest:
    # Clients look for these words, or for the code, to decide to shorten a prompt.
    if "maximum context length" not in message:
        message = f"The request is over this model's maximum context length: {message}"
    return BadRequest(message, param, "context_length_exceeded")


def _read(event: dict[str, Any]) -> list[Piece]:
    if "error" in event or event.get("object") == "error":
        said = event.get("error", event)
        code = said.get("code") if isinstance(said, dict) else None
        raise _error(code if isinstance(code, int) else None, event)
    usage = None
    if counts := event.get("usage"):
        cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens")
        usage = TokenCounts(
            int(counts["completion_tokens"]), int(counts["prompt_tokens"]), int(cached or 0)
        )
    elif timings := event.get("timings"):  # llama.cpp's
        cached = int(timings.get("cache_n", 0))
        usage = TokenCounts(int(timings["predicted_n"]), int(timings["prompt_n"]) + cached, cached)
    return [_chunk(choice, usage) for choice in event["choices"]] or [Piece(None, usage)]


def _chunk(choice: dict[str, Any], usage: TokenCounts | None) -> Piece:
    delta = choice.get("delta") or {}
    text = delta.get("content") or choice.get("text") or ""
    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
    (text + reasoning).encode()  # Both must be text, with no lone surrogate.
    if (finish := choice.get("finish_reason")) == "tool_calls" or delta.get("tool_calls"):
        raise ToolCallIntercepted
    if finish not in _FINISH_REASONS:
        raise BadGateway(f"The upstream ended the reply with {str(finish)[:40]!r}.")
    return Piece(
        int(choice.get("index", 0)),
        usage,
        text,
        reasoning,
        _logprobs(scores) if (scores := choice.get("logprobs")) else (),
        _FINISH_REASONS[finish],
        choice.get("stop_reason") or choice.get("matched_stop"),
    )


def _logprobs(given: dict[str, Any]) -> tuple[Logprob, ...]:
    def finite(value: float | None) -> float:
        if value is None or not math.isfinite(value):
            return LOWEST_LOGPROB
        return max(value, LOWEST_LOGPROB)

    def pair(entry: dict[str, Any]) -> tuple[bytes, float]:
        return bytes(entry.get("bytes") or entry["token"].encode()), finite(entry["logprob"])

    if "content" in given:
        return tuple(
            Logprob(*pair(entry), tuple(map(pair, entry.get("top_logprobs") or ())))
            for entry in given["content"] or ()
        )
    columns = (given.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs"))
    return tuple(
        Logprob(
            token.encode(),
            finite(value),
            tuple((k.encode(), finite(v)) for k, v in (top or {}).items()),
        )
        for token, value, top in zip_longest(*columns)
    )
