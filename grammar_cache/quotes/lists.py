"""Stops a field in a list from quoting a value more often than the source has it.

Only counts are kept. The final check decides which occurrence each value is, since choosing one
here could rule out a correct value later in the list.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import LONGEST, UNKNOWN
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, Expr, Rules, SourceRun
from endstop.grammar_cache.language.ranges import Ranges
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.language.traversal import (
    depth_first,
    irregular_parts,
    leading_parts,
    users_of,
)
from endstop.grammar_cache.quotes.automaton import (
    RunsByQuote,
    SharedSteps,
    SourceAutomaton,
    with_begun_runs,
    without_begun_runs,
)
from endstop.grammar_cache.quotes.list_paths import ListScan, without_quotes
from endstop.grammar_cache.quotes.runs import BegunRun
from endstop.grammar_cache.source.index import Index
from endstop.grammar_cache.source.occurrences import Field, field_of

_STATE_BYTES = 400


class FieldUsage(NamedTuple):
    """What one field has quoted."""

    counts: Mapping[str, int] = {}
    """How often each value was quoted, by its `Index.key`."""
    used_up: frozenset[str] = frozenset()
    """The keys of the values that were quoted as often as they occur."""
    dead_ends: tuple[str, ...] = ()
    """Spellings of used-up values that may not be the prefix of any other available value."""
    texts: frozenset[str] = frozenset()
    """The used-up values, as the reply wrote them."""


_UNUSED = FieldUsage()
Usage = Mapping[tuple[Field, Index], FieldUsage]


@dataclass(eq=False, slots=True)
class InList(ex.Delimited):
    """A state inside a list with quotes. It is always the whole state or a top-level option."""

    scan: ListScan
    usage: Usage
    if_retracted: "InList | None" = None
    """The state after this item and its comma are retracted. If None, repeats are masked."""
    ended: Expr | None = field(default=None, init=False)
    """Caches the result of `ListAutomaton._ended`."""


def quoting_lists(rules: Rules) -> frozenset[int]:
    """The rules that are lists, and that hold a quote at any depth."""
    direct = (
        rule
        for rule, body in rules.items()
        if any(isinstance(part, SourceRun) for part in irregular_parts(body))
    )
    found = set(depth_first(direct, users_of(rules).__getitem__))
    texts = {rule: [e for e in ex.links(rules[rule]) if isinstance(e, ex.Text)] for rule in found}
    return frozenset(rule for rule in found if texts[rule][:1] == [ex.text("[")])


class ListAutomaton(SourceAutomaton):
    """`read` tracks each field's usage. `step` ignores usage, and is for the parts of a state."""

    def __init__(
        self,
        language: Language,
        runs: RunsByQuote,
        lists: frozenset[int],
        shared: SharedSteps | None = None,
    ) -> None:
        self._lists = lists
        self._read: dict[tuple[Expr, str], Expr] = {}
        self._runs_at: dict[Expr, list[SourceRun]] = {}
        super().__init__(language, runs, shared)

    def forget(self) -> None:
        super().forget()
        self._read, self._runs_at = {}, {}

    def runs_at(self, state: Expr) -> list[SourceRun]:
        """The quotes that can read the next character."""
        if (found := self._runs_at.get(state)) is None:
            found = [part for part in self.first_parts(state) if isinstance(part, SourceRun)]
            self._runs_at[state] = found
            self._count(_STATE_BYTES)
        return found

    def step(self, state: Expr, char: str) -> Expr:
        after = self._shared.after.get((state, char)) or self._steps.get((state, char))
        if after is None and isinstance(state, ex.Cat) and isinstance(state.head, SourceRun):
            after = self._steps[state, char] = self._step_quote(state.head, state.tail, char)
            self._count(_STATE_BYTES)
        elif after is None:
            before, after = self.memo_bytes, super().step(state, char)
            if state.regular or not (self.runs_at(state) or _is_in_a_list(state)):
                self._shared.add(state, char, after, self.memo_bytes - before)
        return after

    def read(self, state: Expr, text: str) -> Expr:
        if not self._lists:
            return super().read(state, text)
        for char in text:
            if (after := self._read.get((state, char))) is None:
                found = [each for part in _parts(state) for each in self._after(part, char)]
                after = found[0] if len(found) == 1 else ex.alt(*found)
                self._read[state, char] = after
                self._count(_STATE_BYTES)
            state = after
        return state

    def moves(self, state: Expr) -> dict[Expr, Ranges]:
        moves = super().moves(state)
        if not (self._lists and _is_in_a_list(state)):
            return moves
        moves = {self.read(state, chr(ranges[0][0])): ranges for ranges in moves.values()}
        return {after: ranges for after, ranges in moves.items() if after is not NOTHING}

    def outside_quotes(self, state: Expr) -> Expr:
        """The state if every begun quote ends here, with no source or usage left in it."""
        found = [self._outside_quotes(part) for part in _parts(state)]
        return found[0] if len(found) == 1 else ex.alt(*found)

    def _outside_quotes(self, state: Expr) -> Expr:
        if not isinstance(state, InList):
            return without_begun_runs(state)
        # Most values that could end here go on, so usage is updated only if it could matter.
        for run in self.runs_at(state.item):
            if run.nullable and isinstance(run, BegunRun):
                usage, key = self._usage(state, run), self.runs_of(run).index.key(run.text)
                if key in usage.used_up or not self._may_grow(run, key, usage):
                    ended = self._ended(state)
                    return ended.item if isinstance(ended, InList) else ended
        return without_begun_runs(state.item)

    def dead_ends(self, state: Expr, run: SourceRun) -> tuple[str, ...]:
        """The run's `FieldUsage.dead_ends`. Tokens that lead towards these must be verified."""
        lists = (p for p in _parts(state) if isinstance(p, InList) and not p.if_retracted)
        return tuple(text for part in lists for text in self._usage(part, run).dead_ends)

    def retractable(self, state: Expr, before_comma: Expr, is_last: bool) -> Expr:
        """Make the current item retractable, if it may be a repeat that the list can do without.

        If `is_last` is true, retracting the item also ends the list.
        """
        if not (isinstance(state, InList) and isinstance(before_comma, InList)):
            return state
        path, before = state.scan.path, self._ended(before_comma)
        is_between_items = before_comma.scan == ListScan(path) and path[-1] is None
        if not (is_between_items and isinstance(before, InList)):
            return state
        if (closed := self.step(before.item, "]")) is NOTHING:
            return state
        if not any(usage.used_up for usage in state.usage.values()):
            return state
        item = ex.cat(ex.text("]"), closed) if is_last else before.item
        return replace(state, if_retracted=replace(before, item=item, if_retracted=None))

    def is_repeat(self, state: InList) -> bool:
        """Whether the current item is retractable, and would be retracted if it ended here."""

        def end(run: BegunRun) -> Expr:
            is_used_up = self.runs_of(run).index.key(run.text) in self._usage(state, run).used_up
            return EMPTY if run.nullable and not is_used_up else NOTHING

        may_end = state.if_retracted and any(run.nullable for run in self.runs_at(state.item))
        return bool(may_end) and with_begun_runs(state.item, end) is NOTHING

    def closing(self, state: Expr) -> str | None:
        """A short text that completes the state without quoting any value too often."""
        written = ""
        while (rest := self.shortest(state)) is not None and self._lists:
            if len(written) + len(rest) >= LONGEST:
                return UNKNOWN
            if self.read(state, rest).nullable:
                return written + rest
            if (value := self._unused_value(state, rest[:1])) is not None:
                parts = _parts(self.read(state, value))
                state = ex.alt(*(self._ended(part) for part in parts if isinstance(part, InList)))
                written += value
                continue
            for char in rest:
                state, written = self.read(state, char), written + char
                if state is NOTHING or self.runs_at(state):
                    break
        return rest

    def _unused_value(self, state: Expr, first: str) -> str | None:
        """The rest of a value that isn't used up, if a quote has begun or `first` begins one."""
        for part in (each for each in _parts(state) if isinstance(each, InList)):
            for run in self.runs_at(part.item):
                is_next = isinstance(run, BegunRun) or self.step(run, first) is not NOTHING
                endings = self.runs_of(run).endings(run, short_first=True) if is_next else ()
                ending = self._unused_ending(run, self._usage(part, run), endings)
                if ending is not None:
                    return self.remaining_text(run, ending)
        return None

    def _after(self, state: Expr, char: str) -> Iterator[Expr]:
        if not isinstance(state, InList):
            after = self.step(state, char)
            opens = char == "[" and after is not NOTHING and self._opens_a_list(state)
            yield _in_list(after, ListScan(), {}) if opens else after
            return
        may_end = any(run.nullable for run in self.runs_at(state.item))
        if not may_end or self.step(without_begun_runs(state.item), char) is NOTHING:
            yield self._moved(state, char)
            return
        going = with_begun_runs(state.item, lambda run: self.step(run, char), others=False)
        if going is not NOTHING:
            yield self._arrived(state, going, char)
        if isinstance(ended := self._ended(state), InList):
            yield self._moved(ended, char)

    def _moved(self, state: InList, char: str) -> Expr:
        after = self.step(state.item, char)
        return after if after is NOTHING else self._arrived(state, after, char)

    def _arrived(self, state: InList, after: Expr, char: str) -> Expr:
        def if_unused(run: BegunRun) -> Expr:
            usage = self._usage(state, run)
            is_live = not usage.dead_ends or self._has_unused(run, usage, _is_in_a_set(after))
            return run if is_live else NOTHING

        # A raw string may hold brackets and commas, which the scan would mistake for JSON's.
        is_raw = any(
            isinstance(r, BegunRun) and r.rule.spelling == "raw" for r in self.runs_at(after)
        )
        scan = state.scan if is_raw else state.scan.after(char)
        if not scan.path:
            return after
        is_over = is_raw or scan.path != state.scan.path or (char == "," and not scan.in_string)
        if_retracted = None if is_over else state.if_retracted
        if not if_retracted and any(usage.dead_ends for usage in state.usage.values()):
            after = with_begun_runs(after, if_unused)
        return _in_list(after, scan, state.usage, if_retracted)

    def _ended(self, state: InList) -> Expr:
        """The state if every begun quote ends here and is counted in its field's usage."""
        if not any(isinstance(run, BegunRun) for run in self.runs_at(state.item)):
            return state
        if state.ended is None and state.if_retracted and self.is_repeat(state):
            item = ex.cat(ex.text('"' * state.scan.in_string), state.if_retracted.item)
            state.ended = _in_list(item, state.scan, state.if_retracted.usage)
        if state.ended is None:
            usage, emptied = dict(state.usage), list[BegunRun]()

            def end(run: BegunRun) -> Expr:
                before, index = self._usage(state, run), self.runs_of(run).index
                if not run.nullable:
                    return NOTHING
                if (key := index.key(run.text)) in before.used_up:
                    set_sees_it = run.text in before.texts and _is_in_a_set(state.item)
                    return EMPTY if set_sees_it else NOTHING
                after = usage[self._field(state, run)] = self._after_use(run, key, before)
                emptied.extend([run] * (len(after.dead_ends) > len(before.dead_ends)))
                return EMPTY

            def is_used_up(quote: SourceRun) -> bool:
                mine = usage.get(self._field(state, quote))
                return mine is not None and not self._has_unused(quote, mine)

            item = with_begun_runs(state.item, end)
            if any(is_used_up(ex.source_run(run.item, run.rule)) for run in emptied):
                item = without_quotes(self, item, state.scan, state.scan.path, is_used_up)
            copied = sum(len(self._usage(state, run).counts) for run in emptied)
            self._count(_STATE_BYTES + 100 * copied)
            state.ended = _in_list(item, state.scan, usage)
        return state.ended

    def _after_use(self, run: BegunRun, key: str, before: FieldUsage) -> FieldUsage:
        index, count = self.runs_of(run).index, before.counts.get(key, 0) + 1
        after = before._replace(counts={**before.counts, key: count})
        if next(islice(index.occurrences(key), count, None), None):
            return after
        after = after._replace(used_up=after.used_up | {key}, texts=after.texts | {run.text})
        spellings = {run.text, key, *index.spellings(key)}
        # One spelling may be extensible where another isn't: 2 can become 20, but 2.0 can't.
        if len(spellings) == 1 and self._has_unused(run, after):
            return after
        return after._replace(dead_ends=(*after.dead_ends, *spellings))

    def _may_grow(self, run: BegunRun, key: str, usage: FieldUsage) -> bool:
        runs = self.runs_of(run)
        keys = (runs.index.key(run.text + ending) for ending in runs.endings(run) if ending)
        return any(each != key and each not in usage.used_up for each in keys)

    def _has_unused(self, run: SourceRun, usage: FieldUsage, in_a_set: bool = False) -> bool:
        return self._unused_ending(run, usage, self.runs_of(run).endings(run), in_a_set) is not None

    def _unused_ending(
        self, run: SourceRun, usage: FieldUsage, endings: Iterable[str], in_a_set: bool = False
    ) -> str | None:
        """The first ending that isn't used up. A set rejects exact repeats itself, so they pass."""
        index = self.runs_of(run).index
        for ending in endings:
            value = run.text + ending
            if index.key(value) not in usage.used_up or (in_a_set and value in usage.texts):
                return ending
        return None

    def _field(self, state: InList, run: SourceRun) -> tuple[Field, Index]:
        return field_of(state.scan.path, run.rule.pointer), self.runs_of(run).index

    def _usage(self, state: InList, run: SourceRun) -> FieldUsage:
        return state.usage.get(self._field(state, run), _UNUSED)

    def _opens_a_list(self, state: Expr) -> bool:
        parts = leading_parts(state, self.rules)
        return any(isinstance(part, ex.Ref) and part.rule in self._lists for part in parts)


def with_usage_reset(state: Expr) -> Expr:
    parts = _parts(state)
    return ex.alt(*(_in_list(p.item, p.scan, {}) if isinstance(p, InList) else p for p in parts))


def _parts(state: Expr) -> tuple[Expr, ...]:
    if isinstance(state, ex.Alt) and any(isinstance(each, InList) for each in state.options):
        return state.options
    return (state,)


def _is_in_a_list(state: Expr) -> bool:
    return any(isinstance(part, InList) for part in _parts(state))


def _is_in_a_set(state: Expr) -> bool:
    """Whether the quote at the state's start is a whole item of a list with `uniqueItems`."""
    if isinstance(state, ex.Alt):
        return any(map(_is_in_a_set, state.options))
    return ex.FRESH in ex.links(state)[:3]


def _in_list(item: Expr, scan: ListScan, usage: Usage, if_retracted: InList | None = None) -> Expr:
    if item is NOTHING:
        return item
    return InList(item, scan, usage, if_retracted, regular=False, plain=item.plain)


def is_retractable(state: Expr) -> bool:
    return isinstance(state, InList) and state.if_retracted is not None
