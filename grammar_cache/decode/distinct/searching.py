"""Searches for a continuation with no repeat, to detect dead ends and to find closings."""

from collections import deque
from collections.abc import Generator, Hashable, Iterator
from contextlib import suppress
from functools import lru_cache
from string import ascii_lowercase, ascii_uppercase, digits
from typing import NamedTuple

from endstop.grammar_cache.decode.distinct.scanning import BLANKS, Mode, significant_digits
from endstop.grammar_cache.decode.distinct.seen import Seen
from endstop.grammar_cache.decode.distinct.watching import BYTE, Watched, Watcher
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, Position, Tracker, run_to_end
from endstop.grammar_cache.language.automaton import LONGEST
from endstop.grammar_cache.language.derivatives import Overworked
from endstop.grammar_cache.language.expressions import Expr
from endstop.grammar_cache.language.marks import after_a_repeat, up_to_fresh
from endstop.grammar_cache.language.ranges import merged, overlap

PAUSABLE_STEPS = 200_000
"""The most dead ends that a search may visit, if the search can be paused."""
_UNPAUSABLE_STEPS = 4000
_COUPLED_STEPS = 400
_MAX_DETOURS = 100
"""This is low because a closing is sought at each token, and that search can't be paused."""
_STEPS_BETWEEN_PAUSES = 16
_CACHED_STATES = 4096
_PLENTY = 1 << 24
"""No reply has this many items, so this many possible values can't run out."""
_STATES_TO_PLENTY = 96
_PLAIN = merged([*((ord(c), ord(c)) for c in digits[1:] + ascii_lowercase), (0x80, 0x10FFFF)])
_DIGITS = ((ord("1"), ord("9")),)
_PREFERRED = (ascii_lowercase + digits + ascii_uppercase).encode()
_RANK = [_PREFERRED.find(byte) % 256 + (byte == ord("\\")) for byte in range(256)]
_ALL_DIGITS = digits.encode()
_DIGITS_OF_A_DOUBLE = 20
_EXPONENT_MARKS = ((ord("E"), ord("E")), (ord("e"), ord("e")))


class _Visit(NamedTuple):
    place: Watched
    byte: bytes
    onward: Iterator[tuple[bytes, Watched, bytes | None]]
    name: Hashable
    seen: Seen | None
    """The set that records this place if it proves to be a dead end."""


class DistinctTracker(Tracker):
    """Another tracker's language, less the texts that have repeats. Its positions are `Watched`."""

    def __init__(self, inner: Tracker) -> None:
        self.inner = inner
        self.watcher = Watcher(inner)
        self.is_plentiful = lru_cache(_CACHED_STATES)(self._is_plentiful)
        self._ranked = lru_cache(_CACHED_STATES)(self._ranked_bytes)
        self._only_zeros = lru_cache(_CACHED_STATES)(self._has_only_zeros)
        self._automaton, self.openings = inner._automaton, inner.openings
        self.start = self.watcher.start
        self.shortest = self.ending(self.start)

    def step(self, position: Position, data: bytes) -> Position:
        after = self.watcher.read(position, data) if isinstance(position, Watched) else None
        return LOST if after is None else after

    def next_bytes(self, position: Position) -> bytes:
        return self._ranked(position.inner if isinstance(position, Watched) else position)

    def is_viable(self, position: Position) -> bool:
        if not isinstance(position, Watched):
            return False
        return run_to_end(self.can_go_on(position, _UNPAUSABLE_STEPS))

    def can_go_on(self, place: Watched, max_steps: int) -> Generator[None, None, bool]:
        """False if every continuation has a repeat. Yields wherever it can be paused."""
        coupled = place.is_coupled
        try:
            if not self.inner.is_viable(place.inner):
                return False
            steps = _COUPLED_STEPS if coupled else max_steps
            return (yield from self._way_out(place, steps, proof=True)) is not None
        except TOO_HARD:
            # In a coupled list, a dead end shows as a long search through harmless items.
            return not coupled

    def has_no_text(self) -> bool:
        self.start_task(8)
        with suppress(*TOO_HARD):
            return self._distinct_ending(self.watcher.start, PAUSABLE_STEPS) is None
        return False

    def _ending(self, position: Position) -> bytes | None:
        if not isinstance(position, Watched):
            return None
        return self._distinct_ending(position, _UNPAUSABLE_STEPS)

    def _distinct_ending(self, place: Watched, max_steps: int) -> bytes | None:
        """The grammar's shortest ending, with a detour around each repeat in it."""
        written = b""
        for _ in range(_MAX_DETOURS):
            if (rest := self.inner.ending(place.inner)) is None:
                break
            # `start` is where the latest stretch of text that might be a repeat began.
            at, start, kept, was_clear = place, place, 0, self._is_clear(place)
            for index, byte in enumerate(rest, 1):
                if (after := self.watcher.step(at, BYTE[byte])) is None:
                    break
                if after.history.retractions > at.history.retractions:
                    start, kept = after, index
                    break
                if was_clear:
                    start, kept = after, index
                at, was_clear = after, self._is_clear(after)
            else:
                return written + rest
            if (found := run_to_end(self._way_out(start, max_steps, proof=False))) is None:
                return None
            written, place = written + rest[:kept] + found[0], found[1]
            if not (kept or found[0]) or len(written) >= LONGEST:
                break
        raise Overworked

    def _way_out(
        self, start: Watched, max_steps: int, proof: bool
    ) -> Generator[None, None, tuple[bytes, Watched] | None]:
        """Search depth first for a text after which no open key or item can be a repeat.

        With `proof`, the search stops as soon as such a text is certain to exist.
        """
        if self._is_clear(start, proof):
            return b"", start
        path, dead, steps = [self._visit(start, b"", None, proof)], set[Hashable](), 0
        if path[0].seen and path[0].seen.is_dead_end(path[0].name):
            return None
        while path:
            if not (steps := steps + 1) % _STEPS_BETWEEN_PAUSES:
                if len(dead) > max_steps or len(path) > LONGEST:
                    raise Overworked
                yield
                self.start_task()
            if (move := next(path[-1].onward, None)) is None:
                visit = path.pop()
                dead.add((visit.name, visit.seen))
                if visit.seen:
                    visit.seen.note_dead_end(visit.name)
                continue
            byte, place, hint = move
            if self._is_clear(place, proof):
                return b"".join(visit.byte for visit in path) + byte, place
            visit = self._visit(place, byte, hint, proof)
            known = visit.seen and visit.seen.is_dead_end(visit.name)
            if not (known or (visit.name, visit.seen) in dead):
                path.append(visit)
        return None

    def _visit(self, place: Watched, byte: bytes, hint: bytes | None, proof: bool) -> _Visit:
        inner, scan, onward = place.inner, place.scan, self._onward(place, hint, proof)
        if place.is_coupled or any(comma.excused for comma in place.history.commas):
            return _Visit(place, byte, onward, object(), None)
        outermost = scan.at_risk()[0]
        if scan.top and outermost.depth == scan.top.depth:
            inner = _alone(inner)
        return _Visit(place, byte, onward, (inner, scan.summary(outermost.depth)), outermost.seen)

    def _onward(
        self, place: Watched, hint: bytes | None, proof: bool
    ) -> Iterator[tuple[bytes, Watched, bytes | None]]:
        """Yield the next steps: the shortest ending's byte, new bytes, then the least used ones."""
        hint = hint or self._hint(place, proof)
        if hint and (after := self.watcher.step(place, hint[:1])) is not None:
            is_same = after.history.retractions == place.history.retractions
            yield hint[:1], after, hint[1:] if is_same else None
        used = list[tuple[bool, int, int, bytes, Watched]]()
        for byte in self._worth_trying(place):
            if byte == hint[:1] or (after := self.watcher.step(place, byte)) is None:
                continue
            if not self.inner.is_viable(after.inner):
                continue
            if self._is_clear(after, proof):
                yield byte, after, None
            rivals = sum(map(after.scan.rivals, after.scan.risks))
            used.append((bool(after.scan.escape), rivals, len(used), byte, after))
        yield from ((byte, after, None) for *_, byte, after in sorted(used))

    def _hint(self, place: Watched, proof: bool) -> bytes:
        """The ending to try first. A proof ends only the current item, since a list may be long."""
        position = _alone(place.inner) if proof and not place.is_coupled else place.inner
        ending = self.inner.ending(position)
        self.start_task()  # A costly hint must not use up the search's work limit.
        return ending or b""

    def _worth_trying(self, place: Watched) -> list[bytes]:
        """The bytes that may come next, less those that only spell a value in another way."""
        scan, found = place.scan, [BYTE[byte] for byte in self._ranked(place.inner)]
        if scan.mode is Mode.BETWEEN:
            moves = (b for b in found if b not in BLANKS and self._leads_on(place.inner, b))
            return list(moves) or found
        if scan.mode is Mode.WORD and not scan.text[:1].isalpha():
            ends = any(self._leads_on(place.inner, end) for end in (b",", b"]", b"}"))
            needless = b"E" + BLANKS * ends + self._needless_digits(place)
            return [byte for byte in found if byte not in needless]
        return found

    def _needless_digits(self, place: Watched) -> bytes:
        """The digits that can't usefully change the number. Skipping them keeps a search finite."""
        mantissa, has_exponent, exponent = place.scan.text.lower().partition(b"e")
        if exponent := exponent.lstrip(b"+-"):
            is_settled = not significant_digits(mantissa) or len(exponent.lstrip(b"0")) > 3
            return _ALL_DIGITS if is_settled else b"" if exponent.strip(b"0") else b"0"
        if has_exponent or not mantissa.partition(b".")[2]:
            return b""
        if len(mantissa.translate(None, b"-.").lstrip(b"0")) > _DIGITS_OF_A_DOUBLE:
            return _ALL_DIGITS
        return b"0" * self._only_zeros(place.inner)

    def _leads_on(self, position: Position, byte: bytes) -> bool:
        return self.inner.step(position, byte) is not LOST

    def _ranked_bytes(self, position: Position) -> bytes:
        if not _may_end(position.state) and (alone := _alone(position)) != position:
            return self._ranked(alone)
        return bytes(sorted(self.inner.next_bytes(position), key=_RANK.__getitem__))

    def _has_only_zeros(self, position: Position) -> bool:
        """Whether no other digit can follow any number of zeros."""
        met = {LOST}
        while (position := self.inner.step(position, b"0")) not in met:
            if any(self._leads_on(position, BYTE[digit]) for digit in b"123456789"):
                return False
            met.add(position)
        return True

    def _is_clear(self, place: Watched, proof: bool = False) -> bool:
        if place.is_coupled:
            return False
        if not (risks := place.scan.at_risk()):
            return True
        if not proof or place.excuses(risks):
            return proof
        # Further into a string, trying the next characters is quicker than `is_plentiful`.
        scan = place.scan
        is_early = not scan.in_exponent and (scan.mode is not Mode.STRING or len(scan.text) < 2)
        return is_early and self.is_plentiful(place.inner)

    def _is_plentiful(self, position: Position) -> bool:
        """Whether the current key or item can surely be finished in more ways than were used."""
        if position.partial:
            return any(self.is_plentiful(Position(s)) for s in self.inner.finishing(position))
        if (alone := _alone(position)) != position:
            return self.is_plentiful(alone)
        queue, met = deque([(position.state, 1)]), dict[Expr, int]()
        for _ in range(_STATES_TO_PLENTY):
            if not queue:
                break
            state, ways = queue.popleft()
            if ways >= _PLENTY:
                return True
            may_end = _may_end(state)
            for after, ranges in self.inner.moves(state).items():
                counted = overlap(ranges, _DIGITS if may_end else _PLAIN)
                width = sum(high - low + 1 for low, high in counted)
                # Where the value may end, only more digits are sure to be part of it.
                is_inside = not may_end or (width and _may_end(after))
                # All the exponents of zero give one value.
                if ranges == _EXPONENT_MARKS:
                    continue
                if is_inside and met.get(after, 0) < (more := ways * max(width, 1)):
                    met[after] = more
                    (queue.appendleft if width > 1 else queue.append)((after, more))
        return False


def _alone(position: Position) -> Position:
    """Drop what follows the current key or item, so that all items of a list share a position."""
    return Position(up_to_fresh(position.state), position.partial)


def _may_end(state: Expr) -> bool:
    return after_a_repeat(state) is not state
