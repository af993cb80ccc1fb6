"""Reads text against a grammar.

A state is the expression for what may still follow (a Brzozowski derivative), so it is immutable
and free to fork. Reading works on characters, and needs no tokenizer.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.any_order import unfolded
from endstop.grammar_cache.language.escaping import escaped_char
from endstop.grammar_cache.language.expressions import ANY_TEXT, EMPTY, NOTHING, Expr, Rules
from endstop.grammar_cache.language.ranges import Ranges, holds, merged
from endstop.grammar_cache.language.traversal import children

_ENTRY_BYTES = 700
"""The approximate size of one memoised step, with the new expressions that it leads to."""


class Overworked(Exception):
    """The memo has passed its limit. Its entries are still correct."""


class Derivatives:
    def __init__(self, rules: Rules | None = None) -> None:
        self.rules = rules or {}
        self.memo_bytes = 0
        """An estimate of all that `forget` would free."""
        self.memo_limit = math.inf
        """All new work is memoised, so this limits time as well as memory."""
        self._steps: dict[tuple[Expr, str], Expr] = {}
        self._bodies: dict[Expr, Expr] = {}

    def forget(self) -> None:
        self._steps, self._bodies, self.memo_bytes = {}, {}, 0

    def read(self, state: Expr, text: str) -> Expr:
        for char in text:
            state = self._steps.get((state, char)) or self.step(state, char)
        return state

    def matches(self, expr: Expr, text: str) -> bool:
        return self.read(expr, text).nullable

    def step(self, state: Expr, char: str) -> Expr:
        after = self._steps.get((state, char))
        if after is None:
            found = [
                ex.cat(stepped, rest)
                for head, rest in self._heads(state)
                if (stepped := self._step_head(head, char)) is not NOTHING
            ]
            after = found[0] if len(found) == 1 else _with_merged_counts(ex.alt(*found))
            self._steps[state, char] = after
            self._count(_ENTRY_BYTES * max(len(found), 1))
        return after

    def is_spelled_out(self, state: Expr) -> bool:
        """Whether the next character must be from a literal text, and not from any class."""
        return all(isinstance(leaf, str) for leaf in self._first_leaves(state))

    def moves(self, state: Expr) -> dict[Expr, Ranges]:
        """Map each next state to the characters that lead to it."""
        targets = defaultdict(list)
        for kind in _partition(frozenset(self._first_leaves(state))):
            targets[self.step(state, chr(kind.ranges[0][0]))].append(kind)
        targets.pop(NOTHING, None)
        return {after: _union(*kinds) for after, kinds in targets.items()}

    def only_char(self, state: Expr) -> str | None:
        """The next character, if only one can come. This takes fewer steps than `moves`."""
        found = None
        for kind in _partition(frozenset(self._first_leaves(state))):
            (low, high), *others = kind.ranges
            if self.read(state, chr(low)) is not NOTHING:
                if found is not None or others or low != high:
                    return None
                found = chr(low)
        return found

    def _count(self, size_bytes: int) -> None:
        self.memo_bytes += size_bytes
        if self.memo_bytes > self.memo_limit:
            raise Overworked

    def first_parts(self, state: Expr) -> Iterator[ex.Chars | ex.Text | ex.SourceRun]:
        """The smallest parts that can read the next character."""
        stack, seen = [state], set()
        while stack:
            for head, _ in self._heads(stack.pop()):
                if head not in seen:
                    seen.add(head)
                    if isinstance(head, ex.Chars | ex.Text | ex.SourceRun):
                        yield head
                    else:
                        stack += (head,) if isinstance(head, _FOLDED) else children(head)

    def _first_leaves(self, state: Expr) -> Iterator[ex.Chars | str]:
        """The classes and characters that the next character is compared with."""
        for part in self.first_parts(state):
            if isinstance(part, ex.Chars):
                yield part
            elif isinstance(part, ex.Text):
                yield from part.value[:1]

    def _heads(self, state: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Each part that can read the next character, with what follows it."""
        stack, seen = [state], set()
        while stack:
            if (expr := stack.pop()) in seen:
                continue
            seen.add(expr)
            if isinstance(expr, ex.Cat):
                yield expr.head, expr.tail
                if expr.head.nullable:
                    stack.append(expr.tail)
            elif isinstance(expr, ex.Alt):
                stack += expr.options
            elif isinstance(expr, _FOLDED):
                stack.append(self._body(expr))
            else:
                yield expr, EMPTY

    def _body(self, expr: ex.Ref | ex.AnyOrder | ex.Escaped) -> Expr:
        if isinstance(expr, ex.Ref):
            return self.rules[expr.rule]
        if (body := self._bodies.get(expr)) is None:
            if isinstance(expr, ex.AnyOrder):
                body = unfolded(expr)
                self._count(_ENTRY_BYTES * len(expr.items))
            else:
                moves = self.moves(expr.item).items()
                body = ex.alt(*(ex.cat(escaped_char(on), ex.escaped(to)) for to, on in moves))
                self._count(_ENTRY_BYTES * len(moves))
            self._bodies[expr] = body
        return body

    def _step_head(self, expr: Expr, char: str) -> Expr:
        match expr:
            case ex.Text():
                return ex.text(expr.value[1:]) if expr.value[:1] == char else NOTHING
            case ex.Chars():
                return EMPTY if holds(expr.ranges, ord(char)) else NOTHING
            case ex.Repeat():
                if (after := self.step(expr.item, char)) is NOTHING:
                    return NOTHING
                most = None if expr.most is None else expr.most - 1
                return ex.cat(after, ex.repeat(expr.item, max(expr.least - 1, 0), most))
            case ex.Lexeme():
                return self.step(expr.item, char)
            case ex.And():
                return ex.both(*(self.step(part, char) for part in expr.parts))
            case ex.Not():
                return ex.negate(self.step(expr.item, char))
            case ex.Delimited():
                return ex.delimited(self.step(expr.item, char))
            case ex.Filled():
                after = self.step(expr.item, char)
                keeps = expr.filler[0] == char and after is not NOTHING
                return ex.filled(after, expr.filler[1:]) if keeps else after
            case ex.Marker():
                return NOTHING
            case ex.SourceRun():
                return self._step_run(expr, char)
        return self.step(expr, char)

    def _step_run(self, run: ex.SourceRun, char: str) -> Expr:
        return NOTHING


_FOLDED = (ex.Ref, ex.AnyOrder, ex.Escaped)


def _with_merged_counts(state: Expr) -> Expr:
    """Merge options that differ only in a count, or `.*a.{200}` would gain one with each `a`."""
    if not isinstance(state, ex.Alt) or len(state.options) < 3:
        return state
    options, counts = [], defaultdict(list)
    for option in state.options:
        head, tail = (option.head, option.tail) if isinstance(option, ex.Cat) else (option, EMPTY)
        if isinstance(head, ex.Repeat) and head.most is not None:
            counts[head.item, tail].append((head.least, head.most))
        else:
            options.append(option)
    for (item, tail), spans in counts.items():
        # If `.*` follows, the lowest count matches everything that the others do.
        kept = [min(spans)] if tail is ANY_TEXT else merged(spans)
        options += (ex.cat(ex.repeat(item, least, most), tail) for least, most in kept)
    return ex.alt(*options)


@lru_cache(maxsize=512)
def _partition(leaves: frozenset[ex.Chars | str]) -> list[ex.Chars]:
    """Split all characters into the fewest classes that no leaf distinguishes within."""
    toggles = defaultdict(int, {0: 0, 0x110000: 0})
    for index, leaf in enumerate(leaves):
        for low, high in [(ord(leaf),) * 2] if isinstance(leaf, str) else leaf.ranges:
            toggles[low] ^= 1 << index
            toggles[high + 1] ^= 1 << index
    spans, inside = defaultdict(list), 0
    for low, end in pairwise(sorted(toggles)):
        inside ^= toggles[low]
        spans[inside].append((low, end - 1))
    return [kind for kind in map(ex.chars, spans.values()) if isinstance(kind, ex.Chars)]


@lru_cache(maxsize=512)
def _union(*kinds: ex.Chars) -> Ranges:
    return merged(span for kind in kinds for span in kind.ranges)
