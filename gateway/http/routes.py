"""The routes, each with its handler and the types of its request and reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any, Literal
from urllib.parse import parse_qsl

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.routing import compile_path

from endstop.contract.errors import Unavailable
from endstop.contract.events import Health
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.generate.replies import Reply
from endstop.gateway.http.api_dialects import OPENAI, RESPONSES, ApiDialect
from endstop.gateway.http.encoding import encoded_ahead
from endstop.gateway.http.exchange import Exchange, Handler
from endstop.gateway.protocol import reply_bodies as replies
from endstop.gateway.protocol.field_types import Body
from endstop.gateway.protocol.offloading import offload, request_bytes
from endstop.gateway.protocol.parsing import B, parse_body, parse_json
from endstop.gateway.protocol.reply_bodies import Json
from endstop.gateway.protocol.request_bodies import DetokenizeBody, GrammarBody, TokenizeBody
from endstop.gateway.protocol.unknown_fields import MOST_NAMES, header_of, ignored_header
from endstop.gateway.responses.events import numbered, replayed
from endstop.gateway.responses.reader import first_to_replay
from endstop.gateway.responses.service import Responses

_IGNORED = "x-endstop-ignored"
_FETCH_FIELDS = ("stream", "starting_after")


@dataclass(frozen=True)
class Route:
    handler: Handler
    method: Literal["GET", "POST", "DELETE"]
    path: str
    summary: str
    reply: Any
    body: type[Body] | None = None
    chunk: Any = None
    """The type of each server-sent event's data, if the route can stream."""
    dialect: ApiDialect = OPENAI
    probe: bool = False
    """A health check, a scrape or a page needs no key, and is logged at the debug level."""

    @cached_property
    def name(self) -> str:
        """The path, without the types of its parameters."""
        return compile_path(self.path)[1]


def routes(
    pipeline: Pipeline[Any],
    state: Callable[[], Awaitable[Health]],
    scrape: Callable[[], Awaitable[bytes]],
) -> list[Route]:
    chat_body, completion_body = pipeline.encoder.chat_body, pipeline.encoder.completion_body
    responses, served = Responses(pipeline), list[Route]()

    def route(*fields: Any, **options: Any) -> Callable[[Handler], None]:
        return lambda handler: served.append(Route(handler, *fields, **options))

    chat_types = replies.ChatCompletion, chat_body, replies.ChatCompletionChunk
    completion_types = replies.Completion, completion_body, replies.Completion

    @route("POST", "/v1/chat/completions", "Reply to a conversation", *chat_types)
    async def chat(exchange: Exchange) -> None:
        await _send(pipeline.chat(await _body(chat_body, exchange)), exchange)

    @route("POST", "/v1/completions", "Continue one or more prompts", *completion_types)
    async def complete(exchange: Exchange) -> None:
        await _send(pipeline.complete(await _body(completion_body, exchange)), exchange)

    summary = "Reply to a conversation, in the shape of OpenAI's Responses API"

    @route("POST", "/v1/responses", summary, Json, responses.body, Json, RESPONSES)
    async def respond(exchange: Exchange) -> None:
        body = await _body(responses.body, exchange)
        await _send(responses.create(body, exchange.api_key), exchange)

    summary = "Fetch a stored response, or with `stream=true` its events"

    @route("GET", "/v1/responses/{id:path}", summary, Json, dialect=RESPONSES)
    async def fetch(exchange: Exchange) -> None:
        query = dict(parse_qsl(exchange.scope["query_string"].decode("latin-1")))
        _add_ignored(islice((n for n in query if n not in _FETCH_FIELDS), MOST_NAMES), exchange)
        first, response_id = first_to_replay(query), exchange.scope["path_params"]["id"]
        response, stream = await responses.fetch(response_id, exchange.api_key)
        if first is None:
            await exchange.send_json(response)
        else:
            events = numbered(islice(replayed(response, stream), first, None), count(first))
            await exchange.send_events(_yielding(events))

    @route("DELETE", "/v1/responses/{id:path}", "Delete one", Json, dialect=RESPONSES)
    async def delete(exchange: Exchange) -> None:
        response_id = exchange.scope["path_params"]["id"]
        await exchange.send_json(await responses.delete(response_id, exchange.api_key))

    @route("POST", "/v1/grammars", "Check and warm a constraint", Json, GrammarBody)
    async def grammars(exchange: Exchange) -> None:
        exchange.grammar, explanation = await pipeline.explain(await _body(GrammarBody, exchange))
        await exchange.send_json(explanation)

    @route("POST", "/tokenize", "Text to ids", replies.Tokenized, TokenizeBody)
    async def tokenize(exchange: Exchange) -> None:
        body = await _body(TokenizeBody, exchange)
        await exchange.send_json(await pipeline.tokenize(body), in_pieces=True)

    @route("POST", "/detokenize", "Ids to text", replies.Detokenized, DetokenizeBody)
    async def detokenize(exchange: Exchange) -> None:
        await exchange.send_json(await pipeline.detokenize(await _body(DetokenizeBody, exchange)))

    @route("GET", "/v1/models", "List the model's names", replies.ModelList)
    async def models(exchange: Exchange) -> None:
        await exchange.send_json(pipeline.models.listing())

    @route("GET", "/v1/models/{model:path}", "Describe a model", replies.ModelCard)
    async def model(exchange: Exchange) -> None:
        await exchange.send_json(pipeline.models.card(exchange.scope["path_params"]["model"]))

    @route("GET", "/health", "Whether the process lives", replies.Status, probe=True)
    async def health(exchange: Exchange) -> None:
        if not (await state()).alive:
            raise Unavailable("The worker has stopped.")
        await exchange.send_json({"status": "ok"})

    @route("GET", "/ready", "Whether a worker can generate", replies.Status, probe=True)
    async def ready(exchange: Exchange) -> None:
        if not (await state()).ready:
            raise Unavailable("No worker is ready to generate.")
        await exchange.send_json({"status": "ok"})

    @route("GET", "/metrics", "Prometheus metrics", str, probe=True)
    async def metrics(exchange: Exchange) -> None:
        await exchange.send([await scrape()], CONTENT_TYPE_PLAIN_0_0_4)

    return served


async def _body(kind: type[B], exchange: Exchange) -> B:
    def read() -> B:
        body = parse_body(kind, fields := parse_json(exchange.body, holds="request"))
        if ignored := ignored_header(body, fields):
            exchange.headers[_IGNORED] = ignored
        return body

    request_bytes.set(len(exchange.body))
    return await offload(read)


async def _send(preparing: Awaitable[Reply], exchange: Exchange) -> None:
    """Sends the reply of any API that generates, whole or as a stream."""
    with exchange.dialect.with_own_params():
        reply = await preparing
        generation, request = reply.generation, reply.generation.requests[0]
        exchange.grammar, exchange.usage = generation.grammar, generation.usage
        _add_ignored(generation.ignored, exchange)
        if generation.stream_options:
            async with reply.stream() as chunks:
                on_error = reply.writer.error_chunks
                await exchange.send_events(chunks, reply.held, request.score_prompt, on_error)
        elif request.logprobs is None:
            await exchange.send_json(await reply.whole())
        else:
            # Logprobs take ten times the memory as objects, so each choice is encoded as it ends.
            await exchange.send_json(await reply.whole(encoded_ahead), in_pieces=True)


def _add_ignored(names: Iterable[str], exchange: Exchange) -> None:
    if more := header_of(names):
        exchange.headers[_IGNORED] = ", ".join(filter(None, (exchange.headers.get(_IGNORED), more)))


async def _yielding(events: Iterable[Json]) -> AsyncIterator[Json]:
    for event in events:
        yield event
        await asyncio.sleep(0)  # A write to a fast reader never yields to the event loop.
