"""Gives the mask at a position: from a cache, from the backend, or from our own automaton."""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from endstop.contract.errors import Unavailable
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.backends.interface import GaveUp, Library, Mask, Matcher
from endstop.grammar_cache.decode.spelling import Speller
from endstop.grammar_cache.decode.token_trie import TokenTrie
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, UNTRACKED, Position, Tracker
from endstop.grammar_cache.decode.trie_walk import allowed_tokens
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.language.traversal import irregular_parts

_KEPT_MASKS = 192
_MOST_UNREAD = 32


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

    def __init__(self, library: Library, language: Language) -> None:
        self._library = library
        self._mislexes = library.lexes_greedily and not language.lexes_greedily
        self._has_untracked = any(map(self._holds_untracked, language.rules.values()))

    def __call__(self, position: Position) -> bool:
        state = position.state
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
        self._kept: dict[Position, Mask] = {}

    @property
    def size_bytes(self) -> int:
        return len(self._kept) * self.tokens.ordinary.nbytes

    def at(self, cursor: "Cursor") -> Mask:
        position = cursor.position
        if position is UNTRACKED:
            return _last_resort(cursor)
        if (mask := self._kept.get(position)) is None:
            if not (self._blind_spots and self._blind_spots(position)):
                mask = cursor.backend_mask()
            if mask is None:
                try:
                    allowed = allowed_tokens(self.tokens.trie, self.tracker, position)
                except TOO_HARD:
                    return _last_resort(cursor)
                mask = self.tokens.mask(allowed).copy()
            self._add_markers(mask, position)
            mask.flags.writeable = False
            if len(self._kept) >= _KEPT_MASKS:
                del self._kept[next(iter(self._kept))]
            self._kept[position] = mask
        return mask

    def _add_markers(self, mask: Mask, position: Position) -> None:
        """A marker that would be read like any other text, as in a JSON string, isn't added."""
        for token in self.markers:
            text = self.tokens.vocabulary.tokens[token]
            after = self.tracker.after(position, text)
            if after is not LOST and after != self.tracker.after(position, b"x" * len(text)):
                mask.view(np.uint32)[token // 32] |= 1 << token % 32


def _last_resort(cursor: "Cursor") -> Mask:
    if (mask := cursor.backend_mask()) is None:
        raise Unavailable("The reply is too deep or too ambiguous to follow in its grammar.")
    return mask


class Cursor:
    """A reply's position, and a backend's matcher that is brought there only when it is needed."""

    def __init__(self, tokens: TokenTables, position: Position, matcher: Matcher | None) -> None:
        self.position = position
        self._tokens = tokens
        self._matcher = matcher
        self._shared = True
        self._unread: tuple[int, ...] = ()

    @property
    def complete(self) -> bool:
        if self.position is not UNTRACKED:
            return self.position.complete
        return self._matcher is not None and self._matcher.complete

    def move(self, position: Position, tokens: Iterable[int]) -> None:
        self.position = position
        if self._matcher:
            self._unread += tuple(tokens)
            if position is UNTRACKED or len(self._unread) >= _MOST_UNREAD:
                self._catch_up()

    def backend_mask(self) -> Mask | None:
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

    def fork(self) -> "Cursor":
        self._shared = True
        return copy(self)

    def _catch_up(self) -> None:
        if self._matcher and self._shared:
            self._matcher, self._shared = self._matcher.fork(), False
        if self._matcher and not all(map(self._matcher.accept, self._unread)):
            self._matcher = None
            self.position = LOST if self.position is UNTRACKED else self.position
        self._unread = ()
