"""Lists whose items come in any order, each at most once, as an object's keys do.

With `a` required and then `b` and `c` optional, the states are `a` alone and `a` with each subset
of the others. There are exponentially many states, so each is unfolded when a reply reaches it.
"""

from collections.abc import Callable, Iterator

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, AnyOrder, Expr


def unfolded(state: AnyOrder) -> Expr:
    """An expression for the next item and what follows it. It never matches the empty text."""
    options = (ex.cat(item, after) for item, after in _moves(state))
    return ex.cat(state.separator if state.count else EMPTY, ex.alt(*options))


def _moves(state: AnyOrder) -> Iterator[tuple[Expr, AnyOrder]]:
    order, shut = state.order, state.order.gates & ~state.used
    count = min(state.count + 1, max(order.least, order.most or 0, 1))
    listed = state.items[: (shut & -shut).bit_length()] if shut else state.items
    options = [(item, 1 << i) for i, item in enumerate(listed) if not state.used >> i & 1]
    if state.other is not NOTHING and (order.others_early or not shut):
        options.append((state.other, 0))
    for item, bit in options:
        missing = (order.required & ~(state.used | bit)).bit_count()
        if order.most is None or state.count + 1 + missing <= order.most:
            fields = (state.items, state.other, state.separator, order, state.used | bit, count)
            yield item, ex.make(AnyOrder, fields, (), not missing and count >= order.least)


def completion(state: AnyOrder, text: Callable[[Expr], str | None]) -> str | None:
    """The text of the missing required items, and of the shortest others if more are needed."""
    unused = [i for i in range(len(state.items)) if not state.used >> i & 1]
    texts = {i: found for i in unused if (found := text(state.items[i])) is not None}
    chosen = [i for i in unused if state.order.required >> i & 1]
    if lacking := max(state.order.least - state.count - len(chosen), 0):
        chosen += sorted(texts.keys() - chosen, key=lambda i: (len(texts[i]), i))[:lacking]
    parts = [texts.get(i) for i in sorted(chosen)]
    parts += [text(state.other)] * (state.order.least - state.count - len(parts))
    separator = text(state.separator) or ""
    if None in parts:
        return None
    return separator * bool(state.count and parts) + separator.join(filter(None, parts))


def free_items(state: AnyOrder) -> int:
    """How many items have no fixed place."""
    return len(state.items) - state.order.gates.bit_count()


def stages(state: AnyOrder) -> Iterator[tuple[list[int], int | None]]:
    """Yield the free items that may come before each gate, and that gate, or None for the end."""
    free: list[int] = []
    for index in range(len(state.items)):
        if state.order.gates >> index & 1:
            yield list(free), index
        else:
            free.append(index)
    yield free, None


def relaxed(state: AnyOrder) -> Expr:
    """A wider list, in which the free items may be repeated or left out, and aren't counted."""
    parts, separator = list[Expr](), state.separator
    for free, gate in stages(state):
        other = state.other if gate is None or state.order.others_early else NOTHING
        item = ex.alt(*(state.items[index] for index in free), other)
        more = ex.repeat(ex.cat(separator, item))
        if parts:
            parts += [more] if gate is None else [more, separator, state.items[gate]]
        elif gate is None:
            return ex.repeat(ex.cat(item, more), int(not state.nullable), 1)
        else:
            parts = [ex.repeat(ex.cat(item, separator)), state.items[gate]]
    return ex.cat(*parts)
