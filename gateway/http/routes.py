"""The routes, each with its handler and the types of its request and reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal
from urllib.parse import parse_qsl

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.routing import compile_path

from endstop.contract.errors import Unavailable
from endstop.contract.events import Health
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.generate.replies import Reply
from endstop.gateway.http.admission import Handler
from endstop.gateway.http.auth import bearer_key
from endstop.gateway.http.encoding import encoded_ahead
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.protocol import reply_bodies, request_bodies
from endstop.gateway.protocol.field_types import Body
from endstop.gateway.protocol.offloading import offload, request_bytes
from endstop.gateway.protocol.parsing import B, parse_body, parse_json
from endstop.gateway.protocol.unknown_fields import MOST_NAMES, header_of, ignored_header
from endstop.gateway.responses.events import replayed
from endstop.gateway.responses.reader import first_to_replay, with_responses_field_names
from endstop.gateway.responses.service import Responses

_IGNORED = "x-endstop-ignored"
_FETCH_FIELDS = ("stream", "starting_after")


@dataclass(frozen=True)
class Route:
    path: str
    summary: str
    handler: Handler
    reply: Any
    body: type[Body] | None = None
    chunk: Any = None
    """What each server-sent event holds, if the route can stream."""
    probe: bool = False
    """A health check or a scrape. It needs no key, and is logged only at the debug level."""
    deletes: bool = False

    @property
    def name(self) -> str:
        """The path, without the types of its parameters."""
        return compile_path(self.path)[1]

    @property
    def method(self) -> Literal["GET", "POST", "DELETE"]:
        return "POST" if self.body else "DELETE" if self.deletes else "GET"


def routes(
    pipeline: Pipeline[Any],
    state: Callable[[], Awaitable[Health]],
    scrape: Callable[[], Awaitable[bytes]],
) -> list[Route]:
    chat_body, completion_body = pipeline.encoder.chat_body, pipeline.encoder.completion_body
    responses = Responses(pipeline)

    async def chat(exchange: Exchange) -> None:
        body = await _body(chat_body, exchange)
        await _send(await pipeline.chat(body), body, exchange)

    async def complete(exchange: Exchange) -> None:
        body = await _body(completion_body, exchange)
        await _send(await pipeline.complete(body), body, exchange)

    async def grammars(exchange: Exchange) -> None:
        body = await _body(request_bodies.GrammarBody, exchange)
        exchange.grammar, explanation = await pipeline.explain(body)
        await exchange.send_json(explanation)

    async def respond(exchange: Exchange) -> None:
        body = await _body(responses.body, exchange)
        with with_responses_field_names():
            response = await responses.create(body, bearer_key(exchange.scope))
            _note(reply := response.reply, body, exchange)
            if body.stream:
                async with reply.stream() as chunks, aclosing(response.events(chunks)) as events:
                    await exchange.send_named_events(events, response.held, response.failure)
            else:
                whole = await response.whole()
                await exchange.send_json(whole, in_pieces=reply.requests[0].logprobs is not None)

    async def fetch(exchange: Exchange) -> None:
        scope = exchange.scope
        query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        if ignored := header_of(islice((n for n in query if n not in _FETCH_FIELDS), MOST_NAMES)):
            exchange.headers[_IGNORED] = ignored
        first = first_to_replay(query)
        response, stream = await responses.fetch(scope["path_params"]["id"], bearer_key(scope))
        if first is None:
            await exchange.send_json(response)
        else:
            events = _yielding(islice(replayed(response, stream), first, None))
            await exchange.send_named_events(events, held=False, first_number=first)

    async def delete(exchange: Exchange) -> None:
        scope = exchange.scope
        await exchange.send_json(
            await responses.delete(scope["path_params"]["id"], bearer_key(scope))
        )

    async def tokenize(exchange: Exchange) -> None:
        body = await _body(request_bodies.TokenizeBody, exchange)
        await exchange.send_json(await pipeline.tokenize(body), in_pieces=True)

    async def detokenize(exchange: Exchange) -> None:
        await exchange.send_json(
            await pipeline.detokenize(await _body(request_bodies.DetokenizeBody, exchange))
        )

    async def models(exchange: Exchange) -> None:
        await exchange.send_json(pipeline.models.listing())

    async def model(exchange: Exchange) -> None:
        await exchange.send_json(pipeline.models.card(exchange.scope["path_params"]["model"]))

    async def health(exchange: Exchange) -> None:
        if not (await state()).alive:
            raise Unavailable("The worker has stopped.")
        await exchange.send_json({"status": "ok"})

    async def ready(exchange: Exchange) -> None:
        if not (await state()).ready:
            raise Unavailable("No worker is ready to generate.")
        await exchange.send_json({"status": "ok"})

    async def metrics(exchange: Exchange) -> None:
        await exchange.send_bytes(await scrape(), CONTENT_TYPE_PLAIN_0_0_4)

    return [
        Route(
            "/v1/chat/completions",
            "Reply to a conversation",
            chat,
            reply_bodies.ChatCompletion,
            chat_body,
            reply_bodies.ChatCompletionChunk,
        ),
        Route(
            "/v1/completions",
            "Continue one or more prompts",
            complete,
            reply_bodies.Completion,
            completion_body,
            reply_bodies.Completion,
        ),
        Route(
            "/v1/responses",
            "Reply to a conversation, in the shape of OpenAI's Responses API",
            respond,
            dict[str, Any],
            responses.body,
            dict[str, Any],
        ),
        Route(
            "/v1/responses/{id:path}",
            "Fetch a stored response, or with `stream=true` its events",
            fetch,
            dict[str, Any],
        ),
        Route("/v1/responses/{id:path}", "Delete one", delete, dict[str, Any], deletes=True),
        Route(
            "/v1/grammars",
            "Check and warm a constraint",
            grammars,
            dict[str, Any],
            request_bodies.GrammarBody,
        ),
        Route(
            "/tokenize",
            "Text to ids",
            tokenize,
            reply_bodies.Tokenized,
            request_bodies.TokenizeBody,
        ),
        Route(
            "/detokenize",
            "Ids to text",
            detokenize,
            reply_bodies.Detokenized,
            request_bodies.DetokenizeBody,
        ),
        Route("/v1/models", "List the model's names", models, reply_bodies.ModelList),
        Route("/v1/models/{model:path}", "Describe a model", model, reply_bodies.ModelCard),
        Route("/health", "Whether the process lives", health, reply_bodies.Status, probe=True),
        Route("/ready", "Whether a worker can generate", ready, reply_bodies.Status, probe=True),
        Route("/metrics", "Prometheus metrics", metrics, str, probe=True),
    ]


def _note(reply: Reply, body: request_bodies.ConstraintBody, exchange: Exchange) -> None:
    exchange.grammar, exchange.usage = reply.grammar, reply.usage
    ignored = list(reply.ignored)
    if body.structured_outputs.source is not None and not (
        reply.grammar and reply.grammar.plan.quotes
    ):
        ignored.append("structured_outputs.source")
    if ignored:
        names = (exchange.headers.get(_IGNORED), header_of(ignored))
        exchange.headers[_IGNORED] = ", ".join(filter(None, names))


async def _send(reply: Reply, body: request_bodies.ConstraintBody, exchange: Exchange) -> None:
    _note(reply, body, exchange)
    if reply.stream_options:
        async with reply.stream() as chunks:
            await exchange.send_events(chunks, reply.held, reply.requests[0].score_prompt)
    elif reply.requests[0].logprobs is None:
        await exchange.send_json(await reply.whole())
    else:
        # As objects, logprobs take ten times the memory. So each choice is encoded as it ends.
        await exchange.send_json(await reply.whole(encoded_ahead), in_pieces=True)


async def _yielding(events: Iterable[dict[str, Any]]) -> AsyncIterator[dict[str, Any]]:
    for event in events:
        yield event
        await asyncio.sleep(0)  # A write to a quick reader never waits by itself.


async def _body(kind: type[B], exchange: Exchange) -> B:
    def read() -> B:
        body = parse_body(kind, fields := parse_json(exchange.body, holds="request"))
        if ignored := ignored_header(body, fields):
            exchange.headers[_IGNORED] = ignored
        return body

    request_bytes.set(len(exchange.body))
    return await offload(read)
