"""OpenAI's chat completions, completions and models."""

from typing import Any

from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.api_dialects import is_from_anthropic_client
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.http.routes.handling import read_body, read_query, send_reply
from endstop.gateway.http.routes.route import RouteList
from endstop.gateway.messages.replies import model_info, model_page
from endstop.gateway.protocol import reply_bodies as replies


def completion_routes(pipeline: Pipeline[Any]) -> RouteList:
    chat_body, completion_body = pipeline.encoder.chat_body, pipeline.encoder.completion_body
    served = RouteList()
    chat_types = replies.ChatCompletion, chat_body, replies.ChatCompletionChunk
    completion_types = replies.Completion, completion_body, replies.Completion

    @served.add("POST", "/v1/chat/completions", "Reply to a conversation", *chat_types)
    async def chat(exchange: Exchange) -> None:
        await send_reply(pipeline.chat(await read_body(chat_body, exchange)), exchange)

    @served.add("POST", "/v1/completions", "Continue one or more prompts", *completion_types)
    async def complete(exchange: Exchange) -> None:
        await send_reply(pipeline.complete(await read_body(completion_body, exchange)), exchange)

    @served.add("GET", "/v1/models", "List the model's names", replies.ModelList)
    async def models(exchange: Exchange) -> None:
        listing = pipeline.models.listing()
        if is_from_anthropic_client(exchange.scope):
            read_query(exchange, known=("beta",))
            await exchange.send_json(model_page(listing))
        else:
            await exchange.send_json(listing)

    @served.add("GET", "/v1/models/{model:path}", "Describe a model", replies.ModelCard)
    async def model(exchange: Exchange) -> None:
        card = pipeline.models.card(exchange.scope["path_params"]["model"])
        is_anthropic = is_from_anthropic_client(exchange.scope)
        await exchange.send_json(model_info(card) if is_anthropic else card)

    return served
