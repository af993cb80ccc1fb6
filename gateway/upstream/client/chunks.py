"""Parses an upstream's server-sent events into chunks."""

import json
import math
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import orjson

from endstop.contract.errors import BadGateway
from endstop.contract.events import LOWEST_LOGPROB, Logprob
from endstop.gateway.upstream.client.errors import ToolCallIntercepted, error_for

_LONGEST_EVENT = 16 * 1024 * 1024
# vLLM's `repetition_detection` cuts a reply short, as its budget does.
_FINISH_REASONS = {None: None, "stop": "stop", "length": "length", "repetition": "length"}


@dataclass(slots=True)
class TokenCounts:
    completion: int
    prompt: int
    cached: int


@dataclass(slots=True)
class UpstreamChunk:
    """One choice's part of an event. An event with no choices gives a chunk with only `usage`."""

    index: int | None
    usage: TokenCounts | None
    text: str = ""
    reasoning: str = ""
    logprobs: tuple[Logprob, ...] = ()
    finish: str | None = None
    stop_reason: object = None


ChunkStream = AsyncGenerator[UpstreamChunk, None]


class EventStream:
    """Parses server-sent events from bytes that may be split anywhere."""

    def __init__(self) -> None:
        self._rest = b""
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, data: bytes) -> Iterator[UpstreamChunk]:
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


def _read(event: dict[str, Any]) -> list[UpstreamChunk]:
    if "error" in event or event.get("object") == "error":
        said = event.get("error", event)
        code = said.get("code") if isinstance(said, dict) else None
        raise error_for(code if isinstance(code, int) else None, event)
    usage = None
    if counts := event.get("usage"):
        cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens")
        usage = TokenCounts(
            int(counts["completion_tokens"]), int(counts["prompt_tokens"]), int(cached or 0)
        )
    elif timings := event.get("timings"):  # llama.cpp's
        cached = int(timings.get("cache_n", 0))
        usage = TokenCounts(int(timings["predicted_n"]), int(timings["prompt_n"]) + cached, cached)
    return [_chunk(choice, usage) for choice in event["choices"]] or [UpstreamChunk(None, usage)]


def _chunk(choice: dict[str, Any], usage: TokenCounts | None) -> UpstreamChunk:
    delta = choice.get("delta") or {}
    text = delta.get("content") or choice.get("text") or ""
    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
    (text + reasoning).encode()  # This raises on a non-string or a lone surrogate.
    if (finish := choice.get("finish_reason")) == "tool_calls" or delta.get("tool_calls"):
        raise ToolCallIntercepted
    if finish not in _FINISH_REASONS:
        raise BadGateway(f"The upstream gave the unexpected finish_reason {str(finish)[:40]!r}.")
    return UpstreamChunk(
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
