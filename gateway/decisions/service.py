"""Serves /v1/decisions: words each question, has its options scored, and makes probabilities."""

import secrets
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from endstop.contract.errors import BadRequest
from endstop.contract.request import Request
from endstop.gateway.decisions.bodies import DecisionsBody
from endstop.gateway.decisions.prompts import DecisionPrompts
from endstop.gateway.decisions.reader import conversation_of
from endstop.gateway.decisions.scoring import CorrectedScorer, Logits
from endstop.gateway.decisions.wording import Wording, wordings_of
from endstop.gateway.decisions.writer import Decision, decision
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.prepare.token_encoder import TokenEncoder
from endstop.gateway.protocol.callers import scoped
from endstop.gateway.protocol.offloading import offload


class Decisions:
    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self._pipeline = pipeline
        self._scorer = CorrectedScorer(pipeline.source)

    async def create(self, body: DecisionsBody, usage: UsageCounter) -> Decision:
        pipeline = self._pipeline
        if not isinstance(encoder := pipeline.encoder, TokenEncoder):
            raise BadRequest(
                "A sidecar doesn't support /v1/decisions, since its upstream can't score options. "
                "Use `endstop serve`, or ask a chat with structured_outputs.choice.",
                code="unsupported_parameter",
            )
        model = pipeline.models.resolve(body.model)
        if model in pipeline.tasks:
            raise BadRequest(f"{model} is a task, which has its own question and schema.", "model")
        prompts = DecisionPrompts(encoder, pipeline.options)
        await offload(lambda: prompts.check_size(body.questions))
        conversation = await offload(lambda: conversation_of(body.input))
        by_question = await offload(lambda: list(map(wordings_of, body.questions)))
        asked, blank = await prompts.encode(conversation, by_question)
        given, wordings = body.prior_weight, chain(*by_question)
        weights = [each.prior_weight if given is None else given for each in wordings]
        base = _base_request(body, model if model in pipeline.options.adapters else "")
        logits = iter(await self._scorer.score(base, asked, blank, weights, usage))
        found = [_probabilities(own, [next(logits) for _ in own]) for own in by_question]
        return await offload(lambda: decision(model, body.questions, found, usage.totals()))


def _base_request(body: DecisionsBody, adapter: str) -> Request:
    group, salts = f"decision-{secrets.token_hex(16)}", (body.cache_salt, body.prompt_cache_key)
    salt = scoped(repr(salts) if all(salts) else "".join(salts))
    return Request(group, (), max_tokens=0, cache_salt=salt, adapter=adapter, group=group)


def _probabilities(wordings: Sequence[Wording], logits: Sequence[Logits]) -> list[float]:
    total = np.sum([each.weight * own for each, own in zip(wordings, logits, strict=True)], axis=0)
    shares = np.exp(total - total.max())
    # The sum is taken in sorted order, so that not even its rounding follows the caller's order.
    probabilities: list[float] = (shares / np.sort(shares).sum()).tolist()
    return probabilities
