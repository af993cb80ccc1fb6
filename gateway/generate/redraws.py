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
from endstop.gateway.generate.grammars import Grammars
from endstop.gateway.generate.reports.field_reports import Reported, report_values
from endstop.gateway.metrics.tracing import span
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.prepare.constraints import RequestedConstraint, with_error_param
from endstop.gateway.prepare.quote_sources import QuoteSource
from endstop.gateway.protocol.offloading import offload
from endstop.grammar_cache.validate.checking import CharSpans, Violation

_WIDEST_RETRY = 32


@dataclass(frozen=True)
class RedrawingSource(Generic[PromptT]):
    """Wraps a source for one API call, so that a choice finishes only if valid or cut off."""

    source: TokenSource[PromptT]
    grammars: Grammars
    vocabulary: Vocabulary
    max_redraws: int
    requested: RequestedConstraint
    usage: UsageCounter
    quoted: QuoteSource
    """The first prompt's source. Spans are mapped to messages only in a chat, which has one."""

    async def generate(self, request: Request[PromptT]) -> AsyncGenerator[Event, None]:
        """A sample that fails the check is sampled again. A beam that fails is left out."""
        wanted, kept, is_search = len(request.choices), 0, request.beam_search is not None
        # A greedy reply would only fail in the same way, and a stream's text has been sent already.
        redraws = 0 if request.stream or request.sampling.greedy else self.max_redraws
        while True:
            deltas, failed = defaultdict[int, list[Delta]](list), list[int]()
            async with aclosing(self.source.generate(request)) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        deltas[event.choice].append(event)
                        if request.stream:
                            yield event
                    elif isinstance(event, Finished):
                        written = deltas.pop(event.choice, [])
                        # A widened search may find more valid beams than the caller wants.
                        end = await self._verify(request, written, event) if kept < wanted else ""
                        if isinstance(end, str):
                            if not is_search and request.attempt == redraws:
                                raise self._failure(request, end)
                            self.usage.discard(event)
                            failed.append(event.choice)
                            continue
                        unsent: list[Delta | Finished] = [] if request.stream else [*written]
                        for each in [*unsent, end]:
                            yield replace(each, choice=kept) if is_search else each
                        kept += 1
                    elif not request.attempt:
                        yield event
            is_done = kept > 0 if is_search else not failed
            if is_done:
                return
            choices = self._wider(request, str(end)) if is_search else tuple(sorted(failed))
            self.usage.redraws += 1 if is_search else len(failed)
            request = replace(
                request, choices=choices, attempt=request.attempt + 1, score_prompt=False
            )

    def _wider(self, request: Request[PromptT], violation: str) -> tuple[int, ...]:
        """The choices for the next beam search, after one that found no valid beam."""
        width = min(2 * len(request.choices), _WIDEST_RETRY)
        if request.attempt == self.max_redraws or width <= len(request.choices):
            raise self._failure(request, violation)
        return tuple(range(width))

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
        if prefix := request.match_prefix:
            text = prefix.text + text
            if sampled := end.constrained_logprobs:
                certain = (Logprob(token, 0.0) for token in prefix.tokens)
                end = replace(end, constrained_logprobs=(*certain, *sampled))
        cut_off = end.reason == "length" and not end.closed_early
        documents = await offload(lambda: documents_in(text, self.requested, cut_off), len(text))
        for document in documents:
            with with_error_param(self.requested.param), span("grammar.check"):
                found = await self._check(request, document)
            if isinstance(found, Violation):
                where = found.pointer or "the root"
                return f"{document.owner}'s `{found.keyword}` at {where}: {found.message}"
            document.quotes = found
        if self.requested.field_report or end.closed_early or end.loop_ends:
            known = (text, end, documents, self.requested, self.vocabulary, self.quoted)
            reported = await asyncio.to_thread(report_values, *known)
        else:
            reported = Reported(**vars(end))
        if request.attempt:
            reported.reports["redraws"] = request.attempt
        return reported if reported.reports else end

    async def _check(
        self, request: Request[PromptT], document: ReplyDocument
    ) -> Violation | CharSpans:
        if not (request.plan and document.whole and (schema := document.schema)):
            return {}
        found = await self.grammars.check(schema, document.text)
        if found or not request.plan.quotes:
            return found or {}
        return await self.grammars.find_quotes(schema, document.text, request.source)
