"""Follows a reply through its grammar and its scan together, so that a repeat leads nowhere."""

from functools import lru_cache
from typing import NamedTuple, Self

from endstop.contract.arguments import ARGUMENT_STYLES, TaggedStyle
from endstop.grammar_cache.decode.distinct.scanning import (
    BLANKS,
    LIST,
    TAGS,
    Frame,
    Mode,
    Risk,
    Scan,
)
from endstop.grammar_cache.decode.tracking import LOST, UNTRACKED, Position, Tracker
from endstop.grammar_cache.language.expressions import NOTHING, Expr, Opens
from endstop.grammar_cache.language.marks import after_a_repeat, openings_at

BYTE = [bytes([byte]) for byte in range(256)]
MOST_REPEATS = 4
"""A set or an object ends once this many of its items or keys in a row were repeats."""
_AFTER_VALUE = BLANKS + b",]}"
_CACHED_STATES = 4096


class Comma(NamedTuple):
    """The comma before an item or a key that may yet be a repeat."""

    depth: int
    before: "Watched"
    excused: bool = False
    """If the item is a repeat, it is taken back with its comma. Otherwise it is refused."""
    doomed: bool = False
    """The key after it is a repeat, and is taken back once its value has been written."""


class History(NamedTuple):
    commas: tuple[Comma, ...] = ()
    narrowings: int = 0
    """How often a repeat has ruled out some branches of a union, and left others."""
    retractions: int = 0
    cut: int = 0
    """The length of the text just after the latest retraction."""
    repeating: Frame | None = None
    repeats: int = 0
    """How many items in a row were taken back from `repeating`."""
    trimmed: frozenset[int] = frozenset()
    """The depths of the open objects that have lost a property, and of sets that were ended."""
    trimmed_ends: tuple[int, ...] = ()
    """The length of the text after each of those that has been closed."""

    @property
    def turns(self) -> int:
        """How often the reply has left the way that the grammar alone would have taken."""
        return self.narrowings + self.retractions


class Watched(Position):
    """A position, with what the reply has written. Compare its `inner`, and never itself."""

    inner: Position
    scan: Scan
    length: int
    """The bytes of the text so far."""
    history: History

    @classmethod
    def of(cls, inner: Position, scan: Scan, length: int, history: History) -> Self:
        made = tuple.__new__(cls, inner)
        made.inner, made.scan, made.length, made.history = inner, scan, length, history
        return made

    def having(self, history: History) -> "Watched":
        return Watched.of(self.inner, self.scan, self.length, history)

    @property
    def is_coupled(self) -> bool:
        return self.scan.top is not None and self.scan.top.coupled

    def excuses(self, risks: list[Risk]) -> bool:
        """Whether each of them would be taken back, and so is no dead end."""
        excused = [comma.depth for comma in self.history.commas if comma.excused]
        return all(risk.depth in excused for risk in risks)

    @property
    def is_doomed(self) -> bool:
        return any(comma.doomed for comma in self.history.commas)

    @property
    def repeats(self) -> int:
        history = self.history
        return history.repeats if history.repeating is self.scan.top else 0


class Watcher:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.has_tags = any(map(_is_tagged, tracker.openings))
        self._opening = lru_cache(_CACHED_STATES)(self._find_opening)
        scan = Scan()
        if mark := self._opening(tracker.start.state, True):
            scan = scan.opened(TAGS, mark)
        self.start = Watched.of(tracker.start, scan, 0, History())

    def read(self, place: Watched, data: bytes) -> Watched | None:
        """None if the text can't come next. It is part of a task: see `Tracker.allow`."""
        after: Watched | None = place
        for byte in data:
            if after is None:
                break
            after = self.step(after, BYTE[byte])
        return after

    def step(self, place: Watched, byte: bytes) -> Watched | None:
        inner, scan, history = place.inner, place.scan, place.history
        if scan.mode is not Mode.STRING and scan.ends_before(byte):
            scan, repeats = scan.ended()
            ended = self._settled(inner, scan, place.length, history, repeats)
            return None if ended is None else self.step(ended, byte)
        if (inner := self.tracker.step(inner, byte)) is LOST or inner is UNTRACKED:
            return None
        top, length = scan.top, place.length + 1
        # A retraction may lead back to the end of a number, which has been recorded and must stay.
        if history.repeating is top is not None and byte not in _AFTER_VALUE:
            return None
        if scan.mode is Mode.BETWEEN and byte in b",]}" and top and top.seen and top.kind != TAGS:
            commas = history.commas
            if commas and commas[-1].doomed and commas[-1].depth == top.depth:
                return self.step(_retracted(history), byte)
            if byte == b",":
                if place.repeats >= MOST_REPEATS:
                    return None
                history = history._replace(commas=(*commas, Comma(top.depth, place)))
            elif top.depth in history.trimmed:
                trimmed, ends = history.trimmed - {top.depth}, (*history.trimmed_ends, length)
                history = history._replace(trimmed=trimmed, trimmed_ends=ends)
        if byte in b"[{" and scan.reads_brackets:
            return Watched.of(inner, scan.opened(byte, self._opening(inner.state)), length, history)
        scan, repeats = scan.after(byte)
        if self.has_tags and not scan.top and (mark := self._opening(inner.state, True)):
            scan = scan.opened(TAGS, mark)
        return self._settled(inner, scan, length, history, repeats)

    def _settled(
        self, inner: Position, scan: Scan, length: int, history: History, repeats: bool
    ) -> Watched | None:
        commas = history.commas
        if repeats and (state := after_a_repeat(inner.state)) is not inner.state:
            assert scan.top
            if state is not NOTHING:
                inner = inner._replace(state=state)
                history = history._replace(narrowings=history.narrowings + 1)
            elif not (commas and commas[-1].excused and commas[-1].depth == scan.top.depth):
                return None
            elif scan.top.kind == LIST:
                return _retracted(history)
            else:
                commas = (*commas[:-1], commas[-1]._replace(doomed=True))
        if commas and scan.mode is Mode.BETWEEN:
            depths = [risk.depth for risk in scan.risks]
            # What a doomed property holds can't make the items around it new.
            doomed = max((comma.depth for comma in commas if comma.doomed), default=-1)
            open_commas = tuple(c for c in commas if c.depth <= doomed or c.depth in depths)
            history = history._replace(commas=open_commas)
        return Watched.of(inner, scan, length, history)

    def _find_opening(self, state: Expr, tagged: bool = False) -> Opens | None:
        marks = [m for m in openings_at(state, self.tracker.rules) if _is_tagged(m) == tagged]
        return max(marks, key=lambda mark: mark.coupled, default=None)


def _is_tagged(mark: Opens) -> bool:
    return isinstance(ARGUMENT_STYLES[mark.syntax], TaggedStyle)


def _retracted(history: History) -> Watched:
    depth, before, _, had_a_value = history.commas[-1]
    repeats, then = before.repeats + 1, before.history
    is_trimmed = had_a_value or repeats == MOST_REPEATS
    return before.having(
        then._replace(
            commas=history.commas[:-1],
            narrowings=history.narrowings,
            retractions=history.retractions + 1,
            cut=before.length,
            repeating=before.scan.top,
            repeats=repeats,
            trimmed=then.trimmed | {depth} if is_trimmed else then.trimmed,
        )
    )
