"""Binds a compiled grammar to a request's source."""

import threading
from contextlib import suppress
from dataclasses import replace

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.backends.interface import Matcher
from endstop.grammar_cache.decode.guides import Grammar, Replies
from endstop.grammar_cache.decode.masking import Masks, remember
from endstop.grammar_cache.decode.stepping import Guide
from endstop.grammar_cache.decode.tracking import TOO_HARD
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import Automaton, trimmed
from endstop.grammar_cache.language.expressions import NOTHING, Expr, SourceRun
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.language.traversal import descendants, rewriter
from endstop.grammar_cache.options import MIB
from endstop.grammar_cache.quotes.automaton import RunsByQuote, SourceAutomaton
from endstop.grammar_cache.quotes.guides import QuotingGuide, RetractingGuide
from endstop.grammar_cache.quotes.lists import ListAutomaton, quoting_lists
from endstop.grammar_cache.quotes.masking import SourceMasks
from endstop.grammar_cache.quotes.searching import SourceSearch
from endstop.grammar_cache.quotes.sharing import SharedMasks
from endstop.grammar_cache.quotes.tracking import SourceTracker

_CACHED_SOURCES = 4
_MAX_CACHED_LENGTH = 100_000
_CACHED_VARIANTS = 16
_MAX_MEMO_BYTES = 32 * MIB
_PRIVATE_USE = 0xF0000  # Characters from here on are placeholders for quotes.


class QuotingGrammar(Grammar):
    """A base grammar, which treats a quote as any value. `bind` gives one that enforces quotes."""

    def __init__(
        self, masks: Masks, matcher: Matcher | None, loaded_bytes: int, quoting: Language
    ) -> None:
        super().__init__(masks, matcher, loaded_bytes)
        self._quoting = quoting
        parts = descendants(quoting.root, *quoting.rules.values())
        self._quotes = [part for part in parts if isinstance(part, SourceRun)]
        self._lists = quoting_lists(quoting.rules)
        self._lock = threading.Lock()
        self._bound: dict[str, BoundGrammar] = {}
        self._variants: dict[frozenset[Expr], SharedMasks] = {}
        """Keyed by `_absent`. Sources that lack the same things share a grammar and its masks."""

    @property
    def size_bytes(self) -> int:
        with self._lock:
            kept: list[BoundGrammar | SharedMasks] = [*self._bound.values()]
            kept += self._variants.values()
        return super().size_bytes + sum(each.size_bytes for each in kept)

    def bind(self, source: str) -> "BoundGrammar":
        """This indexes the whole source, so call it off the event loop and the step thread."""
        if (bound := self._bound.get(source)) is None:
            search = SourceSearch(source, self.tokens.speller, self._quotes)
            absent = self._absent(search.runs)
            variant = self._variants.get(absent) or self._variant(absent, search.runs)
            bound = BoundGrammar(self, variant, search, self._lists)
            with self._lock:
                remember(self._variants, absent, variant, _CACHED_VARIANTS)
                if len(source) <= _MAX_CACHED_LENGTH:
                    remember(self._bound, source, bound, _CACHED_SOURCES)
        return bound

    def _absent(self, runs: RunsByQuote) -> frozenset[Expr]:
        """The quotes that match nothing in the source, and the lists that it has too little for."""
        absent: set[Expr] = {q for q in self._quotes if not len(runs[q.item, q.rule].starts)}
        if self._lists:
            automaton = ListAutomaton(self._quoting, runs, self._lists)
            automaton.memo_limit = _MAX_MEMO_BYTES
            with suppress(*TOO_HARD):
                for each in map(ex.ref, self._lists):
                    if "," in (automaton.shortest(each) or "") and automaton.closing(each) is None:
                        absent.add(each)
        return frozenset(absent)

    def _variant(self, absent: frozenset[Expr], runs: RunsByQuote) -> SharedMasks:
        """Prune whatever needs an absent quote or list, so that no reply meets a dead end."""
        language = self._quoting
        rules = {r: NOTHING if ex.ref(r) in absent else body for r, body in language.rules.items()}
        root, rules = trimmed(language.root, SourceAutomaton(replace(language, rules=rules), runs))
        if root is NOTHING:
            raise BadRequest(self._refusal(absent), "structured_outputs.source", "nothing_to_quote")
        return SharedMasks(self.masks, replace(language, root=root, rules=rules))

    def _refusal(self, absent: frozenset[Expr]) -> str:
        lacking = [quote for quote in self._quotes if quote in absent]
        needed = self._needed(lacking, self._quoting.root)
        if needed or len(lacking) == len(absent):
            return (
                f"The source has nothing that {_pointers(needed or lacking)} could quote, and the "
                "value is required. Allow null for it, or make it optional."
            )
        lists = (each for each in absent if isinstance(each, ex.Ref))
        needed = [quote for each in lists for quote in self._needed(self._quotes, each)]
        return (
            f"The source has too few places that {_pointers(needed)} could quote to fill the list. "
            "A field can quote each place only once. Lower the list's `minItems`."
        )

    def _needed(self, quotes: list[SourceRun], root: Expr) -> list[SourceRun]:
        """The given quotes that appear in a shortest match of `root`."""
        marks: dict[Expr, str] = {quote: chr(_PRIVATE_USE + n) for n, quote in enumerate(quotes)}

        def marked(expr: Expr) -> Expr | None:
            return ex.text(marks[expr]) if expr in marks else expr if expr.regular else None

        rewrite = rewriter(marked)
        rules = {rule: rewrite(body) for rule, body in self._quoting.rules.items()}
        shortest = Automaton(rules).shortest(rewrite(root)) or ""
        return [quote for quote in quotes if marks[quote] in shortest]


class BoundGrammar:
    """Implements the contract's `Grammar` for one source."""

    def __init__(
        self, base: Grammar, shared: SharedMasks, search: SourceSearch, lists: frozenset[int]
    ) -> None:
        self._guide_class = RetractingGuide if lists else QuotingGuide
        self.tracker = SourceTracker(shared, search.runs, lists)
        self._masks = SourceMasks(base, shared, self.tracker)
        self.replies = Replies(base.tokens, self.tracker, shared.shortest)
        shared.shortest = self.replies.shortest
        self.shortest_tokens = self.replies.shortest_tokens
        self.completeness = base.completeness
        self._search = search

    @property
    def size_bytes(self) -> int:
        return self._search.size_bytes + self.tracker.size_bytes

    def guide(self, budget: int | None, stop_repetition: bool = False) -> Guide:
        return self.replies.guide(self._guide_class(self._masks), budget, stop_repetition)


def _pointers(quotes: list[SourceRun]) -> str:
    return ", ".join(sorted({f"#{quote.rule.pointer}" for quote in quotes}))
