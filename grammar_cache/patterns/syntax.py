"""Parses ECMA-262 regular expressions, and common syntax from other dialects.

Flags and escapes are resolved here, so the tree means the same to all its readers.
"""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

from endstop.grammar_cache.language.ranges import UNICODE, Ranges, inverted, merged
from endstop.grammar_cache.patterns import character_sets as sets

_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "b": 8, "0": 0}
_POSIX_CLASS = r"\[:(\^?)([a-z]+):\]"
# In ECMA-262, `[]` and `[^]` are complete classes. Other dialects read that `]` as a member, as in
# `[^]]`. We do the same if a later `]` closes the class.
_BRACKET_AS_MEMBER = rf"(?=\](?:\\.|{_POSIX_CLASS}|[^\[\]\\])*+\[?\])"


class PatternError(ValueError):
    pass


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Alternatives:
    options: tuple[tuple["Node", ...], ...]
    group: int | None = None
    """The group's number, if it is a capturing group."""


@dataclass(frozen=True)
class Repetition:
    item: "Node"
    least: int
    most: int | None
    lazy: bool


@dataclass(frozen=True)
class Lookaround:
    item: "Node"
    behind: bool
    negative: bool


@dataclass(frozen=True)
class WordBoundary:
    negative: bool


@dataclass(frozen=True)
class Backreference:
    group: int
    any_case: bool


Node = Characters | Alternatives | Repetition | Lookaround | WordBoundary | Backreference

TEXT_START = Lookaround(Characters(UNICODE), behind=True, negative=True)
TEXT_END = Lookaround(Characters(UNICODE), behind=False, negative=True)
LINE_START = Lookaround(Characters(sets.NO_LINE_BREAK), behind=True, negative=True)
LINE_END = Lookaround(Characters(sets.NO_LINE_BREAK), behind=False, negative=True)


@lru_cache(maxsize=512)
def parse(source: str) -> Alternatives:
    parser = _Parser(source)
    try:
        tree = parser.alternatives()
    except RecursionError:
        raise PatternError("it is nested too deeply") from None
    if parser.position < len(source):
        raise parser.error("unbalanced )")
    if parser.last_referred > parser.groups:
        raise PatternError(f"it refers to group {parser.last_referred}, which doesn't exist")
    return tree


class _Parser:
    def __init__(self, source: str) -> None:
        self.source = source
        self.position = self.groups = self.last_referred = 0
        self.flags = frozenset[str]()
        self.names: dict[str, int] = {}

    def take(self, pattern: str) -> re.Match[str] | None:
        found = _compiled(pattern).match(self.source, self.position)
        if found:
            self.position = found.end()
        return found

    def error(self, problem: str) -> PatternError:
        return PatternError(f"{problem} at position {self.position}")

    def skip_comments(self) -> None:
        self.take(r"(?:\(\?#[^)]*\)|\s|#[^\n]*)*" if "x" in self.flags else r"(?:\(\?#[^)]*\))*")

    def alternatives(self, group: int | None = None) -> Alternatives:
        options: list[list[Node]] = [[]]
        while True:
            self.skip_comments()
            if self.take(r"(?=\))|\Z"):
                return Alternatives(tuple(map(tuple, options)), group)
            if self.take(r"\|"):
                options.append([])
            elif not self.set_flags(r"\(\?{}\)"):
                options[-1].append(self.quantified(self.atom()))

    def set_flags(self, around: str) -> bool:
        found = self.take(around.format("([imsxu]*)(?:-([imsx]+))?"))
        if found:
            self.flags = self.flags.union(found[1]).difference(found[2] or "")
        return bool(found)

    def quantified(self, item: Node) -> Node:
        self.skip_comments()
        if sign := self.take(r"([*+?])(\??)"):
            most = 1 if sign[1] == "?" else None
            return Repetition(item, int(sign[1] == "+"), most, bool(sign[2]))
        if not (counts := self.take(r"\{(?=,?\d)(\d{0,9})(,?)(\d{0,9})\}(\??)")):
            return item
        least = int(counts[1] or 0)
        most = int(counts[3]) if counts[3] else None if counts[2] else least
        if most is not None and most < least:
            raise self.error("a repetition's minimum is above its maximum")
        return Repetition(item, least, most, bool(counts[4]))

    def atom(self) -> Node:
        if self.take(r"[*+?]|\{\d+,?\d*\}"):
            raise self.error("nothing to repeat")
        if self.take(r"\("):
            return self.group()
        if anchor := self.take(r"\^|\\A"):
            return LINE_START if anchor[0] == "^" and "m" in self.flags else TEXT_START
        if anchor := self.take(r"\$|\\[Zz]"):
            return LINE_END if anchor[0] == "$" and "m" in self.flags else TEXT_END
        if boundary := self.take(r"\\([bB])"):
            return WordBoundary(negative=boundary[1] == "B")
        if reference := self.take(r"\\([1-9]\d{0,8})|\\k<(\w+)>"):
            if not (group := int(reference[1] or self.names.get(reference[2], 0))):
                raise self.error("unknown group name")
            self.last_referred = max(self.last_referred, group)
            return Backreference(group, "i" in self.flags)
        if self.take(r"\."):
            return Characters(UNICODE if "s" in self.flags else sets.NO_LINE_BREAK)
        if (bare := _compiled(_POSIX_CLASS).match(self.source, self.position)) and (
            bare[2] in sets.POSIX
        ):
            raise self.error(f"{bare[0]} must be inside brackets, as in [{bare[0]}],")
        if opening := self.take(r"\[(\^?)"):
            ranges = self.cased(self.class_members())
            return Characters(inverted(ranges) if opening[1] else ranges)
        return Characters(self.cased(self.character()))

    def group(self) -> Node:
        outer, number = self.flags, None
        look = self.take(r"\?(<?)([=!])")
        if not look and not self.set_flags(r"\?{}:"):
            number = self.groups = self.groups + 1
            if named := self.take(r"\?P?<(\w+)>"):
                self.names[named[1]] = number
            elif self.take(r"\?"):
                raise self.error("unknown kind of group, or a flag other than i, s, m and x,")
        body, self.flags = self.alternatives(number), outer
        if not self.take(r"\)"):
            raise self.error("missing )")
        return Lookaround(body, bool(look[1]), look[2] == "!") if look else body

    def class_members(self) -> Ranges:
        spans: list[tuple[int, int]] = []
        bracket_first = bool(self.take(_BRACKET_AS_MEMBER))
        while bracket_first or not self.take(r"\]"):
            bracket_first, first = False, self.member()
            if not self.take(r"-(?!\])"):
                spans += first
            elif _is_single(last := self.member()) and _is_single(first):
                if first > last:
                    raise self.error("range out of order")
                spans.append((first[0][0], last[0][0]))
            else:
                spans += (*first, (0x2D, 0x2D), *last)
        return merged(spans)

    def member(self) -> Ranges:
        if self.take(r"\[([.=])[^\[\]]+\1\](?=[^\[]*\])"):
            raise self.error("unsupported collating element")
        if not (posix := self.take(_POSIX_CLASS)):
            return self.character()
        if posix[2] not in sets.POSIX:
            raise self.error(f"unknown POSIX class {posix[0]}")
        return inverted(self.cased(sets.POSIX[posix[2]])) if posix[1] else sets.POSIX[posix[2]]

    def character(self) -> Ranges:
        if found := self.take(r"\\([dwsDWS])|\\([pP])(\{[^}]*\}|\w)"):
            letter = found[1] or found[2]
            ranges = (
                sets.SHORTHANDS[letter.lower()] if found[1] else sets.unicode_property(found[3])
            )
            if ranges is None:
                raise self.error(f"unknown Unicode property {found[3]}")
            return inverted(ranges) if letter.isupper() else ranges
        if found := self.take(r"\\u([dD][89abAB]\h\h)\\u([dD][c-fC-F]\h\h)"):
            code = ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        elif found := self.take(r"\\(?:x(\h\h)|u(\h{4})|[ux]\{(\h{1,6})\}|U(\h{8}))"):
            if (code := int(next(filter(None, found.groups())), 16)) > 0x10FFFF:
                raise self.error("code point out of range")
        elif found := self.take(r"\\c([A-Za-z])"):
            code = ord(found[1]) % 32
        elif found := self.take(r"\\(0[0-7]{1,2})"):
            code = int(found[1], 8)
        elif found := self.take(r"\\(.)"):
            code = _CONTROLS.get(found[1], ord(found[1]))
        elif found := self.take(r"[^\\]"):
            code = ord(found[0])
        else:
            raise self.error("unclosed [ or trailing backslash")
        return ((code, code),)

    def cased(self, ranges: Ranges) -> Ranges:
        return sets.in_any_case(ranges) if "i" in self.flags else ranges


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(r"\h", "[0-9a-fA-F]"), re.DOTALL | re.ASCII)
