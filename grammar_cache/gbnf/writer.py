"""Writes expressions as GBNF, in the subset that both xgrammar and llama.cpp read."""

from collections.abc import Iterator
from contextlib import suppress

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr, Rules
from endstop.grammar_cache.language.notation import (
    MAX_STATES,
    Inexpressible,
    RuleWriter,
    char_class,
    quantifier,
    state_graph,
)
from endstop.grammar_cache.language.ranges import Ranges

_MAX_LEXEME_STATES = 150
_MAX_REPEATS = 1000  # llama.cpp refuses counts near 2,000.


def literal(text: str) -> str:
    return '"' + "".join(_escape(ord(char)) for char in text) + '"'


def state_rules(name: str, graph: dict[Expr, dict[Expr, Ranges]]) -> Iterator[tuple[str, str]]:
    """One rule for each state, starting at NAME-0. xgrammar is slow on strings in other forms."""
    names = {state: f"{name}-{index}" for index, state in enumerate(graph)}
    for state, moves in graph.items():
        options = [
            char_class(ranges, _escape) + (f" {names[after]}" if graph[after] else "")
            for after, ranges in moves.items()
        ]
        if options:
            yield names[state], " | ".join(options + ['""'] * state.nullable)


class Gbnf:
    """A grammar's GBNF, in `text`. A subclass says which parts get a rule for each state."""

    def __init__(self, root: Expr, rules: Rules) -> None:
        self._machines: dict[Expr, str | None] = {}
        self._state_rules: list[tuple[str, str]] = []
        self._writer = writer = RuleWriter("s", self._leaf, root, rules)
        lines = [*writer.rules("root"), *writer.definitions(), *self._state_rules]
        self.text = "".join(f"{name} ::= {body}\n" for name, body in lines)

    def _leaf(self, expr: Expr) -> str | None:
        match expr:
            case ex.Text():
                return literal(expr.value)
            case ex.Chars():
                return char_class(expr.ranges, _escape)
            case ex.Ref():
                return f"r{expr.rule}"
        return None


class PortableGbnf(Gbnf):
    """GBNF for an upstream server. Parts that are too large to write exactly are loosened."""

    def __init__(self, root: Expr, rules: Rules, keep_counts: bool = False) -> None:
        self.loosened = False
        self._keep_counts = keep_counts
        super().__init__(root, rules)

    def _leaf(self, expr: Expr) -> str | None:
        match expr:
            case ex.Lexeme():
                return self._machine(expr, _MAX_LEXEME_STATES)
            case ex.Repeat() if (count := max(expr.least, expr.most or 0)) > 1:
                if count > _MAX_REPEATS and not self._keep_counts:
                    self.loosened = True
                    expr = ex.Repeat(expr.item, min(expr.least, _MAX_REPEATS), None)
                # llama.cpp multiplies a count by the size of a group, but not of a rule.
                return f"({self._writer.name(expr.item)}{quantifier(expr)})"
            case ex.And() | ex.Not():
                if exact := self._machine(expr, MAX_STATES):
                    return exact
                self.loosened = True
                parts = expr.parts if isinstance(expr, ex.And) else ()
                kept = (part for part in parts if not isinstance(part, ex.Not))
                return self._writer.name(next(kept, ex.ANY_TEXT))
        return super()._leaf(expr)

    def _machine(self, expr: Expr, most_states: int) -> str | None:
        if expr not in self._machines:
            name, self._machines[expr] = f"t{len(self._machines)}", None
            with suppress(Inexpressible):
                graph = state_graph(expr, most_states)
                rules = list(state_rules(name, graph))
                self._state_rules += rules
                self._machines[expr] = (
                    f"{name}-0" if rules else '""' if graph else r"[^\x00-\U0010ffff]"
                )
        return self._machines[expr]


def _escape(code: int) -> str:
    if code < 128 and (chr(code).isalnum() or chr(code) in " {}:,._"):
        return chr(code)
    return rf"\u{code:04x}" if code < 0x10000 else rf"\U{code:08x}"
