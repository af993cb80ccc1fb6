"""The grammar between an array's brackets."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from math import prod

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr
from endstop.grammar_cache.lowering.lists import MAX_STATES, Lists
from endstop.grammar_cache.schema import forms
from endstop.grammar_cache.schema.forms import Arrays, Node

_MAX_COUPLED_ITEMS = 16
"""In a coupled set, an early item can take a value that a later one needs, so masks search ahead.

With more required items than this, the search gives up on valid values. Each item is then only kept
from repeating an earlier one.
"""


def items(form: Arrays, lists: Lists, value: Callable[[Node], Expr], quoting: bool) -> Expr:
    """The grammar between the brackets. `value` gives the grammar of an item."""
    is_set = form.unique and form.count.reaches(2)
    after_item = ex.cat(ex.FRESH, lists.gap) if is_set else lists.gap
    counter_states = [
        2 * (max(wanted.count.least, wanted.count.most or 0) + 1) for wanted in form.contains
    ]
    horizon = max(len(form.prefix), form.count.least, form.count.most or 0)
    if form.contains and (horizon + 1) * prod(counter_states) > MAX_STATES:
        lists.loosened.update(wanted.origin for wanted in form.contains)
        form = replace(form, contains=())

    # A state is the number of items so far, then the number that match each `contains`.
    def moves(state: tuple[int, ...]) -> Iterator[tuple[Expr, tuple[int, ...] | None]]:
        index, *hits = state
        if not form.contains and index >= len(form.prefix):
            item, count = value(form.item(index)), form.count.after(index)
            if is_set:
                yield lists.distinct_series(item, after_item, count), None
            else:
                yield lists.series(ex.cat(item, lists.gap), count), None
        elif form.count.reaches(index + 1):
            for choices in product(*map(_hit_or_miss, form.contains, hits)):
                node = forms.all_of(form.item(index), *(node for node, _ in choices))
                after = (min(index + 1, horizon), *(n for _, n in choices))
                yield ex.cat(value(node), after_item), after

    def may_end(state: tuple[int, ...]) -> bool:
        counts = (form.count, *(wanted.count for wanted in form.contains))
        return all(n in count for n, count in zip(state, counts, strict=True))

    inside = ex.cat(lists.gap, lists.machine((0,) * (1 + len(form.contains)), moves, may_end))
    if not is_set:
        return inside
    lists.left_to_masks.add("uniqueItems")
    demanding = form.count.least > 1 or any(wanted.count.least for wanted in form.contains)
    # Quotes are coupled too, since a source's values aren't known until a request brings it.
    differ = bool(form.prefix or form.contains) or quoting
    if differ and form.count.least > _MAX_COUPLED_ITEMS:
        return lists.without_repeats(inside, demanding=False)
    return lists.without_repeats(inside, demanding, coupled=demanding and differ)


def _hit_or_miss(wanted: forms.Contains, hits: int) -> list[tuple[Node, int]]:
    """The options for the next item, each with the number of `contains` matches after it."""
    if wanted.count.most is None:
        return [(forms.ANYTHING, hits)] + [(wanted.node, hits + 1)] * (hits < wanted.count.least)
    miss = (forms.Excluding(wanted.node, wanted.origin),)
    return [(miss, hits), *[(wanted.node, hits + 1)] * (hits < wanted.count.most)]
