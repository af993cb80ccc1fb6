"""Writes expressions in the syntaxes that the backends read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.derivatives import Derivatives
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, Expr, Rules
from endstop.grammar_cache.language.ranges import Ranges
from endstop.grammar_cache.language.traversal import children, depth_first, descendants

MAX_STATES = 2000
MAX_REGEX = 200_000
_SMALL = 40
_MAX_NESTING = 10  # llguidance refuses deep parentheses.


class Inexpressible(Exception):
    """One backend can't enforce a grammar, though another might."""


def state_graph(expr: Expr, limit: int = MAX_STATES) -> dict[Expr, dict[Expr, Ranges]]:
    """The deterministic automaton of a regular expression, with no dead ends."""
    automaton, graph, pending = Derivatives(), {}, [expr]
    while pending:
        if (state := pending.pop()) not in graph:
            graph[state] = automaton.moves(state)
            pending += graph[state]
        if len(graph) > limit:
            raise Inexpressible(f"a string or number needs more than {limit} states")
    sources = defaultdict(list)
    for state, moves in graph.items():
        for after in moves:
            sources[after].append(state)
    live = set(depth_first((state for state in graph if state.nullable), sources.__getitem__))
    return {
        s: {t: r for t, r in moves.items() if t in live} for s, moves in graph.items() if s in live
    }


def without_intersections(expr: Expr) -> Expr:
    """An equivalent expression with no `And` or `Not`, by state elimination on its automaton."""
    if expr.plain:
        return expr
    end = Expr()
    edges = {
        state: {after: ex.chars(ranges) for after, ranges in moves.items()}
        | ({end: EMPTY} if state.nullable else {})
        for state, moves in state_graph(expr).items()
    }
    result = NOTHING
    for state in reversed(list(edges)):
        onward = edges.pop(state)
        loop = ex.repeat(onward.pop(state, NOTHING))
        for others in edges.values():
            if (inward := others.pop(state, None)) is not None:
                for after, outward in onward.items():
                    through = ex.cat(inward, loop, outward)
                    others[after] = ex.alt(others.get(after, NOTHING), through)
        result = ex.cat(loop, onward.get(end, NOTHING))
    return result


def with_fewer_intersections(expr: ex.And) -> Expr:
    """An equivalent expression, with as many of its parts merged as a small automaton can hold."""

    def size(part: Expr) -> int:
        try:
            return len(state_graph(part, _SMALL))
        except Inexpressible:
            return _SMALL

    merged, apart = ex.ANY_TEXT, []
    for part in sorted(expr.parts, key=size):
        if size(ex.both(merged, part)) < _SMALL:
            merged = ex.both(merged, part)
        else:
            apart.append(part)
    return ex.both(without_intersections(merged), *apart)


def quantifier(expr: ex.Repeat) -> str:
    short = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((expr.least, expr.most))
    return short or f"{{{expr.least},{'' if expr.most is None else expr.most}}}"


def char_class(ranges: Ranges, escape: Callable[[int], str]) -> str:
    spans = (
        escape(low) if low == high else f"{escape(low)}-{escape(high)}" for low, high in ranges
    )
    return f"[{''.join(spans)}]"


def _rust_escape(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:x}}}"


def to_regex(root: Expr) -> str:
    """Write an expression that has no `And` or `Not` as one regex."""
    done: dict[Expr, str] = {}

    def write(expr: Expr) -> str:
        if expr not in done:
            done[expr] = spell(expr)
            if len(done[expr]) > MAX_REGEX:
                raise Inexpressible("the grammar is too large for one regular expression.")
        return done[expr]

    def spell(expr: Expr) -> str:
        match expr:
            case ex.Text():
                return "".join(_rust_escape(ord(char)) for char in expr.value)
            case ex.Chars():
                return char_class(expr.ranges, _rust_escape)
            case ex.Lexeme() | ex.Filled():
                return write(expr.item)
            case ex.Cat():
                return "".join(map(write, ex.links(expr)))
            case ex.Alt():
                options = "|".join(write(option) for option in expr.options if option is not EMPTY)
                return f"({options})" + "?" * (EMPTY in expr.options)
            case ex.Repeat():
                return f"({write(expr.item)}){quantifier(expr)}"
        raise Inexpressible("a regular expression can't express an intersection.")

    return write(root)


class RuleWriter:
    """Writes expressions as rules in the syntax that GBNF and Lark share.

    A part that is used twice gets a rule of its own, so the text is linear in the grammar's size.
    """

    def __init__(
        self, prefix: str, leaf: Callable[[Expr], str | None], root: Expr, rules: Rules
    ) -> None:
        self._prefix = prefix
        self._leaf = leaf
        self._root, self._rules = root, rules
        parts = descendants(root, *rules.values())
        self._uses = Counter(child for part in parts for child in children(part))
        self._names: dict[Expr, str] = {}
        self._pending: list[Expr] = []
        self._depth = 0

    def rules(self, start: str) -> Iterator[tuple[str, str]]:
        """The name and body of each of the grammar's own rules. The root is named `start`."""
        yield start, self.write(self._root)
        yield from ((f"r{rule}", self.write(body)) for rule, body in self._rules.items())

    def name(self, expr: Expr) -> str:
        if expr not in self._names:
            self._names[expr] = f"{self._prefix}{len(self._names)}"
            self._pending.append(expr)
        return self._names[expr]

    def definitions(self) -> Iterator[tuple[str, str]]:
        while self._pending:
            expr = self._pending.pop()
            yield self._names[expr], self._leaf(expr) or self._spell(expr)

    def write(self, expr: Expr) -> str:
        if leaf := self._leaf(expr):
            return leaf
        if isinstance(expr, ex.Repeat) and expr.most == 1 and self._leaf(expr.item):
            return self._spell(expr)
        if self._uses[expr] > 1 or self._depth >= _MAX_NESTING:
            return self.name(expr)
        self._depth += 1
        spelled = self._spell(expr)
        self._depth -= 1
        return spelled

    def _spell(self, expr: Expr) -> str:
        match expr:
            case ex.Cat():
                return " ".join(map(self.write, ex.links(expr)))
            case ex.Alt():
                options = " | ".join(self.write(o) for o in expr.options if o is not EMPTY)
                return f"({options})" + "?" * (EMPTY in expr.options)
            case ex.Repeat():
                return (self._leaf(expr.item) or f"({self.write(expr.item)})") + quantifier(expr)
            case ex.And():
                return "(" + " & ".join(f"({self.write(part)})" for part in expr.parts) + ")"
            case ex.Not():
                return f"(/(?s:.*)/ & ~({self.write(expr.item)}))"
        return self.write(*children(expr))
