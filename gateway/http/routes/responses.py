"""OpenAI's Responses API."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import count, islice
from typing import Any

from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.api_dialects import RESPONSES
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.http.routes.handling import add_ignored, read_body, read_query, send_reply
from endstop.gateway.http.routes.route import RouteList
from endstop.gateway.protocol.reply_bodies import Json
from endstop.gateway.protocol.unknown_fields import MOST_NAMES
from endstop.gateway.responses.events import numbered, replayed
from endstop.gateway.responses.input_items import IMAGE_URLS, LOGPROBS, PageQuery
from endstop.gateway.responses.reader import first_to_replay
from endstop.gateway.responses.service import Responses

_FETCH_FIELDS = ("stream", "starting_after")
_LIST_FIELDS = ("limit", "order", "after", "include", "include[]")


def response_routes(pipeline: Pipeline[Any]) -> RouteList:
    responses, served = Responses(pipeline), RouteList()
    summary = "Reply to a conversation, in the shape of OpenAI's Responses API"

    @served.add("POST", "/v1/responses", summary, Json, responses.body, Json, RESPONSES)
    async def respond(exchange: Exchange) -> None:
        body = await read_body(responses.body, exchange)
        await send_reply(responses.create(body, exchange.api_key), exchange)

    summary, count_body = "Count the input tokens of a request for a response", responses.count_body

    @served.add("POST", "/v1/responses/input_tokens", summary, Json, count_body, dialect=RESPONSES)
    async def input_tokens(exchange: Exchange) -> None:
        body = await read_body(count_body, exchange)
        with exchange.dialect.with_own_params():
            size = await responses.measure(body, exchange.api_key)
        add_ignored(size.ignored, exchange)
        await exchange.send_json({"object": "response.input_tokens", "input_tokens": size.tokens})

    summary = "Fetch a stored response, or with `stream=true` its events"

    @served.add("GET", "/v1/responses/{id}", summary, Json, dialect=RESPONSES)
    async def fetch(exchange: Exchange) -> None:
        query = {name: values[-1] for name, values in read_query(exchange, _FETCH_FIELDS).items()}
        first, response_id = first_to_replay(query), exchange.scope["path_params"]["id"]
        response, stream = await responses.fetch(response_id, exchange.api_key)
        if first is None:
            await exchange.send_json(response)
        else:
            events = numbered(islice(replayed(response, stream), first, None), count(first))
            await exchange.send_events(_yielding(events))

    @served.add("DELETE", "/v1/responses/{id}", "Delete one", Json, dialect=RESPONSES)
    async def delete(exchange: Exchange) -> None:
        response_id = exchange.scope["path_params"]["id"]
        await exchange.send_json(await responses.delete(response_id, exchange.api_key))

    summary = "List a stored response's input, with `limit`, `order`, `after` and `include`"

    @served.add("GET", "/v1/responses/{id}/input_items", summary, Json, dialect=RESPONSES)
    async def input_items(exchange: Exchange) -> None:
        query = PageQuery.read(read_query(exchange, _LIST_FIELDS))
        unknown = (each for each in query.include if each not in (IMAGE_URLS, LOGPROBS))
        add_ignored(islice(unknown, MOST_NAMES), exchange)
        response_id = exchange.scope["path_params"]["id"]
        page = await responses.input_items(response_id, exchange.api_key, query)
        await exchange.send_json(page, in_pieces=True)

    return served


async def _yielding(events: Iterable[Json]) -> AsyncIterator[Json]:
    for event in events:
        yield event
        await asyncio.sleep(0)  # A write to a fast reader never yields to the event loop.
