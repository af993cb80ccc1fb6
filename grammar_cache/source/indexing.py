"""Builds each kind of index of a source."""

from collections import defaultdict

from endstop.grammar_cache.source.dates import read_dates
from endstop.grammar_cache.source.index import CharSpan, Index, ValueIndex
from endstop.grammar_cache.source.numbers import NumberIndex
from endstop.grammar_cache.source.text import TextIndex
from endstop.grammar_cache.source.times import read_datetimes, read_times

_READERS = {"date": read_dates, "time": read_times, "date-time": read_datetimes}


def build_index(source: str, kind: str) -> Index:
    """`kind` is "text", "number", "date", "time" or "date-time"."""
    if kind not in _READERS:
        return NumberIndex(source) if kind == "number" else TextIndex(source)
    occurrences = defaultdict[str, list[CharSpan]](list)
    for value, span in _READERS[kind](source):
        occurrences[value].append(span)
    return ValueIndex(occurrences, occurrences)
