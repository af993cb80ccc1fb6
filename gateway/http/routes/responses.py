"""OpenAI's Responses API."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import count, islice
from typing import Any
from urllib.parse import parse_qsl

from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.api_dialects import RESPONSES
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.http.routes.handling import add_ignored, read_body, send_reply
from endstop.gateway.http.routes.route import RouteList
from endstop.gateway.protocol.reply_bodies import Json
from endstop.gateway.protocol.unknown_fields import MOST_NAMES
from endstop.gateway.responses.events import numbered, replayed
from endstop.gateway.responses.reader import first_to_replay
from endstop.gateway.responses.service import Responses

_FETCH_FIELDS = ("stream", "starting_after")


def response_routes(pipeline: Pipeline[Any]) -> RouteList:
    responses, served = Responses(pipeline), RouteList()
    summary = "Reply to a conversation, in the shape of OpenAI's Responses API"

    @served.add("POST", "/v1/responses", summary, Json, responses.body, Json, RESPONSES)
    async def respond(exchange: Exchange) -> None:
        body = await read_body(responses.body, exchange)
        await send_reply(responses.create(body, exchange.api_key), exchange)

    summary = "Fetch a stored response, or with `stream=true` its events"

    @served.add("GET", "/v1/responses/{id:path}", summary, Json, dialect=RESPONSES)
    async def fetch(exchange: Exchange) -> None:
        query = dict(parse_qsl(exchange.scope["query_string"].decode("latin-1")))
        add_ignored(islice((n for n in query if n not in _FETCH_FIELDS), MOST_NAMES), exchange)
        first, response_id = first_to_replay(query), exchange.scope["path_params"]["id"]
        response, stream = await responses.fetch(response_id, exchange.api_key)
        if first is None:
            await exchange.send_json(response)
        else:
            events = numbered(islice(replayed(response, stream), first, None), count(first))
            await exchange.send_events(_yielding(events))

    @served.add("DELETE", "/v1/responses/{id:path}", "Delete one", Json, dialect=RESPONSES)
    async def delete(exchange: Exchange) -> None:
        response_id = exchange.scope["path_params"]["id"]
        await exchange.send_json(await responses.delete(response_id, exchange.api_key))

    return served


async def _yielding(events: Iterable[Json]) -> AsyncIterator[Json]:
    for event in events:
        yield event
        await asyncio.sleep(0)  # A write to a fast reader never yields to the event loop.
