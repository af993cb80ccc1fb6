"""Follows a reply through its grammar in bytes, whichever backend computes its masks."""

import codecs
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from endstop.grammar_cache.language.automaton import LONGEST, Automaton
from endstop.grammar_cache.language.derivatives import Overworked
from endstop.grammar_cache.language.expressions import NOTHING, Cat, Expr, Rules, SourceRun, Text
from endstop.grammar_cache.language.marks import opening_marks
from endstop.grammar_cache.language.ranges import Ranges, filler_char, overlap, starting_with
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.options import MIB

T = TypeVar("T")

SEARCH_STEPS = 300
_MAX_MEMO_BYTES = 8 * MIB
"""The limit on one grammar's memo tables, which also bounds the work for one token."""
TOO_HARD = (Overworked, RecursionError)


class Position(NamedTuple):
    state: Expr
    partial: bytes = b""
    """The bytes read so far of an unfinished UTF-8 character."""

    @property
    def complete(self) -> bool:
        return self.state.nullable and not self.partial


LOST = Position(NOTHING)
"""The position of a text that no match starts with."""
UNTRACKED = Position(Expr())
"""Only the backend can follow: the grammar is Lark, or the reply is too deep or too ambiguous."""


class Tracker:
    def __init__(self, language: Language | None, automaton: Automaton | None = None) -> None:
        """With no language, every position is `UNTRACKED`."""
        rules, solved = (language.rules, language.solved) if language else ({}, {})
        self._automaton = automaton or Automaton(rules, solved, SEARCH_STEPS)
        self.openings = opening_marks(language.root, *rules.values()) if language else set()
        """The language's `Opens` marks: none unless it has a set, or an object with open keys."""
        self.start = Position(language.root) if language else UNTRACKED
        self.shortest = self.ending(self.start)
        """A shortest known text of the whole grammar."""

    @property
    def rules(self) -> Rules:
        return self._automaton.rules

    @property
    def size_bytes(self) -> int:
        """The memo counts twice, since the states that it keeps alive take about as much again."""
        return 2 * self._automaton.memo_bytes

    def start_task(self, work: float = 1) -> None:
        """Start a task, which may do this many times the work that one token may cause.

        `step`, `moves`, `next_quotes` and `is_viable` are parts of a task, and raise `TOO_HARD` at
        its limit. The other methods are whole tasks.
        """
        automaton = self._automaton
        if automaton.memo_bytes > _MAX_MEMO_BYTES:
            automaton.forget()
        automaton.memo_limit = automaton.memo_bytes + work * _MAX_MEMO_BYTES

    def pause(self) -> Iterator[None]:
        """Yield so that other tasks can run, and then restore this task's remaining work limit."""
        left = self._automaton.memo_limit - self._automaton.memo_bytes
        yield
        self.start_task(left / _MAX_MEMO_BYTES)

    def after(self, position: Position, data: bytes) -> Position:
        if position is UNTRACKED:
            return position
        self.start_task(max(len(data) // 8, 1))
        try:
            return self.step(position, data)
        except TOO_HARD:
            return UNTRACKED

    def step(self, position: Position, data: bytes) -> Position:
        data = position.partial + data
        try:
            text, used = codecs.utf_8_decode(data)
        except UnicodeDecodeError:
            return LOST
        state = self._automaton.read(position.state, text)
        return LOST if state is NOTHING else Position(state, data[used:])

    def is_viable(self, position: Position) -> bool:
        """False only if it is certain that no text can complete the reply."""
        if position.partial:
            return bool(self.finishing(position))
        state = position.state
        return state is not NOTHING and (state.plain or self._automaton.shortest(state) is not None)

    def moves(self, state: Expr) -> dict[Expr, Ranges]:
        """Map each viable next state to the characters that lead to it."""
        moves = self._automaton.moves(state).items()
        return {after: ranges for after, ranges in moves if self.is_viable(Position(after))}

    def next_quotes(self, state: Expr) -> list[SourceRun]:
        """The quotes that can read the next character."""
        return [part for part in self._automaton.first_parts(state) if isinstance(part, SourceRun)]

    def next_bytes(self, position: Position) -> Iterable[int]:
        """Every byte that may come next, and perhaps some that may not."""
        if position.partial:
            return range(0x80, 0xC0)
        if self.next_quotes(position.state):
            return range(256)
        spans = [span for ranges in self.moves(position.state).values() for span in ranges]
        found = [code for low, high in spans for code in range(low, min(high + 1, 0x80))]
        return [*found, *range(0xC2, 0xF5)] if any(high >= 0x80 for _, high in spans) else found

    def ending(self, position: Position) -> bytes | None:
        """The shortest text that completes the reply, if one is found."""
        if position is UNTRACKED:
            return None
        self.start_task()
        try:
            return self._ending(position)
        except TOO_HARD:
            return None

    def is_spelled_out(self, position: Position) -> bool:
        self.start_task()
        try:
            return self._automaton.is_spelled_out(position.state)
        except TOO_HARD:
            return False

    def forced(self, position: Position, most: int) -> bytes:
        """The text that must come next, up to `most` characters."""
        state, text = position.state, ""
        self.start_task()
        with suppress(*TOO_HARD):
            while len(text) < most and not (position.partial or state.nullable):
                if isinstance(state, Cat) and isinstance(state.head, Text):
                    text, state = text + state.head.value[:most], state.tail
                elif (char := self._automaton.only_char(state)) is not None:
                    state, text = self._automaton.read(state, char), text + char
                else:
                    break
        return text[:most].encode()

    def _ending(self, position: Position) -> bytes | None:
        if position.partial:
            endings = [
                filler_char(ranges).encode()[len(position.partial) :] + rest
                for after, ranges in self.finishing(position).items()
                if (rest := self._ending(Position(after))) is not None
            ]
            return min(endings, key=len, default=None)
        text = self._automaton.closing(position.state)
        return None if text is None or len(text) >= LONGEST else text.encode()

    def finishing(self, position: Position) -> dict[Expr, Ranges]:
        """The moves whose characters start with the position's partial UTF-8 bytes."""
        possible, moves = starting_with(position.partial), self.moves(position.state).items()
        return {after: found for after, ranges in moves if (found := overlap(ranges, possible))}


def run_to_end(work: Generator[None, None, T]) -> T:
    """Run pausable work without a pause, and return its result."""
    try:
        while True:
            next(work)
    except StopIteration as done:
        result: T = done.value
        return result
