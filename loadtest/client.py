"""Send chat requests to an OpenAI-compatible server, and time the replies."""

import asyncio
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, cycle
from random import Random
from time import perf_counter
from typing import Any

import httpx
from httpx_sse import EventSource

from loadtest.workloads import Body


@dataclass
class TimedReply:
    text: str = ""
    """The reply's content, or its tool call's arguments."""
    tokens: int = 0
    prompt_tokens: int = 0
    started: float = field(default_factory=perf_counter)
    arrivals: list[float] = field(default_factory=list)
    """Seconds from the request to each chunk that had text."""
    sizes: list[int] = field(default_factory=list)
    """The number of characters in each of those chunks."""
    empty_chunks: int = 0
    finish_reason: str | None = None
    closed_early: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Run:
    replies: list[TimedReply]
    """The replies are in the order of the requests."""
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return sum(reply.tokens for reply in self.replies) / self.seconds


def connection(url: str) -> dict[str, Any]:
    """The arguments of an httpx client, with OPENAI_API_KEY if that is set."""
    key = os.environ.get("OPENAI_API_KEY")
    return {
        "base_url": url.rstrip("/").removesuffix("/v1"),
        "headers": {"Authorization": f"Bearer {key}"} if key else {},
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=None),
        "timeout": 600,
    }


def _read(reply: TimedReply, message: dict[str, Any], seconds: float) -> None:
    if "error" in message:
        reply.error = json.dumps(message["error"])
        return
    usage = message.get("usage") or {}
    reply.tokens = usage.get("completion_tokens", reply.tokens)
    reply.prompt_tokens = usage.get("prompt_tokens", reply.prompt_tokens)
    for choice in message["choices"][:1]:
        part = choice.get("delta") or choice.get("message") or {}
        calls = [call.get("function") or {} for call in part.get("tool_calls") or ()]
        text = "".join(call.get("arguments") or "" for call in calls) or part.get("content") or ""
        reasoning = part.get("reasoning") or part.get("reasoning_content")
        if text or reasoning or calls:
            reply.text += text
            reply.arrivals.append(seconds)
            reply.sizes.append(len(text or reasoning or ""))
        elif not (part.get("role") or choice.get("finish_reason")):
            reply.empty_chunks += 1
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        reply.closed_early |= bool(choice.get("closed_early"))


async def _ask(client: httpx.AsyncClient, body: Body, stream: bool) -> TimedReply:
    reply = TimedReply()
    if stream:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        async with client.stream("POST", "v1/chat/completions", json=body) as response:
            if response.is_error:
                reply.error = f"{response.status_code} {(await response.aread()).decode()}"
            elif stream:
                async for event in EventSource(response).aiter_sse():
                    if "{" in event.data:
                        _read(reply, event.json(), perf_counter() - reply.started)
            else:
                _read(reply, json.loads(await response.aread()), perf_counter() - reply.started)
    except (httpx.HTTPError, ValueError, KeyError) as error:
        reply.error = repr(error)
    return reply


async def _measure(
    url: str,
    bodies: Sequence[Body],
    clients: int,
    rate: float | None,
    stream: bool,
    progress: Callable[[], object],
    models: Sequence[str],
) -> Run:
    async with httpx.AsyncClient(**connection(url)) as client:
        first = (await client.get("v1/models")).raise_for_status().json()["data"][0]["id"]
        turns, random = asyncio.Semaphore(clients), Random(0)
        delays = accumulate(random.expovariate(rate) if rate else 0 for _ in bodies)

        async def ask(body: Body, delay: float, model: str) -> TimedReply:
            await asyncio.sleep(delay)
            async with turns:
                reply = await _ask(client, body | {"model": model}, stream)
            progress()
            return reply

        started = perf_counter()
        replies = await asyncio.gather(*map(ask, bodies, delays, cycle(models or [first])))
        return Run(replies, perf_counter() - started)


def measure(
    url: str,
    bodies: Sequence[Body],
    clients: int,
    rate: float | None = None,
    stream: bool = True,
    progress: Callable[[], object] = lambda: None,
    models: Sequence[str] = (),
) -> Run:
    """Send every request, up to `clients` at a time. With a `rate`, arrivals are Poisson.

    Requests name the `models` in turn, or else the first that the server lists.
    """
    try:
        return asyncio.run(_measure(url, bodies, clients, rate, stream, progress, models))
    except (httpx.HTTPError, ValueError, LookupError) as error:
        raise SystemExit(f"error: can't list the models of {url}: {error!r}") from error


def drive(
    url: str, bodies: Sequence[Body], clients: int, stream: bool = True, models: Sequence[str] = ()
) -> Run:
    """Like `measure`, but exits if any request fails, since that would spoil the figure."""
    run = measure(url, bodies, clients, stream=stream, models=models)
    if error := next((reply.error for reply in run.replies if reply.error), None):
        raise SystemExit(f"error: {url}: {error}")
    return run
