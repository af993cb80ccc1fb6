"""Computes masks under quotes.

A mask is the union of the tokens that read no quote, which all sources share, and the tokens that
this source adds. Tokens that stay inside a quote are looked up in the index. Those that enter or
leave one are verified one at a time with the automaton.
"""

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np

from endstop.grammar_cache.backends.interface import Mask
from endstop.grammar_cache.decode.masking import Cursor, Masks, remember, too_ambiguous
from endstop.grammar_cache.decode.stepping import GrammarCore
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, Position, Tracker, run_to_end
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import NOTHING, Expr, SourceRun
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.language.traversal import rewriter
from endstop.grammar_cache.quotes.runs import BegunRun, Runs
from endstop.grammar_cache.quotes.tracking import SourceTracker
from endstop.grammar_cache.source.folding import folded

_CACHE_SIZE = 192
_FEW_TOKENS = 64
_MAX_TRIED = 4096
"""If more tokens than this might enter a quote, all are masked. Shorter ones spell the same."""


class SharedMasks:
    """The masks of the tokens that read no part of a quote. These don't depend on the source."""

    def __init__(self, base: Masks, language: Language) -> None:
        self.language = language
        self.tracker = Tracker(language)
        self._tokens = base.tokens
        self._masks = Masks(base.tokens, self.tracker, None, base.markers)
        self._entering: dict[tuple[Position, Position | None], list[int]] = {}
        self._unbounded = lru_cache(_CACHE_SIZE)(_unbounded)

    @property
    def size_bytes(self) -> int:
        entering = 40 * sum(map(len, list(self._entering.values())))
        return self._masks.size_bytes + self.tracker.size_bytes + entering

    def fill(
        self, position: Position, base: Position | None, base_mask: Mask
    ) -> Generator[None, None, Mask]:
        """`position` has no begun quote. `base` is the reply's position in the base grammar."""
        state = position.state
        if state is NOTHING:
            return np.zeros_like(base_mask)
        # In a bounded string, each length is a new state, and would cost a walk of the whole
        # vocabulary. The base mask already enforces the bounds, so they are dropped here.
        if base and np.count_nonzero(base_mask) > len(base_mask) // 2:
            state = self._unbounded(state, base.state)
        cursor = Cursor(self._tokens, Position(state, position.partial), None)
        while (mask := self._masks.until(cursor, 0)) is None:
            yield
        return mask & base_mask

    def entering(
        self, position: Position, base: Position | None, base_mask: Mask, own: Mask
    ) -> list[int]:
        """The tokens that start outside a quote and may lead into one, sorted by their text."""
        if (found := self._entering.get((position, base))) is None:
            tokens, found = self._tokens, []
            if (others := base_mask & ~own).any():
                starting = np.isin(tokens.first_bytes, tokens.first_bytes[tokens.ids(own)])
                ids = tokens.ids(others & tokens.mask(starting))
                found = ids.tolist() if len(ids) <= _MAX_TRIED else []
            found.sort(key=tokens.vocabulary.tokens.__getitem__)
            remember(self._entering, (position, base), found, _CACHE_SIZE)
        return found


class SourceMasks:
    def __init__(self, base: GrammarCore, shared: SharedMasks, tracker: SourceTracker) -> None:
        self.base = base
        self.tracker = tracker
        self._tokens = base.tokens
        self._shared = shared
        self._openings: dict[tuple[Runs, str], tuple[Mask, list[int]]] = {}
        self._entered: dict[tuple[Position, Position | None], list[int]] = {}
        # A quote's first tokens may be most of the vocabulary, too many to find during a step.
        runs = tracker.quoting.runs.items()
        for each, follower in {(each, rule.follower) for (_, rule), each in runs}:
            inside, leaving = self._tokens_of(each.openings, follower)
            mask = _set_bits(np.zeros_like(self._tokens.ordinary), inside)
            self._openings[each, follower] = mask, leaving

    @cached_property
    def first_mask(self) -> Mask:
        def at(position: Position) -> Mask:
            return run_to_end(self.fill(position, None, self.base.first_mask))

        mask = at(start := self.tracker.start)
        if self._tokens.vocabulary.drops_leading_space:
            return mask & self._tokens.unspaced | at(Position(ex.cat(ex.text(" "), start.state)))
        return mask

    def fill(
        self, position: Position, base: Position | None, base_mask: Mask
    ) -> Generator[None, None, Mask]:
        """Yields wherever it can be paused."""
        tracker, texts = self.tracker, self._tokens.vocabulary.tokens
        tracker.start_task()
        try:
            outside = tracker.outside_quotes(position)
            mask = yield from self._shared.fill(outside, base, base_mask)
            tracker.start_task()
            quotes, unverified = tracker.quoting.runs_at(position.state), set[int]()
            if not any(isinstance(run, BegunRun) for run in quotes):
                unverified.update((yield from self._entering(outside, base, base_mask, mask)))
            for run in quotes:
                unverified |= yield from self._fill_run(position, run, mask)
        except TOO_HARD:
            raise too_ambiguous() from None
        tried = sorted(_allowed_by(unverified, base_mask), key=texts.__getitem__)
        return _set_bits(mask, (yield from self._viable(position, tried)))

    def _entering(
        self, outside: Position, base: Position | None, base_mask: Mask, own: Mask
    ) -> Generator[None, None, list[int]]:
        """The tokens that lead into a quote of this source, ignoring what lists have used up."""
        if (found := self._entered.get((outside, base))) is None:
            tried = self._shared.entering(outside, base, base_mask, own)
            found = yield from self._viable(outside, tried)
            remember(self._entered, (outside, base), found, _CACHE_SIZE)
        return found

    def _fill_run(
        self, position: Position, run: SourceRun, mask: Mask
    ) -> Generator[None, None, set[int]]:
        """Set the tokens that surely stay in the run. Returns those that must be verified."""
        automaton, follower, unverified = self.tracker.quoting, run.rule.follower, set[int]()
        runs, dead_ends = automaton.runs_of(run), automaton.dead_ends(position.state, run)
        own = np.zeros_like(mask) if dead_ends else mask
        if isinstance(run, BegunRun) or position.partial:
            for chunk, (sure, unsure) in enumerate(runs.ahead(run, position.partial)):
                inside, leaving = self._tokens_of(sure, follower)
                _set_bits(own, inside)
                unverified.update(leaving)
                if unsure := unsure - sure:
                    unverified |= set(chain(*self._tokens_of(unsure, follower))).difference(inside)
                if chunk:
                    yield from self.tracker.pause()
        else:
            opening, leaving = self._openings[runs, follower]
            own |= opening
            unverified.update(leaving)
        if dead_ends:
            risky = self._toward_dead_ends(dead_ends, run, runs, position.partial, own)
            unverified.update(risky)
            mask |= own & ~_set_bits(np.zeros_like(own), risky)
        return unverified

    def _toward_dead_ends(
        self, values: Sequence[str], run: SourceRun, runs: Runs, partial: bytes, own: Mask
    ) -> list[int]:
        """The tokens of `own` that may keep the quote a prefix of one of the values."""
        spell, key = runs.encoded.spell, folded(run.text)
        # Text that mixes folded and verbatim spellings is no literal prefix of any value.
        is_along = run.text and any(folded(value).startswith(key[:-1]) for value in values)
        if is_along and len(few := self._tokens.ids(own)) <= _FEW_TOKENS:
            return list(few.tolist())
        written = (spell(run.text) + run.escape).encode() + partial
        encoded = (spell(value).encode() for value in values)
        rests = {each[len(written) :] for each in encoded if each.startswith(written)}
        return _allowed_by(self._tokens_of(rests, run.rule.follower)[0], own)

    def _tokens_of(self, texts: set[bytes], follower: str) -> tuple[list[int], list[int]]:
        """The tokens that are a prefix of a text, and those with `follower` after a prefix."""
        ids, leaving = self._tokens.speller.ids, self._tokens.by_text_before(follower)
        prefixes = set[bytes]()
        for text in texts:
            while text and text not in prefixes:
                prefixes.add(text)
                text = text[:-1]
        return (
            [ids[prefix] for prefix in prefixes if prefix in ids],
            [token for prefix in prefixes if prefix in leaving for token in leaving[prefix]],
        )

    def _viable(self, start: Position, ordered: list[int]) -> Generator[None, None, list[int]]:
        """The tokens that the grammar accepts. They come sorted by text, to skip dead prefixes."""
        tracker, dead, known = self.tracker, None, {b"": start}
        viable = []
        for token in ordered:
            text = self._tokens.vocabulary.tokens[token]
            if dead and text.startswith(dead):
                continue
            with suppress(*TOO_HARD):
                for size in range(1, len(text) + 1):
                    if (prefix := text[:size]) not in known:
                        known[prefix] = tracker.step(known[prefix[:-1]], prefix[-1:])
                    if known[prefix] is LOST:
                        dead = prefix
                        break
                else:
                    if tracker.is_viable(known[text]):
                        viable.append(token)
            yield from tracker.pause()
        return viable


def _set_bits(mask: Mask, tokens: list[int]) -> Mask:
    """Modifies the mask in place, and returns it."""
    if len(tokens) <= _FEW_TOKENS:
        data = mask.data.cast("B")
        for token in tokens:
            data[token >> 3] |= 1 << (token & 7)
    else:
        ids = np.array(tokens, np.uint32)
        np.bitwise_or.at(mask.view(np.uint32), ids >> 5, np.uint32(1) << (ids & 31))
    return mask


def _allowed_by(tokens: Iterable[int], mask: Mask) -> list[int]:
    words = mask.data
    return [token for token in tokens if words[token >> 5] >> (token & 31) & 1]


def _unbounded(state: Expr, base: Expr) -> Expr:
    """Drop the repetition bounds in the state's first part, if `base` starts with that part."""

    def widen(expr: Expr) -> Expr | None:
        if isinstance(expr, ex.Repeat) and expr.most != 1:
            return ex.repeat(rewrite(expr.item))
        return expr if isinstance(expr, ex.Not) else None

    while isinstance(base, ex.Cat | ex.Delimited):
        base = base.head if isinstance(base, ex.Cat) else base.item
    if isinstance(state, ex.Cat) and state.head is base and base.regular:
        rewrite = rewriter(widen)
        with suppress(RecursionError):
            return ex.cat(rewrite(base), state.tail)
    return state
