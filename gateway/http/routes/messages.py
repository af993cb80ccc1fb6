"""Anthropic's Messages API."""

from dataclasses import replace
from typing import Any

from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.api_dialects import ANTHROPIC, header
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.http.routes.handling import add_ignored, read_body, send_reply
from endstop.gateway.http.routes.route import RouteList
from endstop.gateway.messages.bodies import CountTokensBody, MessagesBody
from endstop.gateway.messages.reader import MessagesRequest
from endstop.gateway.messages.replies import MessageTokensCount, OutputMessage
from endstop.gateway.messages.service import MessagesService
from endstop.gateway.messages.transcript import BILLING_HEADER
from endstop.gateway.protocol.reply_bodies import Json

_BETA = "anthropic-beta"


def message_routes(pipeline: Pipeline[Any]) -> RouteList:
    messages, served = MessagesService(pipeline), RouteList()

    async def read(kind: type[CountTokensBody], exchange: Exchange) -> MessagesRequest:
        request = await messages.read(await read_body(kind, exchange))
        # Which field an error is about depends on how this request was translated.
        exchange.dialect = replace(exchange.dialect, own_param=request.own_param)
        if header(exchange.scope, _BETA.encode()):
            add_ignored([_BETA], exchange)
        if request.transcript.had_billing_line:
            add_ignored([BILLING_HEADER], exchange)
        return request

    summary = "Reply to a conversation, in the shape of Anthropic's Messages API"

    @served.add("POST", "/v1/messages", summary, OutputMessage, MessagesBody, Json, ANTHROPIC)
    async def create(exchange: Exchange) -> None:
        await send_reply(messages.create(await read(MessagesBody, exchange)), exchange)

    path, summary = "/v1/messages/count_tokens", "Count the tokens of a message's prompt"

    @served.add("POST", path, summary, MessageTokensCount, CountTokensBody, dialect=ANTHROPIC)
    async def count(exchange: Exchange) -> None:
        request = await read(CountTokensBody, exchange)
        with exchange.dialect.with_own_params():
            size = await messages.measure(request)
        add_ignored(map(request.own_param, size.ignored), exchange)
        await exchange.send_json({"input_tokens": size.tokens})

    return served
