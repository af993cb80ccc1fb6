"""Finds the shortest way to finish a grammar from any state."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from itertools import count

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.any_order import completion
from endstop.grammar_cache.language.derivatives import Derivatives
from endstop.grammar_cache.language.escaping import escape
from endstop.grammar_cache.language.expressions import NOTHING, Expr, Rules
from endstop.grammar_cache.language.ranges import filler_char
from endstop.grammar_cache.language.traversal import (
    children,
    depth_first,
    reachable,
    rewriter,
    users_of,
)

LONGEST = 16_384
UNKNOWN = "?" * LONGEST
"""A placeholder for a completion that is too long or too hard to find. Detect it by its length."""

Texts = dict[Expr, str | None]

_TEXT_OVERHEAD_BYTES = 120


class Automaton(Derivatives):
    def __init__(
        self, rules: Rules | None = None, solved: Texts | None = None, max_search_steps: int = 3000
    ) -> None:
        """`solved`, if given, holds shortest texts that are already known, for every rule at least.

        `max_search_steps` bounds each search through intersections.
        """
        super().__init__(rules)
        self._max_search_steps = max_search_steps
        self._solved = solved or {}
        self._shortest = dict(self._solved)
        if solved is None:
            self._solve_rules()

    def forget(self) -> None:
        super().forget()
        self._shortest = dict(self._solved)

    def shortest(self, state: Expr) -> str | None:
        """A shortest text that the state matches, or None if it matches nothing."""
        return self._text(state, self._shortest)

    closing = shortest
    """The text with which to finish a reply. A subclass may rule out the shortest."""

    def _text(self, root: Expr, irregular: Texts) -> str | None:
        """The shortest text of `root`. `irregular` memoises the texts that depend on rules."""
        regular = self._shortest

        def memo(expr: Expr) -> Texts:
            return regular if expr.regular else irregular

        # This avoids recursion, since it runs in the server and a number may nest 400 deep.
        stack = [] if root in memo(root) else [root]
        while stack:
            expr = stack[-1]
            if missing := [part for part in _parts_of_text(expr) if part not in memo(part)]:
                stack += missing
            elif stack.pop() not in memo(expr):
                found = self._from_parts(expr, lambda part: memo(part)[part])
                memo(expr)[expr] = found and found[:LONGEST]
                self._count(_TEXT_OVERHEAD_BYTES + len(found or ""))
        return memo(root)[root]

    def _from_parts(self, expr: Expr, text: Callable[[Expr], str | None]) -> str | None:
        match expr:
            case ex.Cat():
                head, tail = text(expr.head), text(expr.tail)
                return None if head is None or tail is None else head + tail
            case ex.Filled():
                return expr.filler
            case ex.Delimited() | ex.Lexeme():
                return text(expr.item)
            case _ if expr.nullable:
                return ""
            case ex.Text():
                return expr.value
            case ex.Chars():
                return filler_char(expr.ranges)
            case ex.Ref():
                return self._solved.get(expr)
            case ex.Alt():
                return min(filter(None, map(text, expr.options)), key=_rank, default=None)
            case ex.Repeat():
                item = text(expr.item)
                return item and item * min(expr.least, LONGEST // len(item) + 1)
            case ex.Escaped():
                item = text(expr.item)
                return item and escape(item)
            case ex.AnyOrder():
                return completion(expr, text)
            case ex.SourceRun():
                return self._text_of_run(expr)
        return self._search(expr)

    def _text_of_run(self, run: ex.SourceRun) -> str | None:
        """A placeholder, since without a source any quote is assumed to be possible."""
        return "?"

    def _search(self, start: Expr) -> str | None:
        """A* search for the shortest match of an intersection or a complement."""
        if self._is_too_long(start):
            return None
        parts = start.parts if isinstance(start, ex.And) else ()
        for part in parts:
            guess = self.shortest(part) if part.plain else None
            if guess and all(other is part or self._fits(other, guess) for other in parts):
                return guess
        order = count()
        queue = [(0, 0, "", next(order), start)]
        seen = {start}
        for _ in range(self._max_search_steps):
            if not queue:
                return None
            *_, written, _, state = heapq.heappop(queue)
            if state.nullable or state.plain or state in self._shortest:
                if (rest := self.shortest(state)) is None:
                    continue
                # Later states on this path are the likeliest to be asked about next.
                for index, char in enumerate(written):
                    self._shortest[start] = (written[index:] + rest)[:LONGEST]
                    start = self.step(start, char)
                self._count(len(written) * (len(written) + len(rest)))
                return written + rest
            for after, ranges in self.moves(state).items():
                if after not in seen:
                    seen.add(after)
                    if self._is_too_long(after):
                        continue
                    path = written + filler_char(ranges)
                    estimate = len(path) + self._at_least(after)
                    heapq.heappush(queue, (estimate, -len(path), path, next(order), after))
        return UNKNOWN

    def _fits(self, part: Expr, guess: str) -> bool:
        if isinstance(part, ex.Repeat) and part.item is ex.ANY_CHAR:
            return part.least <= len(guess) <= _at_most(part)
        return len(guess) < self._max_search_steps and self.matches(part, guess)

    def _is_too_long(self, expr: Expr) -> bool:
        """Whether a pattern needs more characters than a length limit beside it leaves."""
        most = _at_most(expr)
        return most < LONGEST and self._at_least(expr) > most

    def _at_least(self, expr: Expr) -> int:
        if expr.plain:
            return len(self.shortest(expr) or "")
        match expr:
            case ex.And():
                return max(map(self._at_least, expr.parts))
            case ex.Alt():
                return min(map(self._at_least, expr.options))
            case ex.Cat():
                return sum(map(self._at_least, ex.links(expr)))
        return int(not expr.nullable)

    def _solve_rules(self) -> None:
        users = users_of(self.rules)
        queue, queued = deque(reversed(self.rules)), set(self.rules)
        while queue:
            queued.remove(rule := queue.popleft())
            found, known = self._text(self.rules[rule], {}), self._solved.get(ex.ref(rule))
            if found is not None and (known is None or _rank(found) < _rank(known)):
                self._solved[ex.ref(rule)] = found
                queue += (user for user in users[rule] if user not in queued)
                queued.update(users[rule])


def _parts_of_text(expr: Expr) -> tuple[Expr, ...]:
    """The parts whose shortest texts are needed to build the shortest text of `expr`."""
    if isinstance(expr, ex.Cat | ex.Delimited):
        return children(expr)
    is_whole = expr.nullable or isinstance(expr, ex.And | ex.Not | ex.Filled | ex.SourceRun)
    return () if is_whole else children(expr)


def _at_most(expr: Expr) -> float:
    match expr:
        case ex.Chars():
            return 1
        case ex.Repeat(item=ex.Chars(), most=int(most)):
            return most
        case ex.And():
            return min(map(_at_most, expr.parts))
    return math.inf


def _rank(text: str) -> tuple[int, str]:
    return len(text), text


def trimmed(root: Expr, automaton: Automaton) -> tuple[Expr, Rules]:
    """The grammar without parts that no text can finish, so that a reply meets no dead end."""

    def prune(expr: Expr) -> Expr | None:
        if automaton.shortest(expr) is None:
            return NOTHING
        return expr if isinstance(expr, ex.Lexeme | ex.SourceRun) else None

    rewrite = rewriter(prune)
    return reachable(rewrite(root), lambda rule: rewrite(automaton.rules[rule]))


def searched_texts(root: Expr, rules: Rules, automaton: Automaton) -> Texts:
    """The shortest texts that take a search to find: those of rules and of intersections."""

    def inside(expr: Expr) -> tuple[Expr, ...]:
        is_whole = isinstance(expr, ex.And | ex.Not | ex.SourceRun)
        return () if is_whole or (expr.plain and expr.regular) else children(expr)

    parts = depth_first([root, *rules.values()], inside)
    searched = [*map(ex.ref, rules), *(part for part in parts if isinstance(part, ex.And | ex.Not))]
    return {expr: automaton.shortest(expr) for expr in searched}
