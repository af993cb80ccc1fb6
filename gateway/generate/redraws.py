"""The final check of each finished document, the redraws of those that fail, and the reports."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Generic

from endstop.contract.errors import Unsatisfied
from endstop.contract.events import Delta, Event, Finished, TokenSource
from endstop.contract.request import PromptT, Request, Sampling
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.generate.documents import ReplyDocument, documents_in
from endstop.gateway.generate.field_reports import Reported, report_values
from endstop.gateway.generate.json_values import finished_part
from endstop.gateway.metrics.tracing import span
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.prepare.constraints import RequestedConstraint, with_error_param
from endstop.gateway.protocol.offloading import offload
from endstop.grammar_cache.cache import GrammarCache
from endstop.grammar_cache.validate.checking import Spans, Violation

_REDRAW_TEMPERATURES = (0.7, 1.0, 1.3, 1.6)
_WIDEST_RETRY = 32
_UNIQUE = "uniqueItems"


@dataclass(frozen=True)
class RedrawingSource(Generic[PromptT]):
    """Wraps a source for one API call, so that a choice finishes only if valid or cut off."""

    source: TokenSource[PromptT]
    grammars: GrammarCache
    vocabulary: Vocabulary
    max_redraws: int
    requested: RequestedConstraint
    usage: UsageCounter

    def generate(self, request: Request[PromptT]) -> AsyncGenerator[Event, None]:
        return self._draws(request) if request.beam_search is None else self._beams(request)

    async def _draws(self, request: Request[PromptT]) -> AsyncGenerator[Event, None]:
        """A streamed request's text has gone out before its check, so it can't be redrawn."""
        while True:
            deltas: dict[int, list[Delta]] = defaultdict(list)
            failed = []
            async with aclosing(self.source.generate(request)) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        deltas[event.choice].append(event)
                        if request.stream:
                            yield event
                    elif isinstance(event, Finished):
                        drawn = deltas.pop(event.choice, [])
                        is_last = request.stream or request.attempt == self.max_redraws
                        verdict = await self._judge(request, drawn, event, is_last)
                        if isinstance(verdict, str):
                            if is_last:
                                raise self._failure(request, verdict)
                            self.usage.discard(event)
                            failed.append(event.choice)
                            continue
                        if not request.stream:
                            for delta in drawn:
                                yield delta
                        yield verdict
                    elif not request.attempt:
                        yield event
            if not failed:
                return
            request = replace(
                self._again(request, tuple(sorted(failed)), len(failed)),
                sampling=_redraw_sampling(request.sampling, request.attempt),
            )

    async def _beams(self, request: Request[PromptT]) -> AsyncGenerator[Event, None]:
        """Invalid beams are left out. If that leaves none, a wider search may find others."""
        wanted, kept = len(request.choices), 0
        while True:
            deltas: dict[int, list[Delta]] = defaultdict(list)
            async with aclosing(self.source.generate(request)) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        deltas[event.choice].append(event)
                    elif isinstance(event, Finished):
                        drawn = deltas[event.choice]
                        verdict = (
                            "" if kept == wanted else await self._judge(request, drawn, event, True)
                        )
                        if isinstance(verdict, str):
                            self.usage.discard(event)
                            continue
                        for delta in drawn:
                            yield replace(delta, choice=kept)
                        yield replace(verdict, choice=kept)
                        kept += 1
                    elif not request.attempt:
                        yield event
            if kept:
                return
            width = min(2 * len(request.choices), _WIDEST_RETRY)
            if request.attempt == self.max_redraws or width <= len(request.choices):
                raise self._failure(request, str(verdict))
            request = self._again(request, tuple(range(width)), 1)

    def _again(
        self, request: Request[PromptT], choices: tuple[int, ...], redraws: int
    ) -> Request[PromptT]:
        self.usage.redraws += redraws
        return replace(request, choices=choices, attempt=request.attempt + 1, score_prompt=False)

    def _failure(self, request: Request[PromptT], violation: str) -> Unsatisfied:
        draws = f"None of {request.attempt + 1} draws" if request.attempt else "No reply"
        return Unsatisfied(
            f"{draws} satisfied {violation}", self.requested.param, "schema_unsatisfied"
        )

    async def _judge(
        self, request: Request[PromptT], drawn: list[Delta], end: Finished, is_last: bool
    ) -> Finished | str:
        """The end with its reports, or a description of what the choice fails to satisfy."""
        text = "".join(delta.text for delta in drawn if not delta.reasoning)
        if request.stops.include_in_output and end.stop_reason is not None:
            text = text.removesuffix(self._stop_text(end.stop_reason))
        cut_off = end.reason == "length" and not end.closed_early
        documents = await offload(lambda: documents_in(text, self.requested, cut_off), len(text))
        spans = {}
        for document in documents:
            with with_error_param(self.requested.param), span("grammar.check"):
                found = await self._check(request, document, is_last)
            if isinstance(found, Violation):
                where = found.pointer or "the root"
                return f"{document.owner}'s `{found.keyword}` at {where}: {found.message}"
            spans[document.call] = found
        if not (self.requested.field_report or end.closed_early or end.loop_ends):
            return end
        known = (text, end, documents, spans, self.requested, self.vocabulary)
        reports = await asyncio.to_thread(report_values, *known)
        return Reported(**vars(replace(end, odds=())), reports=reports)

    async def _check(
        self, request: Request[PromptT], document: ReplyDocument, is_last: bool
    ) -> Violation | Spans:
        if not (request.plan and (schema := document.schema)):
            return {}
        if not document.whole:
            # A list that ran on with repeats would have failed in any budget, so it is redrawn too.
            if is_last or _UNIQUE not in request.plan.loosened:
                return {}
            return await self.grammars.check(schema, finished_part(document.text), _UNIQUE) or {}
        found = await self.grammars.check(schema, document.text)
        if found or not request.plan.quotes:
            return found or {}
        return await self.grammars.find_quotes(schema, document.text, request.source)

    def _stop_text(self, stop: str | int) -> str:
        return (
            stop
            if isinstance(stop, str)
            else self.vocabulary.tokens[stop].decode("utf-8", "replace")
        )


def _redraw_sampling(sampling: Sampling, redraws: int) -> Sampling:
    """Sampling that is more random with each redraw, so that the same failure isn't repeated."""
    least = _REDRAW_TEMPERATURES[min(redraws, len(_REDRAW_TEMPERATURES) - 1)]
    greedy = sampling.temperature == 0 or sampling.top_k == 1
    return replace(
        sampling,
        temperature=max(sampling.temperature, least),
        top_k=0,
        top_p=1.0,
        min_p=0.0,
        # A greedy request is repeatable without a seed, and stays so.
        seed=0 if greedy and sampling.seed is None else sampling.seed,
    )
