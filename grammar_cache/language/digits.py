"""The digits of a number, which a grammar repeats freely and `decode/long_numbers.py` counts.

A count in the grammar would cost a state for each digit, and its mask would shorten a number.
"""

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr
from endstop.grammar_cache.language.traversal import children

MAX_DIGITS = 100
"""A reply is cut off at a number with more digits than this before its point, or after it."""


def counted(digits: str) -> Expr:
    """Any one of `digits`. The filler tells a number's digit from one in a caller's pattern."""
    return ex.filled(ex.one_of(digits), digits[:1])


DIGIT = ex.one_of("0123456789")
COUNTED_DIGIT, COUNTED_ZERO = counted("0123456789"), counted("0")


def counts_next_digit(state: Expr) -> bool:
    """Whether the next character may be a number's counted digit."""
    stack, seen = [state], set()
    while stack:
        if isinstance(expr := stack.pop(), ex.Filled) and expr.filler.isdigit():
            return True
        if expr not in seen and not isinstance(expr, ex.Not | ex.SourceRun | ex.AnyOrder):
            seen.add(expr)
            is_blocked = isinstance(expr, ex.Cat) and not expr.head.nullable
            stack += children(expr)[:1] if is_blocked else children(expr)
    return False
