"""Removes from a mask the tokens that write a repeat, or after which only a repeat can follow.

Only two kinds of token can do that, and only those are tried: tokens that continue a key or item
while it matches an earlier one, and tokens that hold a comma and so begin a new key or item.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Generator, Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from endstop.grammar_cache.backends.interface import Mask
from endstop.grammar_cache.decode.distinct.scanning import Mode
from endstop.grammar_cache.decode.distinct.searching import PAUSABLE_STEPS, DistinctTracker
from endstop.grammar_cache.decode.distinct.watching import BYTE, MAX_REPEATS, Watched
from endstop.grammar_cache.decode.masking import TokenTables, remember
from endstop.grammar_cache.decode.tracking import TOO_HARD, UNTRACKED, Position

_CACHED_POSITIONS = 512
_FEW_TOKENS = 32
_ONLY_BEGINS = re.compile(rb'[^,]*,\s*[\[{]*("[^"]*|-?\d*)')
"""Matches a token that begins one key or item, and doesn't end it."""


class _SortedTokens:
    """The tokens that match a pattern, sorted by text so that a prefix selects a range."""

    def __init__(self, texts: tuple[bytes, ...], pattern: bytes) -> None:
        search = re.compile(pattern, re.DOTALL).search
        chosen = (token for token, text in enumerate(texts) if search(text))
        self.ids = np.array(sorted(chosen, key=texts.__getitem__), np.intp)
        self.texts = [texts[token] for token in self.ids.tolist()]

    def span(self, prefix: bytes, low: int, high: int) -> tuple[int, int]:
        low = bisect_left(self.texts, prefix, low, high)
        return low, bisect_left(self.texts, prefix + b"\xff\xff\xff\xff", low, high)


class _Index:
    """The token lists that depend only on the vocabulary."""

    def __init__(self, tokens: TokenTables) -> None:
        self._texts = tokens.vocabulary.tokens
        self.every = _SortedTokens(self._texts, b".")
        self.quoting = _SortedTokens(self._texts, b'"')
        self.ending = _SortedTokens(self._texts, rb'[",:\]}]|\w\s|^\s')
        """The tokens that may end a value."""
        self.whole = _SortedTokens(self._texts, rb'".*"|^[^"]*[,:\]}]|^[^"]*\w\s')
        """The tokens that may end a value, if they start outside a scalar."""
        self._marking = [t for t, text in enumerate(self._texts) if re.search(rb"[,\[{}<]", text)]
        self.matching = lru_cache(32)(self._matching)

    def _matching(self, pattern: bytes) -> NDArray[np.intp]:
        search = re.compile(pattern, re.DOTALL).search
        return np.array([t for t in self._marking if search(self._texts[t])], np.intp)


_index = lru_cache(4)(_Index)


class DistinctMasks:
    def __init__(self, tokens: TokenTables, tracker: DistinctTracker) -> None:
        self._tokens = tokens
        self._index = _index(tokens)
        self.tracker = tracker
        self._watcher = tracker.watcher
        self._has_coupled = any(mark.coupled for mark in tracker.openings)
        self._doubtful: dict[tuple[Position, bytes], list[int]] = {}
        self._is_free = lru_cache(_CACHED_POSITIONS)(self._is_free_text)

    def narrowed(self, place: Watched, mask: Mask, first: bool) -> Generator[None, None, Mask]:
        """Yields wherever it can be paused. `first` says that no token has been written yet."""
        texts, banned = self._tokens.vocabulary.tokens, list[int]()
        spaces = b" " * (first and self._tokens.vocabulary.drops_leading_space)
        for token in (yield from self._tokens_starting_items(place, mask, bool(spaces))):
            self.tracker.start_task()
            with suppress(*TOO_HARD):
                after = self._watcher.read(place, texts[token].removeprefix(spaces))
                if after is None or not (yield from self.tracker.can_go_on(after, PAUSABLE_STEPS)):
                    banned.append(token)
            yield
        if place.scan.at_risk() or place.is_coupled or place.repeats:
            banned += yield from self._banned_continuations(place, mask)
        if not banned:
            return mask
        ids, mask = np.array(banned, np.uint32), mask.copy()
        np.bitwise_and.at(mask.view(np.uint32), ids >> 5, ~(np.uint32(1) << (ids & 31)))
        return mask

    def _tokens_starting_items(
        self, place: Watched, mask: Mask, is_spaced: bool
    ) -> Generator[None, None, list[int]]:
        """The allowed tokens that may begin a key or an item, less those that are always safe."""
        scan, tracker, texts = place.scan, self.tracker, self._tokens.vocabulary.tokens
        starts = rb"[,\[{]" if self._has_coupled else b","
        if scan.mode is Mode.STRING:
            pattern = b'".*' + starts
        elif not (scan.top or self._has_coupled):
            pattern = rb"[\[{].*,"
        else:
            pattern = starts + rb"|<\w" * self._watcher.has_tags
        # The text after a retracted property must also fit where that property began.
        if place.is_doomed:
            pattern = b'".*' * (scan.mode is Mode.STRING) + rb"[,}]"
        if is_spaced or place.is_doomed or place.repeats >= MAX_REPEATS:
            return _allowed(self._index.matching(pattern), mask)
        if (found := self._doubtful.get((place.inner, pattern))) is not None:
            return found
        found, allowed = [], _allowed(self._index.matching(pattern), mask)
        # In a string that allows many tokens, the text before the closing quote doesn't matter.
        is_loose = scan.mode is Mode.STRING and len(allowed) > _FEW_TOKENS
        is_safe: dict[bytes, bool] = {}
        for token in allowed:
            text = texts[token]
            kind = text[text.find(b'"') :] if is_loose and b"\\" not in text else text
            if self._has_coupled or not _ONLY_BEGINS.fullmatch(kind):
                is_safe[kind] = False
            elif kind not in is_safe:
                after = tracker.inner.after(place.inner, text)
                with suppress(*TOO_HARD):
                    is_safe[kind] = after is not UNTRACKED and tracker.is_plentiful(after)
                yield
            found += [] if is_safe.get(kind) else [token]
        remember(self._doubtful, (place.inner, pattern), found, _CACHED_POSITIONS)
        return found

    def _banned_continuations(self, start: Watched, mask: Mask) -> Generator[None, None, list[int]]:
        """Walk the vocabulary while the text might be a repeat, and return the tokens to ban."""
        tracker, history = self.tracker, start.history
        tracker.start_task()
        tokens, needed, banned = self._suspects(start), self._needed_later(start), list[int]()
        stack = [(start, bool(start.repeats), b"", 0, len(tokens.texts))]
        while stack:
            place, had_left, prefix, low, high = stack.pop()
            tracker.start_task()
            with suppress(*TOO_HARD):
                for text, first, last in self._branches(place, had_left, tokens, prefix, low, high):
                    if (after := self._watcher.step(place, text[-1:])) is None:
                        banned += _allowed(tokens.ids[first:last], mask)
                        continue
                    # After a retraction or a narrowing, the grammar's mask no longer applies.
                    has_left = after.history.turns > history.turns
                    has_left |= after.is_doomed and not start.is_doomed
                    if not (has_left or after.scan.at_risk() or after.scan.prefix in needed):
                        continue
                    is_token = tokens.texts[first] == text
                    if is_token and not (yield from tracker.can_go_on(after, PAUSABLE_STEPS)):
                        banned += _allowed(tokens.ids[first:last], mask)
                    elif tokens.texts[last - 1] != text:
                        stack.append((after, has_left, text, first, last))
            yield
        return banned

    def _suspects(self, place: Watched) -> _SortedTokens:
        """The tokens to try. If no prefix is a dead end, only tokens that end a value matter."""
        scan, index = place.scan, self._index
        is_excused = not (place.is_coupled or place.repeats) and place.excuses(scan.at_risk())
        if scan.mode is Mode.STRING:
            is_free = is_excused or (not scan.escape and self._is_free(place.inner))
            return index.quoting if is_free else index.every
        if is_excused:
            return index.whole if scan.mode is Mode.BETWEEN else index.ending
        return index.every

    def _branches(
        self,
        place: Watched,
        has_left: bool,
        tokens: _SortedTokens,
        prefix: bytes,
        low: int,
        high: int,
    ) -> Iterator[tuple[bytes, int, int]]:
        """Yield each useful one-byte extension of the prefix, with its range of tokens."""
        scan, size = place.scan, len(prefix)
        following: Collection[int] | None = None
        if scan.mode is Mode.STRING and not (scan.escape or has_left or place.is_coupled):
            following = scan.following()
        elif not has_left:
            following = self.tracker.next_bytes(place.inner)
        if following is not None and len(following) < high - low:
            for byte in following:
                first, last = tokens.span(prefix + BYTE[byte], low, high)
                if first < last:
                    yield prefix + BYTE[byte], first, last
            return
        while low < high:
            if len(text := tokens.texts[low]) == size:
                low += 1
                continue
            first, low = tokens.span(text[: size + 1], low, high)
            yield text[: size + 1], first, low

    def _needed_later(self, place: Watched) -> set[bytes]:
        """In a coupled list, the prefixes of the values that one known ending needs.

        Writing any other value leaves that ending possible.
        """
        found, at = set[bytes](), place
        if place.is_coupled:
            for byte in self.tracker.ending(place) or b"":
                after = self._watcher.step(at, BYTE[byte])
                if after is None or not after.is_coupled:
                    break
                found.add((at := after).scan.prefix)
            found.add(b"")
        return found

    def _is_free_text(self, position: Position) -> bool:
        """Whether the position is in a string that no unescaped character brings nearer its end."""
        with suppress(*TOO_HARD):
            moves = self.tracker.inner.moves(position.state)
            others = (ranges for state, ranges in moves.items() if state is not position.state)
            special = all(a == b and chr(a) in '"\\' for ranges in others for a, b in ranges)
            return special and position.state in moves
        return False


def _allowed(ids: NDArray[np.intp], mask: Mask) -> list[int]:
    found: list[int] = ids[mask[ids >> 5] >> (ids & 31) & 1 == 1].tolist()
    return found
