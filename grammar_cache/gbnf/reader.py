"""Reads GBNF, as llama.cpp defines it, into our own notation.

The reader also accepts the xgrammar extensions that real grammars rely on: `_` and `.` in names,
rules that span lines, more escapes, left recursion, and lookahead hints, which are skipped.
"""

import re

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import ANY_CHAR, EMPTY, Expr, Rules
from endstop.grammar_cache.language.ranges import Ranges, inverted, merged

_NAME = r"[\w-][\w.-]*"
_RULE = re.compile(rf"^[ \t\ufeff]*{_NAME}\s*::=", re.MULTILINE)
_SPACE = r"(?:[\s\ufeff]|#[^\r\n]*)*+"
_HEX = "[0-9a-fA-F]"
_HEX_ESCAPE = rf"\\(?:x({_HEX}{{2}})|u({_HEX}{{4}})|U(00(?:0{_HEX}|10){_HEX}{{4}}))"
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "b": 8, "a": 7, "e": 27, "0": 0}


def is_gbnf(source: str) -> bool:
    """A grammar that isn't GBNF is treated as Lark."""
    return bool(_RULE.search(source))


class GbnfReader:
    _space = _SPACE

    def __init__(self, source: str) -> None:
        self._source = source
        self._position = 0
        self._numbers: dict[str, int] = {}

    def grammar(self) -> tuple[Expr, Rules]:
        """The rules are as written: they may match the empty text, or be left-recursive."""
        rules: Rules = {}
        while not self._token(r"\Z"):
            head = self._token(rf"({_NAME}){_SPACE}::=")
            if not head:
                raise self._error("expected more of the rule, or a new rule such as `name ::=`")
            rules[self._number(head[1])] = self._alternatives()
        root = ex.ref(self._number("root"))
        self._check_defined(rules)
        return root, rules

    def _check_defined(self, rules: Rules) -> None:
        for name, number in self._numbers.items():
            if number not in rules:
                raise BadRequest(f"The grammar has no rule named {name[:100]}.")

    def _number(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def _take(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(pattern, re.DOTALL).match(self._source, self._position)
        if found:
            self._position = found.end()
        return found

    def _token(self, pattern: str) -> re.Match[str] | None:
        self._take(self._space)
        return self._take(pattern)

    def _error(self, problem: str) -> BadRequest:
        before = self._source[: self._position].split("\n")
        where = f"line {len(before)}, column {len(before[-1]) + 1}"
        return BadRequest(f"The grammar is invalid at {where}: {problem}.")

    def _alternatives(self) -> Expr:
        options: list[list[Expr]] = [[]]
        while True:
            if self._token(r"\|"):
                options.append([])
            elif (item := self._item()) is not None:
                options[-1].append(self._quantified(item))
            else:
                return ex.alt(*(ex.cat(*parts) for parts in options))

    def _item(self) -> Expr | None:
        if self._take('"'):
            codes = []
            while not self._take('"'):
                codes.append(self._code_point())
            return ex.text("".join(map(chr, codes)))
        if opening := self._take(r"\[(\^?)"):
            ranges = self._class_members()
            return ex.chars(inverted(ranges) if opening[1] else ranges)
        if opening := self._take(r"\((=?)"):
            inside = self._alternatives()
            if not self._take(r"\)"):
                raise self._error("expected )")
            return EMPTY if opening[1] else inside
        if self._take(r"\."):
            return ANY_CHAR
        if self._take("(?=!?<)"):
            raise self._error("a token such as <think> isn't supported; put its text in quotes")
        name = self._take(rf"((?>{_NAME}))(?!{_SPACE}::=)")
        return ex.ref(self._number(name[1])) if name else None

    def _quantified(self, item: Expr) -> Expr:
        while found := self._token(r"([*+?])|\{\s*(\d{0,9})\s*(,?)\s*(\d{0,9})\s*\}"):
            sign, least, comma, most = found.groups()
            if sign:
                item = ex.repeat(item, int(sign == "+"), 1 if sign == "?" else None)
            elif not (least or most) or (most and (not comma or int(most) < int(least or 0))):
                raise self._error("counts must be {m}, {m,} or {m,n}, with m no more than n")
            else:
                limit = int(most) if most else None if comma else int(least)
                item = ex.repeat(item, int(least or 0), limit)
        return item

    def _class_members(self) -> Ranges:
        spans = []
        while not self._take(r"\]"):
            low = self._code_point()
            high = self._code_point() if self._take(r"-(?!\])") else low
            if high < low:
                raise self._error("range out of order")
            spans.append((low, high))
        return merged(spans)

    def _code_point(self) -> int:
        if found := self._take(r"[^\\]|\\[\W_]"):
            return ord(found[0][-1])
        if found := self._take(_HEX_ESCAPE):
            return int(next(filter(None, found.groups())), 16)
        if found := self._take(rf"\\([{''.join(_CONTROLS)}])"):
            return _CONTROLS[found[1]]
        if self._take(r"(?=\\.)"):
            raise self._error(r"unknown escape; \x takes two hex digits, \u four and \U eight")
        raise self._error("a string or class isn't closed")
