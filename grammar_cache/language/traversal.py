"""Visits and rewrites the parts of expressions."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr, Rules


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case ex.Cat():
            return (expr.head, expr.tail)
        case ex.Alt():
            return expr.options
        case ex.And():
            return expr.parts
        case ex.Repeat() | ex.Not() | ex.Lexeme() | ex.Filled() | ex.Escaped() | ex.Delimited():
            return (expr.item,)
        case ex.SourceRun():
            return (expr.item,)
        case ex.AnyOrder():
            return (*expr.items, expr.other, expr.separator)
    return ()


def descendants(*roots: Expr) -> Iterator[Expr]:
    """Yield each expression within the roots once, without following references."""
    seen, stack = set(roots), list(dict.fromkeys(roots))
    while stack:
        yield (expr := stack.pop())
        fresh = [child for child in dict.fromkeys(children(expr)) if child not in seen]
        seen.update(fresh)
        stack += fresh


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
