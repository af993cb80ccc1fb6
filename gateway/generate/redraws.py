"""Runs the final check on each choice, and redraws (samples again) the choices that fail it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Generic

from endstop.contract.errors import Unsatisfied
from endstop.contract.events import Delta, Event, Finished, Logprob, TokenSource
from endstop.contract.request import PromptT, Request
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.generate.documents import ReplyDocument, documents_in
from endstop.gateway.generate.field_reports import Reported, report_values
from endstop.gateway.metrics.tracing import span
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.prepare.constraints import RequestedConstraint, with_error_param
from endstop.gateway.prepare.quote_sources import QuoteSource
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.reply_bodies import ValueReports
from endstop.grammar_cache.cache import GrammarCache
from endstop.grammar_cache.validate.checking import CharSpans, Violation

_WIDEST_RETRY = 32


@dataclass(frozen=True)
class RedrawingSource(Generic[PromptT]):
    """Wraps a source for one API call, so that a choice finishes only if valid or cut off."""

    source: TokenSource[PromptT]
    grammars: GrammarCache
    vocabulary: Vocabulary
    max_redraws: int
    requested: RequestedConstraint
    usage: UsageCounter
    quoted: QuoteSource
    """The first prompt's source. Spans are mapped to messages only in a chat, which has one."""

    def generate(self, request: Request[PromptT]) -> AsyncGenerator[Event, None]:
        return self._samples(request) if request.beam_search is None else self._beams(request)

    async def _samples(self, request: Request[PromptT]) -> AsyncGenerator[Event, None]:
        """A greedy request isn't redrawn, since it would only fail in the same way.

        A streamed request's text has gone out before its check, so it can't be redrawn either.
        """
        redraws = 0 if request.stream or request.sampling.greedy else self.max_redraws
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
                        written = deltas.pop(event.choice, [])
                        verdict = await self._verify(request, written, event)
                        if isinstance(verdict, str):
                            if request.attempt == redraws:
                                raise self._failure(request, verdict)
                            self.usage.discard(event)
                            failed.append(event.choice)
                            continue
                        if not request.stream:
                            for delta in written:
                                yield delta
                        yield verdict
                    elif not request.attempt:
                        yield event
            if not failed:
                return
            request = self._again(request, tuple(sorted(failed)), len(failed))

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
                        written = deltas[event.choice]
                        verdict = (
                            "" if kept == wanted else await self._verify(request, written, event)
                        )
                        if isinstance(verdict, str):
                            self.usage.discard(event)
                            continue
                        for delta in written:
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
        if request.attempt:
            message = f"None of {request.attempt + 1} attempts satisfied {violation}"
        elif request.sampling.greedy and not request.beam_search:
            message = (
                f"The greedy reply didn't satisfy {violation.rstrip('.')}. A greedy request isn't "
                "retried: raise the temperature, or use beam search, to try other replies."
            )
        else:
            message = f"No reply satisfied {violation}"
        return Unsatisfied(message, self.requested.param, "schema_unsatisfied")

    async def _verify(
        self, request: Request[PromptT], written: list[Delta], end: Finished
    ) -> Finished | str:
        """Returns `end` with its reports added, or a description of the violation."""
        text = "".join(delta.text for delta in written if not delta.reasoning)
        if request.stops.include_in_output and (stop := end.stop_reason) is not None:
            if isinstance(stop, int):
                stop = self.vocabulary.tokens[stop].decode("utf-8", "replace")
            text = text.removesuffix(stop)
        if begun := request.begun:
            text = begun.text + text
            if sampled := end.constrained_logprobs:
                certain = (Logprob(token, 0.0) for token in begun.tokens)
                end = replace(end, constrained_logprobs=(*certain, *sampled))
        cut_off = end.reason == "length" and not end.closed_early
        documents = await offload(lambda: documents_in(text, self.requested, cut_off), len(text))
        spans = {}
        for document in documents:
            with with_error_param(self.requested.param), span("grammar.check"):
                found = await self._check(request, document)
            if isinstance(found, Violation):
                where = found.pointer or "the root"
                return f"{document.owner}'s `{found.keyword}` at {where}: {found.message}"
            spans[document.call] = found
        reports = ValueReports()
        if self.requested.field_report or end.closed_early or end.loop_ends:
            known = (text, end, documents, spans, self.requested, self.vocabulary, self.quoted)
            reports = await asyncio.to_thread(report_values, *known)
        if request.attempt:
            reports["redraws"] = request.attempt
        if not reports:
            return end
        return Reported(**vars(replace(end, constrained_logprobs=())), reports=reports)

    async def _check(
        self, request: Request[PromptT], document: ReplyDocument
    ) -> Violation | CharSpans:
        if not (request.plan and document.whole and (schema := document.schema)):
            return {}
        found = await self.grammars.check(schema, document.text)
        if found or not request.plan.quotes:
            return found or {}
        return await self.grammars.find_quotes(schema, document.text, request.source)
