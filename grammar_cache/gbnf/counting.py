"""Writes a repetition of a string's characters as GBNF rules that count them.

xgrammar precomputes the tokens that stay inside a rule, and tries all others at each mask. In
`char{0,60}` nearly every token leaves the rule `char`, so each mask walks the whole vocabulary. A
rule that ends by calling the next one is never left:

    c2 ::= [plain] c1 | escape c1 | end
    c1 ::= [plain] c0 | escape c0 | end
    c0 ::= end
"""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import EMPTY, Expr

BLOCK = 128
"""Each rule costs xgrammar a walk of the vocabulary to compile, so higher counts reuse a block."""


def repeats_characters(expr: Expr) -> TypeGuard[ex.Repeat]:
    """Whether `expr` repeats a choice between a character class and longer spellings."""
    if not (isinstance(expr, ex.Repeat) and isinstance(item := expr.item, ex.Alt)):
        return False
    has_class = any(isinstance(option, ex.Chars) for option in item.options)
    return has_class and not item.nullable and expr.most != 1


class _Left(NamedTuple):
    """From `least` to `most` items are still to come, and then `end`."""

    item: Expr
    least: int
    most: int | None
    end: Expr

    def after(self, count: int) -> "_Left":
        most = None if self.most is None else self.most - count
        return self._replace(least=max(self.least - count, 0), most=most)


class CountingRules:
    """Repetitions with the same item and the same end share their rules."""

    def __init__(self, write: Callable[[Expr], str]) -> None:
        """`write` gives a short text for an expression, such as the name of its rule."""
        self._write = write
        self._names: dict[_Left, str] = {}
        self._pending: list[_Left] = []
        self.rules: list[tuple[str, str]] = []

    def name(self, repeat: ex.Repeat, end: Expr) -> str:
        """The name of a rule for the repetition and then `end`."""
        name = self._name(_Left(repeat.item, repeat.least, repeat.most, end))
        while self._pending:
            left = self._pending.pop()
            self.rules.append((self._names[left], " | ".join(self._options(left))))
        return name

    def _name(self, left: _Left) -> str:
        if left not in self._names:
            self._names[left] = f"c{len(self._names)}"
            self._pending.append(left)
        return self._names[left]

    def _options(self, left: _Left) -> list[str]:
        item, least, most, end = left
        if most == 0:
            return [self._write(end)]
        if (least or most or 0) > BLOCK:
            block = self._name(_Left(item, BLOCK, BLOCK, EMPTY))
            shorter = [] if least else [self._name(left._replace(most=BLOCK - 1))]
            return [*shorter, f"{block} {self._name(left.after(BLOCK))}"]
        assert isinstance(item, ex.Alt)
        rest = self._name(left.after(1))
        options = [f"{self._write(option)} {rest}" for option in item.options]
        return options if least else [*options, self._write(end)]
