"""Writes expressions as GBNF, in the subset that both xgrammar and llama.cpp read."""

from collections.abc import Iterator
from contextlib import suppress

from endstop.grammar_cache.gbnf.counting import CountingRules, repeats_characters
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
        lines = [*writer.rules("root"), *writer.definitions(), *self._added_rules()]
        self.text = "".join(f"{name} ::= {body}\n" for name, body in lines)

    def _added_rules(self) -> list[tuple[str, str]]:
        return self._state_rules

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
        self._counting = CountingRules(self._short)
        self._counted: dict[Expr, str] = {}
        super().__init__(root, rules)

    def _added_rules(self) -> list[tuple[str, str]]:
        return self._state_rules + self._counting.rules

    def _leaf(self, expr: Expr) -> str | None:
        match expr:
            case ex.Lexeme():
                return self._machine(expr, _MAX_LEXEME_STATES)
            case ex.Cat() | ex.Repeat() if counted := self._with_counting_rules(expr):
                return counted
            case ex.Repeat() if _count(expr) > 1:
                expr = self._within_limit(expr)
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

    def _within_limit(self, repeat: ex.Repeat) -> ex.Repeat:
        if _count(repeat) <= _MAX_REPEATS or self._keep_counts:
            return repeat
        self.loosened = True
        return ex.Repeat(repeat.item, min(repeat.least, _MAX_REPEATS), None)

    def _with_counting_rules(self, expr: Expr) -> str | None:
        """The name of a rule for a sequence that has a repetition of a string's characters."""
        if expr not in self._counted and len(self._counting.rules) < MAX_STATES:
            links = ex.links(expr)
            for at, link in enumerate(links):
                if repeats_characters(link) and _count(self._within_limit(link)) <= _MAX_REPEATS:
                    rest = self._counting.name(self._within_limit(link), ex.cat(*links[at + 1 :]))
                    body = " ".join([*map(self._short, links[:at]), rest])
                    self._counted[expr] = f"k{len(self._counted)}"
                    self._state_rules.append((self._counted[expr], body))
                    break
        return self._counted.get(expr)

    def _short(self, expr: Expr) -> str:
        """A class or a short text in place, since xgrammar is quickest so. Otherwise a name."""
        is_short = isinstance(expr, ex.Chars) or (isinstance(expr, ex.Text) and len(expr.value) < 2)
        return self._writer.write(expr) if is_short else self._writer.name(expr)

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


def _count(repeat: ex.Repeat) -> int:
    return max(repeat.least, repeat.most or 0)


def _escape(code: int) -> str:
    if code < 128 and (chr(code).isalnum() or chr(code) in " {}:,._"):
        return chr(code)
    return rf"\u{code:04x}" if code < 0x10000 else rf"\U{code:08x}"
