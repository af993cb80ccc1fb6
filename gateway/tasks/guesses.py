"""Replaces a task's overruled quotes with null.

A small model often writes a key and only then finds that the text has no value for it. It tries to
make one up, and the mask leads it to some quote instead. Such a quote is a guess, and is rarely
right. A fit turns this on if it helps on the held-out rows.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from endstop.grammar_cache.schema.dialect import pointer_step


def guessed_pointers(
    fields: Iterable[Mapping[str, Any]], closed: Iterable[str], nullable: Iterable[str]
) -> set[str]:
    """A closed value is overruled too, but only because the reply ran out of tokens."""
    candidates = {f"/{pointer_step(key)}" for key in nullable}.difference(closed)
    return {
        each["pointer"]
        for each in fields
        if each["pointer"] in candidates and "span" in each and "overruled" in each
    }


def with_nulls_at(text: str, places: Iterable[tuple[int, int]]) -> str:
    """Each place is a value's start and end, in bytes."""
    data = text.encode()
    for start, end in sorted(places, reverse=True):
        data = data[:start] + b"null" + data[end:]
    return data.decode()
