"""A source, with each of its indexes made when it is first needed."""

from collections import defaultdict

from endstop.grammar_cache.source.dates import read_dates
from endstop.grammar_cache.source.index import CharSpan, Index, Table
from endstop.grammar_cache.source.numbers import NumberIndex
from endstop.grammar_cache.source.text import TextIndex
from endstop.grammar_cache.source.times import read_moments, read_times

_READERS = {"date": read_dates, "time": read_times, "date-time": read_moments}


class Source:
    def __init__(self, text: str) -> None:
        self._text = text
        self._indexes: dict[str, Index] = {}

    def index(self, kind: str) -> Index:
        """The kind is "text", "number", "date", "time" or "date-time"."""
        if kind not in self._indexes:
            self._indexes[kind] = self._make(kind)
        return self._indexes[kind]

    def _make(self, kind: str) -> Index:
        if kind not in _READERS:
            return NumberIndex(self._text) if kind == "number" else TextIndex(self._text)
        places = defaultdict[str, list[CharSpan]](list)
        for value, span in _READERS[kind](self._text):
            places[value].append(span)
        return Table(places, places)
