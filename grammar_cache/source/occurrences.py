"""Assigns each quote of a document to one occurrence of its value in the source."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from endstop.grammar_cache.source.index import CharSpan, Index

Field = tuple[str | None, ...]

_tuple_items = lru_cache(maxsize=1024)(re.compile(r"/(?:prefixItems|items)/\d+").findall)
_SPARE_OCCURRENCES = 1000
"""How many occurrences are considered, beyond the number that a field needs."""


@dataclass(frozen=True)
class Quote:
    field: Field
    index: Index
    spelling: str


def field_of(path: Iterable[str | None], schema_pointer: str) -> Field:
    """Identifies a field. `path` has a key for each object and None for each list.

    All items of a list are thus one field, as is one key across them. A tuple's items are separate.
    """
    return (*path, *_tuple_items(schema_pointer))


def assign_occurrences(quotes: Sequence[Quote]) -> list[CharSpan | None]:
    """Each quote's span, or None if its field has already used every occurrence of the value.

    A field's equal values get occurrences in the source's order. Given a choice, a value gets one
    that comes after the field's previous value and lies outside the field's longer values.
    """
    fields = defaultdict[Field, list[Quote]](list)
    for quote in quotes:
        fields[quote.field].append(quote)
    spans = {field: iter(_assign_in_field(own)) for field, own in fields.items()}
    return [next(spans[quote.field]) for quote in quotes]


def _assign_in_field(quotes: list[Quote]) -> list[CharSpan | None]:
    values = [(quote.index, quote.index.key(quote.spelling)) for quote in quotes]
    left = Counter(values)
    occurrences = {
        (index, key): list(islice(index.occurrences(key), count + _SPARE_OCCURRENCES))
        for (index, key), count in left.items()
    }
    # If the field has both "Ann" and "Ann Lee", prefer an "Ann" that stands alone.
    covered = set[int]()
    for value in sorted(occurrences, key=lambda value: -len(value[1])):
        apart = [span for span in occurrences[value] if covered.isdisjoint((span[0], span[1] - 1))]
        occurrences[value] = apart if len(apart) >= left[value] else occurrences[value]
        if len(occurrences) > 1:
            likely = occurrences[value][: 8 * left[value]]
            covered.update(at for span in likely for at in range(*span))
    spans, last = list[CharSpan | None](), 0
    for quote, value in zip(quotes, values, strict=True):
        left[value] -= 1
        free = occurrences[value]
        choices = free[: max(len(free) - left[value], 1)]
        later = bisect_left(choices, (last,))
        order = [*range(later, len(choices)), *range(later)]
        spelt = (at for at in order if quote.index.spells(free[at], quote.spelling))
        if (at := next(spelt, order[0] if order else None)) is None:
            spans.append(None)
            continue
        spans.append(free[at])
        last, occurrences[value] = free[at][1], free[at + 1 :]
    return spans
