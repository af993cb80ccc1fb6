"""Send chat requests to an OpenAI-compatible server, and time and validate the replies."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import httpx
import jsonschema

from loadtest.workloads import Body


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    first_text_seconds: float
    finish_reason: str | None


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    """In the order of the requests."""
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return sum(reply.tokens for reply in self.replies) / self.seconds


class ServerError(Exception):
    pass


def is_valid_document(body: Body, reply: Reply) -> bool:
    """Whether the model itself finished a document that obeys the request's schema."""
    try:
        schema = body["response_format"]["json_schema"]["schema"]
        jsonschema.validate(json.loads(reply.text), schema)
    except (json.JSONDecodeError, jsonschema.ValidationError):
        return False
    return reply.finish_reason == "stop"


async def _ask(client: httpx.AsyncClient, body: Body, stream: bool) -> Reply:
    if stream:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    text, tokens, first, reason = "", 0, None, None
    async with client.stream("POST", "v1/chat/completions", json=body) as response:
        if response.is_error:
            await response.aread()
            raise ServerError(f"{response.url} answered {response.status_code}: {response.text}")
        async for line in response.aiter_lines():
            if stream and not line.startswith("data: {"):
                continue
            message = json.loads(line.removeprefix("data: "))
            if "error" in message:
                raise ServerError(f"{response.url} failed in a stream: {message['error']}")
            tokens = (message.get("usage") or {}).get("completion_tokens", tokens)
            for choice in message["choices"]:
                text += choice["delta" if stream else "message"].get("content") or ""
                reason = choice.get("finish_reason") or reason
            if text and first is None:
                first = time.perf_counter()
    return Reply(text, tokens, (first or time.perf_counter()) - started, reason)


async def _drive(url: str, bodies: Sequence[Body], clients: int, stream: bool) -> Run:
    key = os.environ.get("OPENAI_API_KEY")
    async with httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1"),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        limits=httpx.Limits(max_connections=clients, max_keepalive_connections=clients),
        timeout=300,
    ) as client:
        model = (await client.get("v1/models")).raise_for_status().json()["data"][0]["id"]
        turns = asyncio.Semaphore(clients)

        async def ask(body: Body) -> Reply:
            async with turns:
                return await _ask(client, body | {"model": model}, stream)

        started = time.perf_counter()
        replies = await asyncio.gather(*map(ask, bodies))
        return Run(replies, time.perf_counter() - started)


def drive(url: str, bodies: Sequence[Body], clients: int, stream: bool = True) -> Run:
    """Send every request, `clients` at a time. A failure ends the measurement."""
    try:
        return asyncio.run(_drive(url, bodies, clients, stream))
    except (ServerError, httpx.HTTPError) as error:
        raise SystemExit(f"error: {url}: {error or type(error).__name__}") from error
