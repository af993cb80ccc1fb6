"""The routes that show what becomes of a constraint or a text, without generating."""

from typing import Any

from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.http.routes.handling import read_body
from endstop.gateway.http.routes.route import RouteList
from endstop.gateway.protocol import reply_bodies as replies
from endstop.gateway.protocol.reply_bodies import Json
from endstop.gateway.protocol.request_bodies import DetokenizeBody, GrammarBody, TokenizeBody


def inspection_routes(pipeline: Pipeline[Any]) -> RouteList:
    served = RouteList()

    @served.add("POST", "/v1/grammars", "Check and warm a constraint", Json, GrammarBody)
    async def grammars(exchange: Exchange) -> None:
        body = await read_body(GrammarBody, exchange)
        exchange.grammar, explanation = await pipeline.explain(body)
        await exchange.send_json(explanation)

    @served.add("POST", "/tokenize", "Text to ids", replies.Tokenized, TokenizeBody)
    async def tokenize(exchange: Exchange) -> None:
        body = await read_body(TokenizeBody, exchange)
        await exchange.send_json(await pipeline.tokenize(body), in_pieces=True)

    @served.add("POST", "/detokenize", "Ids to text", replies.Detokenized, DetokenizeBody)
    async def detokenize(exchange: Exchange) -> None:
        body = await read_body(DetokenizeBody, exchange)
        await exchange.send_json(await pipeline.detokenize(body))

    return served
