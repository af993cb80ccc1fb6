"""The grammar for a reply whose prompt already holds the start of the constrained text."""

from collections.abc import Callable, Generator
from copy import copy
from dataclasses import dataclass

from endstop.contract.guide import Grammar, Guide
from endstop.contract.request import MatchPrefix, Request

_PIECE = 16  # characters read between pauses


@dataclass(frozen=True)
class ContinuedGrammar:
    """A `Grammar` for one request. Its guides start after the prompt's part of the match."""

    _guide: Guide
    _completeness: Callable[[str], bool]
    shortest_tokens: int = 0

    def guide(self, budget: int | None, stop_repetition: bool = False) -> Guide:
        return self._guide.fork()

    def completeness(self) -> Callable[[str], bool]:
        return copy(self._completeness)


def continued(
    grammar: Grammar, request: Request, prefix: MatchPrefix
) -> Generator[None, None, Grammar]:
    """Advance a guide through `prefix`. The generator yields where it can be paused."""
    budget = request.max_tokens + len(prefix.tokens) if request.close else None
    # If stop_repetition or closing would overrule the caller's own text, it is turned off.
    for options in ((budget, request.stop_repetition), (budget, False), (None, False)):
        guide = grammar.guide(*options)
        for token in prefix.tokens:
            if guide.advance(token) != token:
                break
            yield
        else:
            break
    completeness = grammar.completeness()
    for at in range(0, len(prefix.text) if request.stops.strings else 0, _PIECE):
        completeness(prefix.text[at : at + _PIECE])
        yield
    return ContinuedGrammar(guide, completeness)
