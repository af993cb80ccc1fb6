"""Reads a reply's keys and items as values, and says when one repeats.

The scan knows no schema. It is idle until the grammar marks a bracket as opening a set or an object
with open keys. It may assume that the text is well formed, since the grammar reads the text too.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from enum import Enum, auto
from functools import cache
from hashlib import blake2b
from typing import NamedTuple, Optional

from endstop.contract.arguments import (
    AFTER_STRING,
    ARGUMENT_STYLES,
    PYTHON_LITERALS,
    BareKeyStyle,
    TaggedStyle,
)
from endstop.grammar_cache.decode.distinct.seen import END, Seen
from endstop.grammar_cache.language.expressions import Opens

LIST, OBJECT, TAGS = b"[", b"{", b"<"
BLANKS = b" \t\r\n"
_NESTED = b"~"
"""In a set's `Seen`, this prefix marks a scalar that is nested inside an item."""
_AFTER_WORD = BLANKS + b",]}<"
_AFTER_RAW = AFTER_STRING.encode()
_WHOLE_ESCAPE = re.compile(rb"\\([^u]|u(?![dD][89abAB])....|u.{10})", re.DOTALL)
_LITERALS = {python.encode(): text.encode() for python, text in PYTHON_LITERALS.items()}
_SURE_DIGITS = 12
"""A number with more digits may round to the same double as one that starts differently."""
_TAG_TAIL = 32


class Mode(Enum):
    BETWEEN = auto()
    STRING = auto()
    WORD = auto()
    """A number, a boolean or null."""
    RAW = auto()
    """A string with no escapes, between a family's own quotes."""
    BARE_KEY = auto()
    TAG = auto()
    """A tag that may name a key."""


class Leaves(NamedTuple):
    last: bytes
    before: Optional["Leaves"]


@dataclass(slots=True, eq=False)
class Frame:
    """An open list, object or run of a call's tags. A frame is never changed once in a scan."""

    kind: bytes
    syntax: str
    outer: Optional["Frame"]
    depth: int
    seen: Seen | None
    """The keys or items so far, or None if the frame allows repeats."""
    in_set: bool
    """Whether the frame is part of an item of a set."""
    coupled: bool
    """Whether this frame or an outer one is coupled. See `Opens.coupled`."""
    digest: int = 0
    """Inside a set, a hash of the members so far. An object's hash ignores their order."""
    key: bytes | None = None
    """The key whose value is being written."""
    leaves: Leaves | None = None
    """The value of `Scan.leaves` when the current item began."""

    def changed(
        self, seen: Seen | None, digest: int, key: bytes | None, leaves: Leaves | None
    ) -> "Frame":
        fixed = (self.kind, self.syntax, self.outer, self.depth)
        return Frame(*fixed, seen, self.in_set, self.coupled, digest, key, leaves)

    @property
    def feeds_a_set(self) -> bool:
        return self.in_set or (self.kind == LIST and self.seen is not None)


class Risk(NamedTuple):
    """A key or item that has begun or must come, and may be a repeat: no scalar in it is new."""

    depth: int
    seen: Seen


class Scan(NamedTuple):
    top: Frame | None = None
    mode: Mode = Mode.BETWEEN
    text: bytes = b""
    """The scalar so far, with its escapes decoded. Between tags, the last few bytes."""
    escape: bytes = b""
    risks: tuple[Risk, ...] = ()
    """The outermost risk comes first."""
    leaves: Leaves | None = None
    """The scalars written inside the current items of sets."""

    @property
    def prefix(self) -> bytes:
        """The part of the current scalar's canonical value that later bytes can't change."""
        text = self.text
        if self.mode is Mode.WORD:
            if text[:1].isalpha():
                return text.lower()[:1]
            digits = significant_digits(text)
            return b"#" + (digits if len(digits) <= _SURE_DIGITS and not self.in_exponent else b"")
        if self.mode is Mode.TAG:
            assert self.top
            return found[0] if (found := _tags(self.top.syntax).name.match(text)) else text
        return b"" if self.mode is Mode.BETWEEN else text

    @property
    def in_exponent(self) -> bool:
        return self.mode is Mode.WORD and b"e" in self.text.lower() and not self.text[:1].isalpha()

    def at_risk(self) -> list[Risk]:
        """The keys and items that may yet turn out to be repeats."""
        if not self.risks or self.mode is Mode.BETWEEN:
            return list(self.risks)
        return [risk for risk in self.risks if self.rivals(risk)]

    def rivals(self, risk: Risk) -> int:
        """How many earlier scalars start as the current one does."""
        return risk.seen.count(self._prefix_for(risk))

    def following(self) -> set[int]:
        """The next bytes with which the current string could still equal an earlier one."""
        found = {byte for r in self.risks for byte in r.seen.following(self._prefix_for(r))}
        return found | set(b'"\\')

    def summary(self, depth: int) -> tuple[object, ...]:
        """A key for the unfinished item of the list at `depth`, however that item is spelled."""
        parts, frame = [self.mode, self.text, self.escape], self.top
        while frame and frame.depth > depth:
            parts += (frame.digest, frame.key)
            frame = frame.outer
        return tuple(parts)

    def ends_before(self, byte: bytes) -> bool:
        """Whether the byte shows that the current scalar has ended, and isn't part of it."""
        match self.mode:
            case Mode.WORD:
                return byte in _AFTER_WORD
            case Mode.BARE_KEY:
                return byte == b":"
            case Mode.RAW if byte in _AFTER_RAW and self.top:
                quote = _raw_quote(self.top.syntax)
                return self.text.endswith(quote, len(quote))
        return False

    def ended(self) -> tuple["Scan", bool]:
        """The scan after the current scalar, and whether that repeats a key or an item."""
        top, risks, leaves = self.top, self.risks, self.leaves
        assert top
        if not self._is_recorded:
            return Scan(top, risks=risks, leaves=leaves), False
        text = self.prefix if self.mode is Mode.TAG else self.text
        value = (_word(text) if self.mode is Mode.WORD else text) + END
        if top.in_set:
            leaves = Leaves(leaf := _NESTED + value, leaves)
            risks = tuple(r for r in risks if r.depth == top.depth or r.seen.count(leaf))
        return _finish(top, value, risks, leaves)

    def opened(self, kind: bytes, mark: Opens | None) -> "Scan":
        """The scan after a bracket, or at the start of a call's tags."""
        outer = self.top
        if not (mark or (outer and outer.kind != TAGS)):
            return self.after(kind)[0]
        syntax = mark.syntax if mark else outer.syntax if outer else ""
        frame = Frame(
            kind,
            syntax,
            outer,
            outer.depth + 1 if outer else 0,
            Seen() if mark else None,
            bool(outer and outer.feeds_a_set),
            bool((mark and mark.coupled) or (outer and outer.coupled)),
            leaves=self.leaves,
        )
        if kind == TAGS:
            return Scan(frame, text=_tags(syntax).after_value)
        return Scan(frame, risks=self.risks, leaves=self.leaves)

    def after(self, byte: bytes) -> tuple["Scan", bool]:
        """Read any byte but an opening bracket. The flag is true if the byte ends a repeat."""
        top, mode, text, _, risks, leaves = self
        if top is None:
            return self, False
        if mode is Mode.STRING:
            return self._in_string(byte)
        if top.kind == TAGS:
            return self._in_tags(top, byte)
        if mode is not Mode.BETWEEN:
            return Scan(top, mode, text + byte, b"", risks, leaves), False
        if byte in b"]}":
            return self._closed(top)
        if byte == b",":
            risks += (Risk(top.depth, top.seen),) if top.seen else ()
            frame = top.changed(top.seen, top.digest, None, leaves)
            return Scan(frame, risks=risks, leaves=leaves), False
        if quote := _raw_quote(top.syntax):
            if top.kind == OBJECT and top.key is None:
                mode = Mode.BARE_KEY
            elif byte != b":":
                mode = Mode.RAW if byte == quote[:1] else Mode.WORD
        elif byte == b"<":
            return self._no_json()
        elif byte not in b": \t\r\n":
            mode = Mode.STRING if byte == b'"' else Mode.WORD
        return Scan(top, mode, b"" if mode is Mode.BETWEEN else byte, b"", risks, leaves), False

    @property
    def reads_brackets(self) -> bool:
        top = self.top
        starts_bare_key = top and top.kind == OBJECT and top.key is None
        return self.mode is Mode.BETWEEN and not starts_bare_key

    @property
    def _is_recorded(self) -> bool:
        top = self.top
        assert top
        return top.feeds_a_set or (top.kind != LIST and top.key is None)

    def _prefix_for(self, risk: Risk) -> bytes:
        assert self.top
        return _NESTED * (risk.depth < self.top.depth) + self.prefix

    def _in_string(self, byte: bytes) -> tuple["Scan", bool]:
        top, mode, text, escape, risks, leaves = self
        if escape or byte == b"\\":
            escape, byte = escape + byte, b""
            if _WHOLE_ESCAPE.fullmatch(escape):
                escape, byte = b"", _unescaped(escape)
        elif byte == b'"':
            return self.ended()
        elif byte == b"\n":
            return self._no_json()
        if self._is_recorded:
            text += byte
        return Scan(top, mode, text, escape, risks, leaves), False

    def _in_tags(self, top: Frame, byte: bytes) -> tuple["Scan", bool]:
        tags, text = _tags(top.syntax), self.text + byte
        if self.mode is Mode.BETWEEN:
            if byte != b"<" or not tags.value_end.search(self.text):
                return Scan(top, text=text[-_TAG_TAIL:]), False
            risks = (Risk(0, top.seen),) if top.seen else ()
            return Scan(top.changed(top.seen, 0, None, None), Mode.TAG, byte, b"", risks), False
        if text == tags.end:
            return Scan(), False
        scan = Scan(top, Mode.TAG, text, b"", self.risks)
        return scan.ended() if tags.key.fullmatch(text) else (scan, False)

    def _no_json(self) -> tuple["Scan", bool]:
        """Leave JSON, since the text is really a tagged string or a structural tag's free text."""
        frame = self.top
        while frame and frame.kind != TAGS:
            frame = frame.outer
        return Scan(frame, text=b"<" if self.mode is Mode.BETWEEN else b"\n"), False

    def _closed(self, top: Frame) -> tuple["Scan", bool]:
        outer, risks = top.outer, tuple(risk for risk in self.risks if risk.depth < top.depth)
        if not (outer and top.in_set):
            return Scan(outer, risks=risks), False
        value = top.kind + b"%x" % top.digest + END
        return _finish(outer, value, risks, self.leaves)


def _finish(
    top: Frame, value: bytes, risks: tuple[Risk, ...], leaves: Leaves | None
) -> tuple[Scan, bool]:
    """Add a finished key, item or property's value to its frame."""
    seen, digest, key = top.seen, top.digest, top.key
    repeats = False
    if seen is not None and key is None:
        repeats = bool(seen.count(value))
        seen = seen.adding((value, *(_since(leaves, top.leaves) if top.kind == LIST else ())))
        risks = tuple(risk for risk in risks if risk.depth < top.depth)
    if top.kind == LIST:
        digest = _hashed(b"%x " % digest + value) if top.in_set else 0
    elif key is None:
        key = value
    elif top.in_set:
        digest += _hashed(key + value)
        key = b""
    leaves = leaves if top.in_set else None
    return Scan(top.changed(seen, digest, key, leaves), risks=risks, leaves=leaves), repeats


def _since(leaves: Leaves | None, start: Leaves | None) -> Iterator[bytes]:
    while leaves and leaves is not start:
        yield leaves.last
        leaves = leaves.before


def _hashed(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=16).digest())


def _unescaped(escape: bytes) -> bytes:
    try:
        return str(json.loads(b'"%s"' % escape)).encode(errors="surrogatepass")
    except ValueError:
        return escape


def significant_digits(number: bytes) -> bytes:
    return number.lower().partition(b"e")[0].translate(None, b"-.").strip(b"0")


def _word(text: bytes) -> bytes:
    """The canonical form of a number or literal. A fraction counts as its nearest double."""
    if text[:1].isalpha():
        return _LITERALS.get(text, text)
    try:
        number = Decimal(text.decode())
        if number != number.to_integral_value() and math.isfinite(double := float(number)):
            number = Decimal(repr(double))
    except (InvalidOperation, ValueError):
        return text
    if not number:
        return b"#"
    digits = significant_digits(str(number).encode())
    return b"#%s %d %d" % (digits, number.is_signed(), number.adjusted())


class _Tags(NamedTuple):
    key: re.Pattern[bytes]
    name: re.Pattern[bytes]
    """Matches the start of `key`, up to the first byte after the name."""
    value_end: re.Pattern[bytes]
    after_value: bytes
    end: bytes


@cache
def _tags(syntax: str) -> _Tags:
    style = ARGUMENT_STYLES[syntax]
    assert isinstance(style, TaggedStyle)
    name = re.escape(style.before_key) + r"[^<>\n]+"
    patterns = (name + style.before_value.pattern, name + "[<>]", rf"{style.after_value.pattern}\Z")
    key, named, value_end = (re.compile(pattern.encode()) for pattern in patterns)
    return _Tags(key, named, value_end, style.after_value.text.encode(), style.end.encode())


@cache
def _raw_quote(syntax: str) -> bytes:
    style = ARGUMENT_STYLES[syntax]
    return style.quote.encode() if isinstance(style, BareKeyStyle) else b""
