"""Tracks a reply's JSON path inside a list, and prunes the fields that have nothing left."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import Automaton
from endstop.grammar_cache.language.expressions import NOTHING, Expr, SourceRun

Path = tuple[str | None, ...]


class ListScan(NamedTuple):
    """Scans well-formed JSON from just inside a list. The path is empty once the list has ended."""

    path: Path = (None,)
    """Has None for each open list, and the current key, as written, for each open object."""
    key: str | None = None
    """The key so far, if one is being written."""
    in_string: bool = False
    escaped: bool = False

    def after(self, char: str) -> "ListScan":
        path, key, in_string, escaped = self
        if not path:
            return self
        if in_string:
            in_string, escaped = escaped or char != '"', char == "\\" and not escaped
            return ListScan(path, None if key is None else key + char, in_string, escaped)
        if char in "[{":
            return ListScan((*path, None)) if char == "[" else ListScan((*path, ""), "")
        if char in "]}":
            return ListScan(path[:-1])
        if char == ",":
            return self if path[-1] is None else ListScan((*path[:-1], ""), "")
        if key is None:
            return ListScan(path, None, True) if char == '"' else self
        if char == ":":
            return ListScan((*path[:-1], key))
        return ListScan(path, key + char.strip(), char == '"')


def without_quotes(
    automaton: Automaton,
    state: Expr,
    scan: ListScan,
    path: Path,
    is_used_up: Callable[[SourceRun], bool],
) -> Expr:
    """Prune whatever needs a used-up quote at `path`, up to the end of the outermost list.

    A rule may be shared with other fields, so a changed rule is inlined and not edited.
    """
    done: dict[tuple[Expr, ListScan], tuple[Expr, ListScan]] = {}

    def prune(expr: Expr, scan: ListScan) -> tuple[Expr, ListScan]:
        if not scan.path:
            return expr, scan
        if (expr, scan) not in done:
            done[expr, scan] = expr, scan  # This stops the recursion of a recursive rule.
            done[expr, scan] = rebuilt(expr, scan)
        return done[expr, scan]

    def rebuilt(expr: Expr, scan: ListScan) -> tuple[Expr, ListScan]:
        match expr:
            case _ if expr.regular:
                return expr, reduce(ListScan.after, automaton.shortest(expr) or "", scan)
            case SourceRun():
                return NOTHING if scan.path == path and is_used_up(expr) else expr, scan
            case ex.Cat():
                links = []
                for link in ex.links(expr):
                    link, scan = prune(link, scan)
                    links.append(link)
                return ex.cat(*links), scan
            case ex.Alt():
                options = [prune(option, scan) for option in expr.options]
                return ex.alt(*(option for option, _ in options)), options[0][1]
            case ex.Repeat():
                return ex.repeat(prune(expr.item, scan)[0], expr.least, expr.most), scan
            case ex.Filled():
                item, after = prune(expr.item, scan)
                return item if item is NOTHING else ex.filled(item, expr.filler), after
            case ex.Ref() if scan.path[:-1] == path[: len(scan.path) - 1]:
                body = automaton.rules[expr.rule]
                pruned, after = prune(body, scan)
                return expr if pruned is body else pruned, after
            case ex.AnyOrder():
                members = (*expr.items, expr.other)
                *items, other = (prune(each, scan.after(","))[0] for each in members)
                return _with_members(expr, tuple(items), other), scan
        return expr, scan

    return prune(state, scan)[0]


def _with_members(state: ex.AnyOrder, items: tuple[Expr, ...], other: Expr) -> Expr:
    left = [at for at, item in enumerate(items) if item is not NOTHING and not state.used >> at & 1]
    lacks_one = state.order.required & ~state.used & ~sum(1 << at for at in left)
    if lacks_one or (other is NOTHING and state.count + len(left) < state.order.least):
        return NOTHING
    fields = (items, other, state.separator, state.order, state.used, state.count)
    return ex.make(ex.AnyOrder, fields, (), state.nullable)
