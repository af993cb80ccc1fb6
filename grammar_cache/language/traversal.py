"""Visits and rewrites the parts of expressions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr, Rules

T = TypeVar("T")


def depth_first(roots: Iterable[T], successors: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield each node of a graph that can be reached from the roots, once and with no recursion."""
    stack, seen = list(roots), set[T]()
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += successors(node)


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case ex.Cat():
            return (expr.head, expr.tail)
        case ex.Alt():
            return expr.options
        case ex.And():
            return expr.parts
        case ex.Wrapper():
            return (expr.item,)
        case ex.AnyOrder():
            return (*expr.items, expr.other, expr.separator)
    return ()


def descendants(*roots: Expr) -> Iterator[Expr]:
    """Yield each expression within the roots once, without following references."""
    return depth_first(roots, children)


def leading_parts(state: Expr, rules: Rules) -> Iterator[Expr]:
    """The marks and references that come before the state's next character, among other parts."""

    def inside(expr: Expr) -> Iterable[Expr]:
        match expr:
            case _ if expr.regular:
                return ()
            case ex.Cat() if not expr.head.nullable:
                return (expr.head,)
            case ex.Ref():
                return (rules[expr.rule],)
            case ex.Cat() | ex.Alt() | ex.Delimited() | ex.Filled() | ex.Repeat():
                return children(expr)
        return ()

    return depth_first([state], inside)


def irregular_parts(expr: Expr) -> set[Expr]:
    """The expressions within `expr`, itself included, that aren't regular."""
    found, stack = set(), [expr]
    while stack:
        if not (part := stack.pop()).regular and part not in found:
            found.add(part)
            stack += children(part)
    return found


def references(expr: Expr) -> set[int]:
    return {part.rule for part in irregular_parts(expr) if isinstance(part, ex.Ref)}


def users_of(rules: Rules) -> dict[int, list[int]]:
    """Map each rule to the rules that refer to it."""
    users = defaultdict(list)
    for rule, body in rules.items():
        for used in references(body):
            users[used].append(rule)
    return users


def leading_to_recursion(rules: Rules) -> set[int]:
    """The rules that are recursive, or that use one that is."""
    sorter = TopologicalSorter({rule: references(body) for rule, body in rules.items()})
    left = set(rules)
    with suppress(CycleError):
        sorter.prepare()
    while finite := sorter.get_ready():
        sorter.done(*finite)
        left.difference_update(finite)
    return left


def reachable(root: Expr, body: Callable[[int], Expr]) -> tuple[Expr, Rules]:
    """Return `root` with the rules that it uses, directly or not."""
    rules: Rules = {}
    pending = sorted(references(root))
    while pending:
        if (rule := pending.pop()) not in rules:
            rules[rule] = body(rule)
            pending += sorted(references(rules[rule]))
    return root, rules


def rewriter(rule: Callable[[Expr], Expr | None]) -> Callable[[Expr], Expr]:
    """A function that replaces each outermost part for which `rule` gives a replacement."""
    done: dict[Expr, Expr] = {}

    def rewrite(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = rule(expr) or rebuilt(expr)
        return done[expr]

    def rebuilt(expr: Expr) -> Expr:
        match expr:
            case ex.Cat():
                return ex.cat(*map(rewrite, ex.links(expr)))
            case ex.Alt():
                return ex.alt(*map(rewrite, expr.options))
            case ex.And():
                return ex.both(*map(rewrite, expr.parts))
            case ex.Repeat():
                return ex.repeat(rewrite(expr.item), expr.least, expr.most)
            case ex.Not():
                return ex.negate(rewrite(expr.item))
            case ex.Lexeme():
                return ex.lexeme(rewrite(expr.item), expr.before)
            case ex.Filled():
                return ex.filled(rewrite(expr.item), expr.filler)
            case ex.Escaped():
                return ex.escaped(rewrite(expr.item))
            case ex.Delimited():
                return ex.delimited(rewrite(expr.item))
            case ex.AnyOrder():
                items, other = map(rewrite, expr.items), rewrite(expr.other)
                return ex.any_order(items, other, rewrite(expr.separator), expr.order)
        return expr

    return rewrite
