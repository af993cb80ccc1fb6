"""Finds the `Opens` and `Fresh` marks in a state, which say where repeats are forbidden."""

from dataclasses import replace

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import NOTHING, Expr, Opens
from endstop.grammar_cache.language.traversal import irregular_parts


def opening_marks(*exprs: Expr) -> set[Opens]:
    """All `Opens` marks in the expressions, without following references."""
    return {part for expr in exprs for part in irregular_parts(expr) if isinstance(part, Opens)}


def after_a_repeat(state: Expr) -> Expr:
    """The state without the branches that need a new key or item to have ended here."""
    match state:
        case _ if state.regular:
            return state
        case ex.Fresh():
            return NOTHING
        case ex.Alt():
            return ex.alt(*map(after_a_repeat, state.options))
        case ex.Delimited():
            if (item := after_a_repeat(state.item)) is state.item:
                return state
            # A subclass carries more of the reply's state, which has to be kept.
            is_bare = item is NOTHING or type(state) is ex.Delimited
            return ex.delimited(item) if is_bare else replace(state, item=item)
        case ex.Filled():
            item = after_a_repeat(state.item)
            return state if item is state.item else item
        case ex.Cat():
            head = after_a_repeat(state.head)
            if head.nullable and after_a_repeat(state.tail) is NOTHING:
                return NOTHING
            return state if head is state.head else ex.cat(head, state.tail)
    return state


def up_to_fresh(state: Expr) -> Expr:
    """The rest of the current key or item, without what follows it."""
    match state:
        case ex.Alt():
            return ex.alt(*map(up_to_fresh, state.options))
        case ex.Delimited():
            return up_to_fresh(state.item)
    parts, whole = list[Expr](), state
    while isinstance(state, ex.Cat) and state.head is not ex.FRESH:
        if isinstance(state.head, ex.Delimited):
            return ex.cat(*parts, up_to_fresh(state.head))
        parts.append(state.head)
        state = state.tail
    return ex.cat(*parts, ex.FRESH) if isinstance(state, ex.Cat) else whole
