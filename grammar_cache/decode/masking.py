"""Gives the mask at a position: from a cache, from the backend, or from our own automaton."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from copy import copy
from functools import cached_property
from time import perf_counter, thread_time

import numpy as np
from numpy.typing import ArrayLike, NDArray

from endstop.contract.errors import Unsatisfied
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.backends.interface import GaveUp, GrammarBackend, Mask, Matcher
from endstop.grammar_cache.decode.spelling import Speller
from endstop.grammar_cache.decode.token_trie import TokenTrie
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, UNTRACKED, Position, Tracker
from endstop.grammar_cache.decode.trie_walk import allowed_tokens
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.language.traversal import (
    irregular_parts,
    leading_to_recursion,
    references,
)

_CACHED_MASKS = 192
_MAX_PENDING_TOKENS = 32
_SLOW_SECONDS = 0.02
_POLL_SECONDS = 0.002
_MAX_CATCH_UP_SECONDS = 0.1
"""A matcher holds the GIL while it reads tokens. One that needs this long is given up."""

_slow_masks = ThreadPoolExecutor(16, "slow-masks")


class TokenTables:
    """What depends only on the vocabulary, shared by all grammars."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.speller = Speller(vocabulary)
        ordinary = [
            bool(t) and i not in vocabulary.special for i, t in enumerate(vocabulary.tokens)
        ]
        self.ordinary = self.mask(ordinary)
        self.unspaced = self.mask([not text.startswith(b" ") for text in vocabulary.tokens])
        self._before: dict[str, dict[bytes, list[int]]] = {}

    @cached_property
    def first_bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(
            b"".join(text[:1] or b"\0" for text in self.vocabulary.tokens), np.uint8
        )

    def by_text_before(self, char: str) -> dict[bytes, list[int]]:
        """The tokens that hold a character, by their text up to its first place after the start."""
        if char not in self._before:
            found, byte = defaultdict(list), char.encode()
            for text, token in self.speller.ids.items():
                if (index := text.find(byte, 1)) > 0:
                    found[text[:index]].append(token)
            self._before[char] = dict(found)
        return self._before[char]

    def ids(self, mask: Mask) -> NDArray[np.intp]:
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool))

    @cached_property
    def trie(self) -> TokenTrie:
        return TokenTrie(self.vocabulary)

    def mask(self, bits: ArrayLike) -> Mask:
        packed = np.packbits(np.asarray(bits), bitorder="little").tobytes()
        return np.frombuffer(packed.ljust(4 * self.vocabulary.mask_words, b"\0"), np.int32)


class BlindSpots:
    """The positions of a language where a backend's mask might be wrong."""

    def __init__(self, library: GrammarBackend, language: Language) -> None:
        self._library = library
        self._mislexes = library.lexes_greedily and not language.lexes_greedily
        self._has_untracked = any(map(self._holds_untracked, language.rules.values()))
        self._recursive = set() if library.recurses else leading_to_recursion(language.rules)

    def __call__(self, position: Position) -> bool:
        state = position.state
        if self._recursive and not self._recursive.isdisjoint(references(state)):
            return True
        if self._mislexes:
            head = state.head if isinstance(state, ex.Cat) else state
            if head.nullable or not isinstance(head, ex.Delimited):
                return True
        return self._has_untracked and self._holds_untracked(state)

    def _holds_untracked(self, expr: ex.Expr) -> bool:
        lists = (part for part in irregular_parts(expr) if isinstance(part, ex.AnyOrder))
        return not all(map(self._library.tracks, lists))


class Masks:
    """One grammar's masks. Replies to it pass through the same positions, so some are kept."""

    def __init__(
        self,
        tokens: TokenTables,
        tracker: Tracker,
        blind_spots: BlindSpots | None = None,
        markers: Iterable[int] = (),
    ) -> None:
        """`markers` are the special tokens whose text the grammar spells out."""
        self.tokens = tokens
        self.tracker = tracker
        self._blind_spots = blind_spots
        self.markers = tuple(markers)
        self._cache: dict[Position, Mask] = {}

    @property
    def size_bytes(self) -> int:
        return len(self._cache) * self.tokens.ordinary.nbytes

    def at(self, cursor: "Cursor") -> Mask:
        mask = self.until(cursor, math.inf)
        assert mask is not None
        return mask

    def until(self, cursor: "Cursor", deadline: float) -> Mask | None:
        """None if it isn't done by that time of `perf_counter`. The next call resumes it."""
        if cursor.mask is None and cursor.position is not UNTRACKED:
            cursor.mask = self._cache.get(cursor.position)
        cursor.deadline = deadline
        while cursor.mask is None:
            cursor.work = cursor.work or self._fill(cursor)
            if next(cursor.work, True) is None and perf_counter() > deadline:
                break
        return cursor.mask

    def _fill(self, cursor: "Cursor") -> Iterator[None]:
        position, mask = cursor.position, None
        try:
            if position is UNTRACKED:
                cursor.mask = yield from _last_resort(cursor)
                return
            if not (self._blind_spots and self._blind_spots(position)):
                mask = yield from cursor.backend_mask()
            if mask is None:
                try:
                    allowed = yield from allowed_tokens(self.tokens.trie, self.tracker, position)
                except TOO_HARD:
                    cursor.mask = yield from _last_resort(cursor)
                    return
                mask = self.tokens.mask(allowed).copy()
        except Exception:
            cursor.work = None
            raise
        self._add_markers(mask, position)
        mask.flags.writeable = False
        if len(self._cache) >= _CACHED_MASKS:
            del self._cache[next(iter(self._cache))]
        cursor.mask = self._cache[position] = mask

    def _add_markers(self, mask: Mask, position: Position) -> None:
        """A marker that would be read like any other text, as in a JSON string, isn't added."""
        for token in self.markers:
            text = self.tokens.vocabulary.tokens[token]
            after = self.tracker.after(position, text)
            if after is not LOST and after != self.tracker.after(position, b"x" * len(text)):
                mask.view(np.uint32)[token // 32] |= 1 << token % 32


def too_ambiguous() -> Unsatisfied:
    """It is the request's fault, so no cluster may take it for a worker's."""
    message = "The reply is too deep or too ambiguous to follow in its grammar."
    return Unsatisfied(message, code="grammar_too_ambiguous")


def _last_resort(cursor: "Cursor") -> Generator[None, None, Mask]:
    if (mask := (yield from cursor.backend_mask())) is None:
        raise too_ambiguous()
    return mask


class Cursor:
    """A reply's position, and a backend's matcher that is brought there only when it is needed."""

    def __init__(self, tokens: TokenTables, position: Position, matcher: Matcher | None) -> None:
        self.position = position
        self._tokens = tokens
        self._matcher = matcher
        self._shared = True
        self._pending: tuple[int, ...] = ()
        self._is_slow = position is UNTRACKED
        self.mask: Mask | None = None
        self.work: Iterator[None] | None = None
        """The mask's, if that has been paused."""
        self.deadline = math.inf

    @property
    def complete(self) -> bool:
        if self.position is not UNTRACKED:
            return self.position.complete
        return self._matcher is not None and self._matcher.complete

    def move(self, position: Position, tokens: Iterable[int]) -> None:
        self.position, self.mask, self.work = position, None, None
        if self._matcher:
            self._pending += tuple(tokens)
            if position is UNTRACKED or len(self._pending) >= _MAX_PENDING_TOKENS:
                self._catch_up()

    def backend_mask(self) -> Generator[None, None, Mask | None]:
        """A call can't be paused, so a slow matcher's runs in a thread."""
        started = perf_counter()
        if self._is_slow and self._matcher and self.deadline < math.inf:
            twin = copy(self)
            # A tracked cursor may get its mask from another, and move on while the thread runs.
            if self._shared or self.position is not UNTRACKED:
                twin._matcher, twin._shared = self._matcher.fork(), False
            future = _slow_masks.submit(twin._ask_backend)
            while not future.done():
                wait([future], min(max(self.deadline - perf_counter(), 0), _POLL_SECONDS))
                yield
            mask = future.result()
            self._matcher, self._pending, self._shared = twin._matcher, (), False
            self.position = twin.position
        else:
            mask = self._ask_backend()
        self._is_slow = self.position is UNTRACKED or perf_counter() - started > _SLOW_SECONDS
        return mask

    def drop_matcher(self) -> None:
        self._matcher = None

    def fork(self) -> "Cursor":
        self._shared = True
        forked = copy(self)
        forked.work = None
        return forked

    def _ask_backend(self) -> Mask | None:
        self._catch_up()
        if self._matcher is None:
            return None
        try:
            self._matcher.fill_mask(mask := np.zeros_like(self._tokens.ordinary))
        except GaveUp:
            self._matcher = None
            return None
        mask &= self._tokens.ordinary
        return mask

    def _catch_up(self) -> None:
        if self._matcher and self._shared:
            self._matcher, self._shared = self._matcher.fork(), False
        started = thread_time()
        if self._matcher and not all(map(self._matcher.accept, self._pending)):
            self._matcher = None
            self.position = LOST if self.position is UNTRACKED else self.position
        elif thread_time() - started > _MAX_CATCH_UP_SECONDS:
            self._matcher = None
        self._pending = ()
