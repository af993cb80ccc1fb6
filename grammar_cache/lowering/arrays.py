"""The grammar between an array's brackets."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import product
from math import comb, prod
from typing import TYPE_CHECKING

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr
from endstop.grammar_cache.lowering.lists import MAX_STATES
from endstop.grammar_cache.schema import forms
from endstop.grammar_cache.schema.forms import Arrays, Node, Numbers, Values

if TYPE_CHECKING:
    from endstop.grammar_cache.lowering.values import Lowering


def items(form: Arrays, lowering: "Lowering") -> Expr:
    lists = lowering.lists
    if form.unique and form.count.reaches(2):
        if (distinct := _distinct_items(form, lowering)) is not None:
            return distinct
        lowering.loosened.add(form.unique)
    counter_states = [
        2 * (max(wanted.count.least, wanted.count.most or 0) + 1) for wanted in form.contains
    ]
    horizon = max(len(form.prefix), form.count.least, form.count.most or 0)
    if form.contains and (horizon + 1) * prod(counter_states) > MAX_STATES:
        lowering.loosened.update(wanted.origin for wanted in form.contains)
        form = replace(form, contains=())

    # A state is the number of items so far, then the number that match each `contains`.
    def moves(state: tuple[int, ...]) -> Iterator[tuple[Expr, tuple[int, ...] | None]]:
        index, *hits = state
        if not form.contains and index >= len(form.prefix):
            item, count = lowering.value(form.item(index)), form.count.after(index)
            if form.unique:
                yield lists.distinct_series(item, lists.gap, count), None
            else:
                yield lists.series(ex.cat(item, lists.gap), count), None
        elif form.count.reaches(index + 1):
            for choices in product(*map(_hit_or_miss, form.contains, hits)):
                node = forms.joined(form.item(index), *(node for node, _ in choices))
                yield (
                    ex.cat(lowering.value(node), lists.gap),
                    (min(index + 1, horizon), *(n for _, n in choices)),
                )

    def may_end(state: tuple[int, ...]) -> bool:
        counts = (form.count, *(wanted.count for wanted in form.contains))
        return all(n in count for n, count in zip(state, counts, strict=True))

    return lists.machine((0,) * (1 + len(form.contains)), moves, may_end)


def _hit_or_miss(wanted: forms.Contains, hits: int) -> list[tuple[Node, int]]:
    """The options for the next item, each with the number of `contains` matches after it."""
    if wanted.count.most is None:
        return [(forms.ANYTHING, hits)] + [(wanted.node, hits + 1)] * (hits < wanted.count.least)
    miss = (forms.Excluding(wanted.node, wanted.origin),)
    return [(miss, hits), *[(wanted.node, hits + 1)] * (hits < wanted.count.most)]


def _distinct_items(form: Arrays, lowering: "Lowering") -> Expr | None:
    """`uniqueItems` over a small set of values, or else None. A state is the values used so far."""
    found = (_few_values(form.item(i), lowering) for i in range(len(form.prefix) + 1))
    options = [values for values in found if values is not None]
    if form.contains or len(options) <= len(form.prefix):
        return None
    size = len(frozenset().union(*options))
    if size < form.count.least:
        return ex.NOTHING
    if sum(comb(size, n) for n in range(min(size, 12) + 1) if form.count.reaches(n)) > MAX_STATES:
        return None

    def moves(used: frozenset[str]) -> Iterator[tuple[Expr, frozenset[str]]]:
        if form.count.reaches(len(used) + 1):
            values = options[min(len(used), len(form.prefix))]
            for text in sorted(values.keys() - used):
                yield ex.cat(values[text], lowering.lists.gap), used | {text}

    return lowering.lists.machine(frozenset[str](), moves, lambda used: len(used) in form.count)


def _few_values(node: Node, lowering: "Lowering") -> dict[str, Expr] | None:
    """Each value's spellings."""
    values: dict[str, Expr] = {}
    for form in lowering.forms(node):
        match form:
            case _ if forms.quote_of(form):
                return None
            case Values():
                values |= {
                    t: ex.lexeme(lowering.scalar(replace(form, texts=frozenset({t}))))
                    for t in form.texts
                }
            case Numbers(integer=True, low=(low, _), high=(high, _)) if high - low < MAX_STATES:
                whole = range(int(low), int(high) + 1)
                values |= {str(n): ex.text(str(n)) for n in whole if Fraction(n) in form}
            case _:
                return None
    return values
