"""The final check of each finished document, and the redraws of those that fail it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from contract.constraint import Plan
from contract.errors import Unsatisfied
from contract.events import Delta, Event, Finished, TokenSource
from contract.request import Request, Sampling
from contract.vocabulary import Vocabulary
from gateway.constraints import blaming
from gateway.tally import Tally
from grammar_cache.cache import GrammarCache

_REDRAW_TEMPERATURES = (0.7, 1.0, 1.3, 1.6)


@dataclass(frozen=True)
class Checker:
    source: TokenSource
    grammars: GrammarCache
    vocabulary: Vocabulary
    max_redraws: int

    async def generate(
        self, request: Request, plan: Plan, param: str, tally: Tally
    ) -> AsyncGenerator[Event, None]:
        """The source's events, in which a choice finishes only if it is valid or cut off.

        A streamed request's text has gone out by then, so it can't be redrawn.
        """
        while True:
            deltas: dict[int, list[Delta]] = {choice: [] for choice in request.choices}
            failed = []
            async with aclosing(self.source.generate(request)) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        deltas[event.choice].append(event)
                        if request.stream:
                            yield event
                    elif isinstance(event, Finished):
                        drawn = deltas.pop(event.choice)
                        if not await self._passes(request, plan, param, drawn, event):
                            tally.discard(event)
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
            tally.redraws += len(failed)
            request = replace(
                request,
                choices=tuple(sorted(failed)),
                attempt=request.attempt + 1,
                sampling=_loosened(request.sampling, request.attempt),
                score_prompt=False,
            )

    async def _passes(
        self, request: Request, plan: Plan, param: str, drawn: list[Delta], end: Finished
    ) -> bool:
        """False asks for a redraw. Where there can be none, a failure is raised."""
        if end.reason == "length" and not end.closed_early:
            return True
        text = "".join(delta.text for delta in drawn)
        if request.stops.include_in_output and end.stop_reason is not None:
            text = text.removesuffix(self._stop_text(end.stop_reason))
        with blaming(param):
            violation = await self.grammars.check(plan, text)
        if violation is None:
            return True
        if not request.stream and request.attempt < self.max_redraws:
            return False
        draws = f"None of {request.attempt + 1} draws" if request.attempt else "No reply"
        raise Unsatisfied(
            f"{draws} satisfied the schema's `{violation.keyword}` at "
            f"{violation.pointer or 'the root'}: {violation.message}",
            param,
            "schema_unsatisfied",
        )

    def _stop_text(self, stop: str | int) -> str:
        return (
            stop
            if isinstance(stop, str)
            else self.vocabulary.tokens[stop].decode("utf-8", "replace")
        )


def _loosened(sampling: Sampling, redraws: int) -> Sampling:
    """Sampling that can leave the path that failed, and goes further each time."""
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
