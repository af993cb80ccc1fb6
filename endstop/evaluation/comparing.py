"""Compares an answer with its label, one scalar at a time."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product, zip_longest
from typing import Any, Final

from endstop.batch import exact_numbers
from endstop.evaluation.allowed import Allowed
from endstop.evaluation.conversion import is_blank
from endstop.evaluation.equality import is_same
from endstop.grammar_cache.schema.dialect import pointer_step

_ABSENT: Final = object()
_Pair = tuple[int | None, int | None]
"""The index of a label's item and of an answer's. An item that has no partner is beside None."""


@dataclass(frozen=True)
class Comparison:
    field: str
    """The pointer with * for each list index, as in /items/*/name. The root is ""."""
    pointer: str | None
    """The scalar's place in the answer, or None if only the label has one."""
    expected: Any
    answered: Any
    """Either side is None if it is absent, and may be a list or an object if the other isn't."""
    right: bool


def is_value(side: Any) -> bool:
    """Whether one side of a comparison counts towards precision or recall."""
    return not (is_blank(side) or isinstance(side, dict | list))


def compare(expected: Any, answered: Any, schema: Any) -> list[Comparison]:
    """`schema` is None for a choice or a regex, whose replies must match exactly."""
    allowed = Allowed.by({"const": expected} if schema is None else schema)
    return list(_compare(expected, answered, allowed, "", ""))


def unanswered(expected: Any, schema: Any) -> list[Comparison]:
    """The comparisons of a row that failed. It has no values, and is never wholly right."""
    found = list(_compare(expected, _ABSENT, Allowed.by(schema), "", ""))
    return found + [Comparison("", None, None, None, False)] * all(each.right for each in found)


def _compare(
    expected: Any, answered: Any, allowed: Allowed, field: str, pointer: str
) -> Iterator[Comparison]:
    def as_kind(kind: type) -> list[Any]:
        return [side if isinstance(side, kind) else kind() for side in (expected, answered)]

    if _is_scalar(expected) or _is_scalar(answered):
        one, other = (None if side is _ABSENT else side for side in (expected, answered))
        if is_value(one) and is_value(other):
            right = is_same(one, other, allowed)
        else:
            right = _is_empty(one) and _is_empty(other)
        yield Comparison(field, pointer if _is_scalar(answered) else None, one, other, right)
    labelled, written = as_kind(dict)
    for key in labelled | written:
        step, sides = pointer_step(key), (labelled.get(key, _ABSENT), written.get(key, _ABSENT))
        yield from _compare(*sides, allowed.inside(key), f"{field}/{step}", f"{pointer}/{step}")
    labelled, written = as_kind(list)
    for left, at in _pairs(labelled, written, allowed) if labelled or written else ():
        sides = _ABSENT if left is None else labelled[left], _ABSENT if at is None else written[at]
        inner = allowed.inside((left if at is None else at) or 0)
        yield from _compare(*sides, inner, f"{field}/*", f"{pointer}/{at}")


def _pairs(expected: list[Any], answered: list[Any], allowed: Allowed) -> list[_Pair]:
    """Pairs identical items, and then those that agree most. A tuple's items keep their places."""
    if allowed.tuple_length:
        return list(zip_longest(range(len(expected)), range(len(answered))))
    places, partners = defaultdict[str, deque[int]](deque), dict[int, int]()
    for left, item in enumerate(expected):
        places[exact_numbers.dumps(item)].append(left)
    for at, item in enumerate(answered):
        if same := places[exact_numbers.dumps(item)]:
            partners[at] = same.popleft()
    free = {left for each in places.values() for left in each}

    def disagreement(pair: tuple[int, int]) -> tuple[int, int]:
        found = list(_compare(expected[pair[0]], answered[pair[1]], allowed.inside(0), "", ""))
        agreed = sum(each.right and is_value(each.answered) for each in found)
        return -agreed, sum(not each.right for each in found)

    unpaired = [at for at in range(len(answered)) if at not in partners]
    for left, at in sorted(product(sorted(free), unpaired), key=disagreement):
        if left in free and at not in partners:
            partners[at] = left
            free.remove(left)
    pairs: list[_Pair] = [(partners.get(at), at) for at in range(len(answered))]
    return pairs + [(left, None) for left in sorted(free)]


def _is_scalar(side: Any) -> bool:
    return side is not _ABSENT and not isinstance(side, dict | list)


def _is_empty(side: Any) -> bool:
    if isinstance(side, dict | list):
        return all(map(_is_empty, side.values() if isinstance(side, dict) else side))
    return is_blank(side)
