"""Advances a reply's grammar and scan together, and refuses or retracts each repeat."""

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
from endstop.grammar_cache.language.marks import after_a_repeat
from endstop.grammar_cache.language.traversal import leading_parts

BYTE = [bytes([byte]) for byte in range(256)]
MAX_REPEATS = 4
"""A set or an object ends once this many of its items or keys in a row were repeats."""
_AFTER_VALUE = BLANKS + b",]}"
_CACHED_STATES = 4096


class Comma(NamedTuple):
    """The comma before an item or a key that may yet be a repeat."""

    depth: int
    before: "Watched"
    excused: bool = False
    """Whether a repeat after this comma is retracted with the comma, rather than refused."""
    doomed: bool = False
    """Whether the key after this comma is a repeat, to be retracted once its value is written."""


class History(NamedTuple):
    commas: tuple[Comma, ...] = ()
    narrowings: int = 0
    """How often a repeat has ruled out some branches of a union, and left others."""
    retractions: int = 0
    cut: int = 0
    """The length of the text just after the latest retraction."""
    repeating: Frame | None = None
    repeats: int = 0
    """How many items in a row were retracted from the frame `repeating`."""
    trimmed: frozenset[int] = frozenset()
    """The depths of the open objects that have lost a property, and of sets that were ended."""
    trimmed_ends: tuple[int, ...] = ()
    """The byte offset after each trimmed object or set that has been closed."""

    @property
    def turns(self) -> int:
        """How often the reply has diverged from what the grammar alone would have done."""
        return self.narrowings + self.retractions


class Watched(Position):
    """A position with the reply's scan and history. Equality ignores both, so compare `inner`."""

    inner: Position
    scan: Scan
    length: int
    """The length of the text so far, in bytes."""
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
        """Whether every risk would be retracted if it repeated, and so is no dead end."""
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
        """None if `data` can't come next. Call this within a task: see `Tracker.start_task`."""
        for byte in data:
            if (after := self.step(place, BYTE[byte])) is None:
                return None
            place = after
        return place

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
                if place.repeats >= MAX_REPEATS:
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
            # A doomed property will be retracted, so its value can't make an outer item new.
            doomed = max((comma.depth for comma in commas if comma.doomed), default=-1)
            open_commas = tuple(c for c in commas if c.depth <= doomed or c.depth in depths)
            history = history._replace(commas=open_commas)
        return Watched.of(inner, scan, length, history)

    def _find_opening(self, state: Expr, tagged: bool = False) -> Opens | None:
        parts = leading_parts(state, self.tracker.rules)
        marks = [part for part in parts if isinstance(part, Opens) and _is_tagged(part) == tagged]
        return max(marks, key=lambda mark: mark.coupled, default=None)


def _is_tagged(mark: Opens) -> bool:
    return isinstance(ARGUMENT_STYLES[mark.syntax], TaggedStyle)


def _retracted(history: History) -> Watched:
    depth, before, _, had_a_value = history.commas[-1]
    repeats, then = before.repeats + 1, before.history
    is_trimmed = had_a_value or repeats == MAX_REPEATS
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
