"""OpenAI's Decisions API."""

from typing import Any

from endstop.gateway.decisions.bodies import DecisionsBody
from endstop.gateway.decisions.service import Decisions
from endstop.gateway.decisions.writer import Decision
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.api_dialects import RESPONSES
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.http.routes.handling import read_body
from endstop.gateway.http.routes.route import RouteList
from endstop.gateway.metrics.usage import UsageCounter


def decision_routes(pipeline: Pipeline[Any]) -> RouteList:
    decisions, served = Decisions(pipeline), RouteList()
    summary = "Answer questions about an input, with probabilities"

    @served.add("POST", "/v1/decisions", summary, Decision, DecisionsBody)
    async def decide(exchange: Exchange) -> None:
        body = await read_body(DecisionsBody, exchange)
        exchange.usage = UsageCounter(0)
        # A decision's `input` becomes a chat's messages, just as a response's does.
        with RESPONSES.with_own_params():
            decision = await decisions.create(body, exchange.usage)
        await exchange.send_json(decision)

    return served
