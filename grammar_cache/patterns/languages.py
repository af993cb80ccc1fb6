"""Translates a parsed regex to an expression in our own notation."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import ANY_CHAR, ANY_TEXT, EMPTY, NOTHING, Expr
from endstop.grammar_cache.language.traversal import rewriter
from endstop.grammar_cache.patterns import syntax
from endstop.grammar_cache.patterns.character_sets import LINE_BREAKS
from endstop.grammar_cache.patterns.syntax import PatternError


@dataclass(frozen=True)
class Pattern:
    language: Expr
    loose: str | None
    """The construct, if any, that makes `language` wider than the pattern."""


@dataclass(eq=False, slots=True)
class _Assertion(Expr):
    """A lookahead, or `^` if `ahead` is None. It is marked not `regular` until it is resolved."""

    ahead: Expr | None
    negative: bool = False

    @property
    def is_end(self) -> bool:
        return self.negative and self.ahead is ANY_CHAR


class _Rest(NamedTuple):
    """What the remaining text must match: at the text's start, where `^` holds, and later."""

    at_start: Expr
    later: Expr


@lru_cache(maxsize=512)
def read_pattern(source: str, anchored: bool) -> Pattern:
    """The texts that the pattern matches: in full if `anchored`, or else in any part."""
    reader, tree = _Reader(), syntax.parse(source)
    after = EMPTY if anchored else ANY_TEXT
    options = []
    try:
        for parts in tree.options:
            starts_line = parts[:1] == (syntax.LINE_START,)
            body = reader.expression(replace(tree, options=(parts[starts_line:],)))
            first, later = reader.resolve(body, _Rest(after, after))
            skipped = ex.cat(ANY_TEXT, ex.chars(LINE_BREAKS)) if starts_line else ANY_TEXT
            skipping = NOTHING if anchored else _after_skipping(skipped, later)
            redundant = not (anchored or starts_line) and later is first
            options.append(skipping if redundant else ex.alt(first, skipping))
    except RecursionError:
        raise PatternError("it is nested too deeply") from None
    return Pattern(ex.alt(*options), reader.loose)


def language_of(source: str) -> Expr:
    """The language of a regex that is written in this package, matched in full."""
    return read_pattern(source, anchored=True).language


class _Reader:
    def __init__(self) -> None:
        self.loose: str | None = None

    def loosened(self, construct: str, stand_in: Expr) -> Expr:
        self.loose = construct
        return stand_in

    def expression(self, node: syntax.Node) -> Expr:
        match node:
            case syntax.Characters():
                return ex.chars(node.ranges)
            case syntax.Alternatives():
                return ex.alt(*(ex.cat(*map(self.expression, parts)) for parts in node.options))
            case syntax.Repetition():
                return ex.repeat(self.expression(node.item), node.least, node.most)
            case syntax.Lookaround(behind=False):
                return _Assertion(self.expression(node.item), node.negative, regular=False)
            case syntax.TEXT_START:
                return _Assertion(None, regular=False)
            case syntax.LINE_START:
                return self.loosened("a multi-line ^ that isn't at the pattern's start", EMPTY)
            case syntax.Lookaround():
                return self.loosened("a lookbehind", EMPTY)
            case syntax.WordBoundary():
                return self.loosened("a word boundary", EMPTY)
        return self.loosened("a backreference", ANY_TEXT)

    def resolve(self, expr: Expr, after: _Rest) -> _Rest:
        """`expr` followed by `after`, with its assertions turned into intersections."""
        match expr:
            case _ if expr.regular:
                later = _before(expr, after.later)
                skippable = expr.nullable and after.at_start is not after.later
                return _Rest(ex.alt(later, after.at_start) if skippable else later, later)
            case _Assertion(ahead=None):
                return _Rest(after.at_start, NOTHING)
            case _Assertion(ahead=Expr() as ahead):
                if expr.is_end:
                    return _Rest(*(ex.both(EMPTY, rest) for rest in after))
                seen = self.resolve(ahead, _Rest(ANY_TEXT, ANY_TEXT))
                if not expr.negative:
                    return _Rest(*map(ex.both, seen, after))
                # The complement of a wider language would be too narrow.
                return after if self.loose else _Rest(*map(ex.both, map(ex.negate, seen), after))
            case ex.Alt():
                options = (self.resolve(option, after) for option in expr.options)
                return _Rest(*map(ex.alt, *options))
            case ex.Repeat():
                earlier = rewriter(self.inside_loop)(expr.item) if expr.most != 1 else EMPTY
                loop = ex.repeat(earlier, max(expr.least - 1, 0), expr.most and expr.most - 1)
                some = self.resolve(loop, self.resolve(expr.item, after))
                return some if expr.least else _Rest(*map(ex.alt, some, after))
        for part in reversed(ex.links(expr)):
            after = self.resolve(part, after)
        return after

    def inside_loop(self, expr: Expr) -> Expr | None:
        if not isinstance(expr, _Assertion):
            return None
        if expr.is_end:
            return NOTHING
        return self.loosened("an assertion inside a repetition", EMPTY)


# Next to `.*`, only a repetition's minimum count matters. Keeping the maximum would make a lexer
# track a count from every offset at which a match might have begun.


def _before(expr: Expr, rest: Expr) -> Expr:
    parts = ex.links(expr)
    while rest is ANY_TEXT and parts:
        rest = ex.cat(_fewest(parts.pop()), rest)
    return ex.cat(*parts, rest)


def _after_skipping(skipped: Expr, expr: Expr) -> Expr:
    parts = ex.links(expr)
    while skipped is ANY_TEXT and parts:
        skipped = ex.cat(skipped, _fewest(parts.pop(0)))
    return ex.cat(skipped, *parts)


def _fewest(part: Expr) -> Expr:
    if part.nullable:
        return EMPTY
    return ex.repeat(part.item, part.least, part.least) if isinstance(part, ex.Repeat) else part
