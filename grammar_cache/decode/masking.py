"""Computes and caches the token mask at each position of a grammar."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from copy import copy
from functools import cache, cached_property
from time import perf_counter, thread_time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from endstop.contract.errors import Unsatisfied
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.backends.interface import GaveUp, Mask, Matcher
from endstop.grammar_cache.decode.mask_plan import MaskPlan, MaskSource
from endstop.grammar_cache.decode.spelling import Speller
from endstop.grammar_cache.decode.token_trie import TokenTrie
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, UNTRACKED, Position, Tracker
from endstop.grammar_cache.decode.trie_walk import allowed_tokens

_CACHED_MASKS = 192
_MAX_PENDING_TOKENS = 32
_SLOW_SECONDS = 0.02
"""After a backend's mask has taken this long, the reply's next one is computed in a thread."""
_POLL_SECONDS = 0.002
_MAX_CATCH_UP_SECONDS = 0.1
"""A matcher holds the GIL while it accepts tokens, so one that takes this long is dropped."""

_slow_masks = ThreadPoolExecutor(16, "slow-masks")


class TokenTables:
    """The tables that depend only on the vocabulary. All grammars share them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.speller = Speller(vocabulary)
        tokens, special = vocabulary.tokens, vocabulary.special
        self.ordinary = self.mask([bool(t) and i not in special for i, t in enumerate(tokens)])
        """The mask of all tokens that are neither special nor empty."""
        self.unspaced = self.mask([not text.startswith(b" ") for text in tokens])
        self.by_text_before = cache(self._by_text_before)

    @cached_property
    def first_bytes(self) -> NDArray[np.uint8]:
        firsts = b"".join(text[:1] or b"\0" for text in self.vocabulary.tokens)
        return np.frombuffer(firsts, np.uint8)

    def _by_text_before(self, char: str) -> dict[bytes, list[int]]:
        """The tokens that have `char` after their first byte, grouped by the text before it."""
        found, byte = defaultdict(list), char.encode()
        for text, token in self.speller.ids.items():
            if (index := text.find(byte, 1)) > 0:
                found[text[:index]].append(token)
        return dict(found)

    def ids(self, mask: Mask) -> NDArray[np.intp]:
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool))

    @cached_property
    def trie(self) -> TokenTrie:
        return TokenTrie(self.vocabulary)

    def mask(self, bits: ArrayLike) -> Mask:
        packed = np.packbits(np.asarray(bits), bitorder="little").tobytes()
        return np.frombuffer(packed.ljust(4 * self.vocabulary.mask_words, b"\0"), np.int32)


class Masks:
    """One grammar's masks. Its replies pass through the same positions, so masks are cached."""

    def __init__(
        self,
        tokens: TokenTables,
        tracker: Tracker,
        plan: MaskPlan | None = None,
        markers: Iterable[int] = (),
    ) -> None:
        """`markers` are the special tokens whose text the grammar spells out.

        There is no `plan` for a grammar that has only a backend, or only our automaton.
        """
        self.tokens = tokens
        self.tracker = tracker
        self.markers = tuple(markers)
        self._plan = plan
        self._cache: dict[Position, Mask] = {}

    @property
    def size_bytes(self) -> int:
        return len(self._cache) * self.tokens.ordinary.nbytes

    def at(self, cursor: "Cursor") -> Mask:
        mask = self.until(cursor, math.inf)
        assert mask is not None
        return mask

    def until(self, cursor: "Cursor", deadline: float) -> Mask | None:
        """The mask, or None once `perf_counter` passes `deadline`. A later call resumes."""
        if cursor.mask is None:
            cursor.mask = self._cache.get(cursor.position)
        cursor.deadline = deadline
        # A source that gives up records that in the cursor, so it isn't chosen again.
        while cursor.mask is None:
            work, cursor.work = cursor.work or self._fill(cursor, self._source(cursor)), None
            for _ in work:
                if perf_counter() > deadline:
                    cursor.work = work
                    return None
        return cursor.mask

    def _source(self, cursor: "Cursor") -> MaskSource:
        if cursor.position is UNTRACKED or cursor.automaton_gave_up:
            if not cursor.matcher:
                raise too_ambiguous()
            return MaskSource.BACKEND_ALONE
        if self._plan and cursor.matcher:
            return self._plan.source(cursor.position.state)
        return MaskSource.AUTOMATON

    def _fill(self, cursor: "Cursor", source: MaskSource) -> Iterator[None]:
        """Set the cursor's mask, unless the source gives up. Yields wherever it can be paused."""
        if source is MaskSource.AUTOMATON:
            mask = yield from self._automaton_mask(cursor)
        else:
            mask = yield from cursor.backend_mask()
        if mask is not None and source is not MaskSource.BACKEND_ALONE:
            self._add_markers(mask, cursor.position)
            mask.flags.writeable = False
            remember(self._cache, cursor.position, mask, _CACHED_MASKS)
        cursor.mask = mask

    def _automaton_mask(self, cursor: "Cursor") -> Generator[None, None, Mask | None]:
        try:
            allowed = yield from allowed_tokens(self.tokens.trie, self.tracker, cursor.position)
        except TOO_HARD:
            cursor.automaton_gave_up = True
            return None
        return self.tokens.mask(allowed).copy()

    def _add_markers(self, mask: Mask, position: Position) -> None:
        """Allow each marker that the grammar expects here, but not as mere text in a string."""
        for token in self.markers:
            text = self.tokens.vocabulary.tokens[token]
            after = self.tracker.after(position, text)
            if after is not LOST and after != self.tracker.after(position, b"x" * len(text)):
                mask.view(np.uint32)[token // 32] |= 1 << token % 32


def remember(cache: dict[Any, Any], key: object, value: object, capacity: int) -> None:
    """Store the value as the newest entry, and evict the oldest if the cache is over capacity."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > capacity:
        del cache[next(iter(cache))]


def too_ambiguous() -> Unsatisfied:
    """The error blames the request, so that a cluster doesn't count it as a worker's failure."""
    message = "The reply is too deep or too ambiguous for its grammar. Simplify the constraint."
    return Unsatisfied(message, code="grammar_too_ambiguous")


class Cursor:
    """A reply's position in its grammar, with a backend's matcher that is advanced lazily.

    Forks share the matcher until one of them advances it. A matcher that fails is dropped.
    """

    def __init__(self, tokens: TokenTables, position: Position, matcher: Matcher | None) -> None:
        self.position = position
        self._tokens = tokens
        self.matcher = matcher
        self._shared = True
        self._pending: tuple[int, ...] = ()
        self._is_slow = position is UNTRACKED
        self.mask: Mask | None = None
        self.work: Iterator[None] | None = None
        """The paused computation of `mask`, if there is one."""
        self.deadline = math.inf
        self.automaton_gave_up = False

    @property
    def complete(self) -> bool:
        if self.position is not UNTRACKED:
            return self.position.complete
        return self.matcher is not None and self.matcher.complete

    def move(self, position: Position, tokens: Iterable[int]) -> None:
        self.position, self.mask, self.work = position, None, None
        self.automaton_gave_up = False
        if self.matcher:
            self._pending += tuple(tokens)
            if position is UNTRACKED or len(self._pending) >= _MAX_PENDING_TOKENS:
                self._catch_up()

    def backend_mask(self) -> Generator[None, None, Mask | None]:
        """None if the backend gives up. Its call can't be paused, so a slow one uses a thread."""
        started = perf_counter()
        if self._is_slow and self.matcher and self.deadline < math.inf:
            twin = copy(self)
            # A tracked cursor may find its mask in the cache, and move on while the thread runs.
            if self._shared or self.position is not UNTRACKED:
                twin.matcher, twin._shared = self.matcher.fork(), False
            future = _slow_masks.submit(twin._ask_backend)
            while not future.done():
                wait([future], min(max(self.deadline - perf_counter(), 0), _POLL_SECONDS))
                yield
            mask = future.result()
            self.matcher, self._pending, self._shared = twin.matcher, (), False
        else:
            mask = self._ask_backend()
        self._is_slow = self.position is UNTRACKED or perf_counter() - started > _SLOW_SECONDS
        return mask

    def fork(self) -> "Cursor":
        self._shared = True
        forked = copy(self)
        forked.work = None
        return forked

    def _ask_backend(self) -> Mask | None:
        self._catch_up()
        if self.matcher is None:
            return None
        try:
            self.matcher.fill_mask(mask := np.zeros_like(self._tokens.ordinary))
        except GaveUp:
            self.matcher = None
            return None
        mask &= self._tokens.ordinary
        return mask

    def _catch_up(self) -> None:
        if self.matcher and self._shared:
            self.matcher, self._shared = self.matcher.fork(), False
        started = thread_time()
        if self.matcher and not all(map(self.matcher.accept, self._pending)):
            self.matcher = None
            self.position = LOST if self.position is UNTRACKED else self.position
        elif thread_time() - started > _MAX_CATCH_UP_SECONDS:
            self.matcher = None
        self._pending = ()
