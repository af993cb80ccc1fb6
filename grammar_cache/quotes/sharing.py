"""What all sources share: the steps that read no quote, and the masks of the tokens that read none.

Most of a reply is keys and punctuation, so a new source finds most of its work already done.
"""

from collections import defaultdict
from collections.abc import Generator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from endstop.grammar_cache.backends.interface import Mask
from endstop.grammar_cache.decode.masking import Cursor, Masks, remember
from endstop.grammar_cache.decode.spelling import Spelling
from endstop.grammar_cache.decode.tracking import LOST, UNTRACKED, Position, Tracker
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import NOTHING, Expr
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.language.traversal import rewriter
from endstop.grammar_cache.quotes.automaton import SharedSteps
from endstop.grammar_cache.quotes.openings import Entries, starts_with_json_quote
from endstop.grammar_cache.quotes.prefix_trie import trie_of

CACHE_SIZE = 192
_MAX_TRIED = 4096
"""If more tokens than this might enter a quote, all are masked. Shorter ones spell the same."""


class Outside(NamedTuple):
    """What may come next at a position where no quote has begun."""

    mask: Mask
    """The tokens that read no quote. The array is shared, so it is read-only."""
    entries: list[Entries]
    others: list[int]
    """Other tokens that may lead into a quote, such as those that could enter two."""
    is_whole: bool
    """True if no token reads a quote, so that `mask` is the mask for every source."""


class SharedMasks:
    """The masks of the tokens that read no part of a quote. These don't depend on the source."""

    def __init__(self, base: Masks, language: Language) -> None:
        self.language = language
        self.tracker = Tracker(language)
        self.steps = SharedSteps()
        self.shortest: Spelling | None = None
        """The latest source's shortest reply, which the next source's is likely to equal."""
        self.known: dict[tuple[Position, Position | None], Outside] = {}
        """The results of `outside`, keyed by its positions."""
        self._leaving: dict[Expr, Entries] = {}
        self._tokens = base.tokens
        self._masks = Masks(base.tokens, self.tracker, None, base.markers)
        self._unbounded = lru_cache(CACHE_SIZE)(_unbounded)

    @property
    def size_bytes(self) -> int:
        known = sum(
            each.mask.nbytes
            + sum(group.size_bytes for group in each.entries)
            + 40 * len(each.others)
            for each in list(self.known.values())
        )
        known += sum(each.size_bytes for each in list(self._leaving.values()))
        return self._masks.size_bytes + self.tracker.size_bytes + self.steps.size_bytes + known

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

    def outside(
        self, position: Position, base: Position | None, base_mask: Mask
    ) -> Generator[None, None, Outside]:
        """Like `fill`, but also finds the tokens that may lead into a quote."""
        if found := self.known.get((position, base)):
            return found
        tokens, own = self._tokens, (yield from self.fill(position, base, base_mask))
        own.flags.writeable = False
        rests, others = defaultdict[Expr, dict[int, bytes]](dict), list[int]()
        for token in self._candidates(own, base_mask):
            state, rest = self._up_to_a_quote(position, tokens.vocabulary.tokens[token])
            if state is None:
                others.append(token)
            elif state is not NOTHING:
                rests[state][token] = rest
            yield
        self.tracker.start_task()
        trie = trie_of(tokens.speller)
        entries = [Entries(*each, trie, self.tracker) for each in rests.items()]
        self.tracker.start_task()
        reads_none = not (entries or others or self.tracker.next_quotes(position.state))
        found = Outside(own, entries, others, reads_none and bool(own.any()))
        # An untracked position doesn't tell what the base mask is.
        if base is not UNTRACKED:
            remember(self.known, (position, base), found, CACHE_SIZE)
        return found

    def leaving(self, state: Expr) -> Entries:
        """The tokens that may hold all of the quote that starts in the state, and its end."""
        if (found := self._leaving.get(state)) is None:
            texts, by_value = self._tokens.vocabulary.tokens, self._tokens.by_text_before('"')
            rests = {token: texts[token] for tokens in by_value.values() for token in tokens}
            self.tracker.start_task()
            found = Entries(state, rests, trie_of(self._tokens.speller), self.tracker)
            remember(self._leaving, state, found, CACHE_SIZE)
        return found

    def _candidates(self, own: Mask, base_mask: Mask) -> list[int]:
        """The tokens that only a quote could allow, and that start as an allowed token does."""
        tokens, others = self._tokens, base_mask & ~own
        if not others.any():
            return []
        starting = np.isin(tokens.first_bytes, tokens.first_bytes[tokens.ids(own)])
        ids = tokens.ids(others & tokens.mask(starting))
        return ids.tolist() if len(ids) <= _MAX_TRIED else []

    def _up_to_a_quote(self, position: Position, text: bytes) -> tuple[Expr | None, bytes]:
        """The state in which the text reaches a quote, and the rest of the text.

        The state is `NOTHING` if the text is refused before that, and None if it is no simple case.
        """
        for at in range(len(text)):
            # In a list, what may follow a quote depends on what is left to quote.
            if starts_with_json_quote(position) and b"[" not in text[:at]:
                return position.state, text[at:]
            self.tracker.start_task()
            if self.tracker.next_quotes(position.state):
                break
            if (position := self.tracker.after(position, text[at : at + 1])) in (LOST, UNTRACKED):
                break
        return NOTHING if position is LOST else None, b""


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
