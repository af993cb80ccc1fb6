"""The final check of each finished document, and the redraws of those that fail it."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Generic

from endstop.contract.constraint import JsonSchema, Shape
from endstop.contract.errors import Unsatisfied
from endstop.contract.events import Delta, Event, Finished, TokenSource
from endstop.contract.request import PromptT, Request, Sampling
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.generate.json_values import finished_part
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.prepare.constraints import RequestedConstraint, with_error_param
from endstop.gateway.tools.parser import CallParser
from endstop.grammar_cache.cache import GrammarCache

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
                        if violation := await self._violation(request, drawn, event, is_last):
                            if is_last:
                                raise self._failure(request, violation)
                            self.usage.discard(event)
                            failed.append(event.choice)
                            continue
                        if not request.stream:
                            for delta in drawn:
                                yield delta
                        yield event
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
                        if kept == wanted or (
                            violation := await self._violation(request, drawn, event, True)
                        ):
                            self.usage.discard(event)
                            continue
                        for delta in drawn:
                            yield replace(delta, choice=kept)
                        yield replace(event, choice=kept)
                        kept += 1
                    elif not request.attempt:
                        yield event
            if kept:
                return
            width = min(2 * len(request.choices), _WIDEST_RETRY)
            if request.attempt == self.max_redraws or width <= len(request.choices):
                raise self._failure(request, violation)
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

    async def _violation(
        self, request: Request[PromptT], drawn: list[Delta], end: Finished, is_last: bool
    ) -> str:
        """A description of what the choice fails to satisfy. Empty if it is valid."""
        text = "".join(delta.text for delta in drawn if not delta.reasoning)
        if request.stops.include_in_output and end.stop_reason is not None:
            text = text.removesuffix(self._stop_text(end.stop_reason))
        cut_off = end.reason == "length" and not end.closed_early
        # A list that ran on with repeats would have failed in any budget, so it is redrawn too.
        may_repeat = not is_last and request.plan and _UNIQUE in request.plan.loosened
        for whose, schema, document, whole in self._documents(text, cut_off):
            found = None
            with with_error_param(self.requested.param):
                if whole:
                    found = await self.grammars.check(schema, document)
                elif may_repeat:
                    found = await self.grammars.check(schema, finished_part(document), _UNIQUE)
            if found:
                where = found.pointer or "the root"
                return f"{whose} `{found.keyword}` at {where}: {found.message}"
        return ""

    def _documents(self, text: str, cut_off: bool) -> Iterator[tuple[str, JsonSchema, str, bool]]:
        answer: Shape | None = self.requested.constraint.shape
        if tools := self.requested.tools:
            parser = CallParser(tools)
            text = parser.feed(text) + parser.end(cut_off)[0]
            answer = None if parser.calls else tools.answer
            for call in parser.calls:
                whole = call.whole or not cut_off
                yield f"{call.name}'s", tools.schema(call.name), call.arguments, whole
        if isinstance(answer, JsonSchema):
            yield "the schema's", answer, text, not cut_off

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
