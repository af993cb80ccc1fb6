"""Searches one source for each of a grammar's quotes, sharing indexes and matchers among them."""

from functools import cache, partial
from time import thread_time

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.decode.spelling import Speller
from endstop.grammar_cache.decode.tracking import TOO_HARD
from endstop.grammar_cache.language.expressions import Expr, SourceRun
from endstop.grammar_cache.quotes.encoded_index import EncodedIndex
from endstop.grammar_cache.quotes.matching import RunMatcher, matcher_of
from endstop.grammar_cache.quotes.runs import Runs
from endstop.grammar_cache.source.index import Index
from endstop.grammar_cache.source.indexing import build_index

_MAX_SECONDS = 60
_BYTES_PER_CHARACTER = 40
"""The approximate memory of an index and its encoding."""


class SourceSearch:
    def __init__(self, source: str, speller: Speller, quotes: list[SourceRun]) -> None:
        self._index_of = cache(partial(build_index, source))
        self._speller = speller
        self._deadline = thread_time() + _MAX_SECONDS
        self._encoded: dict[str, EncodedIndex] = {}
        self._matchers: dict[tuple[Index, Expr], RunMatcher] = {}
        self._runs: dict[tuple[str, Expr, int, int | None], Runs] = {}
        self.runs = {(quote.item, quote.rule): self._runs_of(quote) for quote in quotes}

    @property
    def size_bytes(self) -> int:
        characters = sum(len(each.index.text) for each in self._encoded.values())
        parts: list[RunMatcher | Runs] = [*self._matchers.values(), *self._runs.values()]
        return _BYTES_PER_CHARACTER * characters + sum(each.size_bytes for each in parts)

    def _runs_of(self, quote: SourceRun) -> Runs:
        """The first quote of a kind builds an index. Each new pattern or length limit scans it."""
        rule, spelling = quote.rule, quote.rule.spelling
        index = self._index_of("text" if spelling in ("json", "raw") else spelling)
        if spelling not in self._encoded:
            self._encoded[spelling] = EncodedIndex(index, spelling == "json", self._speller)
            _ = index.by_first_char  # Sort now, and not on the step thread.
        if (index, quote.item) not in self._matchers:
            self._matchers[index, quote.item] = matcher_of(index, quote.item)
        if (key := (spelling, quote.item, rule.least, rule.most)) not in self._runs:
            encoded, matcher = self._encoded[spelling], self._matchers[index, quote.item]
            try:
                self._runs[key] = Runs(encoded, matcher, rule, self._deadline)
            except TOO_HARD:
                raise BadRequest(
                    f"The source is too long to search for the pattern at #{rule.pointer}. "
                    "Anchor the pattern with ^ and $, or use `maxLength` in place of its {m,n}."
                ) from None
        return self._runs[key]
