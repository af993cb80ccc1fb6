"""The grammar of comma-separated elements, as inside every array and object."""

from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from string import ascii_lowercase, digits
from typing import TypeVar

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import LONGEST, Automaton
from endstop.grammar_cache.language.builder import RuleBuilder
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, Expr
from endstop.grammar_cache.patterns.languages import language_of
from endstop.grammar_cache.schema.dialect import parse_json
from endstop.grammar_cache.schema.document import Origin
from endstop.grammar_cache.schema.forms import Count

MAX_STATES = 600
"""A keyword that needs more states than this is left to the final check."""

_TOKEN_START = language_of(r'[-\d"{}\[\],:]|true|false|null')
_SAMPLE_CHARS = digits + ascii_lowercase
_State = TypeVar("_State", bound=Hashable)


class Lists:
    def __init__(self, gap: Expr | None, rules: RuleBuilder) -> None:
        self._rules = rules
        self.syntax = "json"
        """The name of the argument style that the lists are in."""
        self.left_to_masks: set[str] = set()
        """The keywords that only our own masks enforce, since no backend's grammar can."""
        self.loosened: set[Origin] = set()
        """The keywords that are left to the final check. Complete once the rules are finished."""
        self.gap = EMPTY if gap is None else ex.lexeme(gap, before=_TOKEN_START)
        space = ex.text(" ") if gap is None else self.gap
        self.comma = ex.cat(ex.text(","), space)
        self.colon = ex.cat(self.gap, ex.text(":"), space)

    def series(self, element: Expr, count: Count) -> Expr:
        """One or more of an element."""
        rest = count.after(1)
        if not rest:
            return NOTHING
        return ex.cat(element, ex.repeat(ex.cat(self.comma, element), rest.least, rest.most))

    def without_repeats(self, inside: Expr, demanding: bool, coupled: bool = False) -> Expr:
        """Mark a list in which no element that `ex.FRESH` follows may repeat another."""
        return ex.cat(ex.opens(self.syntax, demanding, coupled), inside)

    def distinct_series(self, scalar: Expr, rest: Expr, count: Count) -> Expr:
        """A series of `scalar rest`, whose shortest text has a different value for each scalar.

        Otherwise, finding a closing would need a search for distinct values at every token.
        """
        wanted = min(max(count.least - 1, 0), MAX_STATES) if scalar.regular else 0
        fillers = list(islice(_samples(scalar), wanted))
        leading = (ex.cat(ex.filled(scalar, filler), rest, self.comma) for filler in fillers)
        return ex.cat(*leading, self.series(ex.cat(scalar, rest), count.after(len(fillers))))

    def any_order(self, items: list[Expr], other: Expr, order: ex.Order) -> Expr:
        # A rule for each item keeps a state small, however long the item is.
        def rule(item: Expr) -> Expr:
            return item if item is NOTHING else self._rules.rule(item, lambda: item)

        return ex.any_order(map(rule, items), rule(other), self.comma, order)

    def machine(
        self,
        start: _State,
        moves: Callable[[_State], Iterable[tuple[Expr, _State | None]]],
        may_end: Callable[[_State], bool],
    ) -> Expr:
        """The grammar of the lists that a state machine writes, with a rule for each state.

        A move is (element, next state). `EMPTY` writes no element, and None ends the list.
        """

        def next_element(state: _State) -> Expr:
            return self._rules.rule(
                (moves, state), lambda: ex.alt(*(take(*move) for move in moves(state)))
            )

        def take(element: Expr, state: _State | None) -> Expr:
            if state is None:
                return element
            if element is EMPTY:
                return next_element(state)
            return ex.cat(element, onward(state, self.comma))

        def onward(state: _State, separator: Expr) -> Expr:
            more = ex.cat(separator, next_element(state))
            return ex.optional(more) if may_end(state) else more

        return onward(start, EMPTY)


def _samples(scalar: Expr) -> Iterable[str]:
    """Short matches of `scalar` with distinct values, leaving out the shortest match."""
    automaton = Automaton()
    shortest = automaton.shortest(scalar)
    if shortest is None or len(shortest) >= LONGEST:
        return
    texts, values = [shortest], {_value(shortest)}
    for known in texts:
        starts = (known[:end] + char for end in range(len(known) + 1) for char in _SAMPLE_CHARS)
        for start in starts:
            rest = automaton.shortest(automaton.read(scalar, start))
            if rest is None or len(rest) >= LONGEST:
                continue
            if (value := _value(start + rest)) not in values:
                values.add(value)
                texts.append(start + rest)
                yield start + rest


def _value(text: str) -> object:
    """The value of a JSON text. Any other text has only one spelling, and stands for itself."""
    try:
        return parse_json(text)
    except ValueError:
        return text
