"""Converts a call's arguments from a model's own style to JSON as they stream, and back."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from endstop.contract.arguments import (
    AFTER_STRING,
    PYTHON_LITERALS,
    ArgumentStyle,
    BareKeyStyle,
    TaggedStyle,
)
from endstop.gateway.tools.scanner import Reading, Scanner, Sink

Types = Mapping[str | None, tuple[str, ...]]

_BRACKET_OR_QUOTE = regex.compile(r'[{}\[\]"]')
_BRACKET_OR_COMMA = regex.compile(r"[{}\[\],]")
_ESCAPE_OR_QUOTE = regex.compile(r'\\.|"', regex.DOTALL)
_AFTER_SCALAR = regex.compile(f"(?=[{regex.escape(AFTER_STRING)}])")
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)((?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")
_LONGEST_LITERAL = len("false")


def read_arguments(style: ArgumentStyle, types: Types, text: Scanner, out: Sink) -> Reading[None]:
    if isinstance(style, TaggedStyle):
        return _tagged(style, types, text, out)
    return _bare(style, text, out) if isinstance(style, BareKeyStyle) else _json(text, out)


def _json(text: Scanner, out: Sink) -> Reading[None]:
    """Copy one JSON object or array to `out`."""
    depth, in_string = 0, False
    while True:
        mark = (yield from text.until(_ESCAPE_OR_QUOTE if in_string else _BRACKET_OR_QUOTE, out))[0]
        out(mark)
        in_string ^= mark == '"'
        depth += (mark in "{[") - (mark in "}]")
        if not depth:
            return


def _raw_string(text: Scanner, end: regex.Pattern[str], out: Sink) -> Reading[None]:
    out('"')
    yield from text.until(end, lambda piece: out(_dumps(piece)[1:-1]))
    out('"')


def _tagged(style: TaggedStyle, types: Types, text: Scanner, out: Sink) -> Reading[None]:
    key_or_end = regex.compile(f"({regex.escape(style.before_key)})|{regex.escape(style.end)}")
    after_key = regex.compile(style.before_value.pattern)
    after_value = regex.compile(f"{style.after_value.pattern}(?=<)")
    out("{")
    comma = ""
    while (yield from text.until(key_or_end, len))[1]:
        key = yield from text.before(after_key)
        out(f"{comma}{_dumps(key)}: ")
        comma, allowed = ", ", types.get(key) or types.get(None, ("string",))
        start = yield from text.peek(_LONGEST_LITERAL)
        if "string" not in allowed and start[0] in "{[":
            yield from _json(text, out)
            yield from text.before(after_value)
        elif "string" in allowed and not _may_be_other(start, allowed):
            yield from _raw_string(text, after_value, out)
        else:
            value = yield from text.before(after_value)
            other = PYTHON_LITERALS.get(value, value)
            out(other if "string" not in allowed or _is_other(other, allowed) else _dumps(value))
    out("}")


def _may_be_other(start: str, allowed: tuple[str, ...]) -> bool:
    """Whether a value with this start might not be a string. A sure string can be streamed."""
    literals = (*PYTHON_LITERALS, *PYTHON_LITERALS.values(), *"{[-0123456789")
    return allowed != ("string",) and start.startswith(literals)


def _is_other(value: str, allowed: tuple[str, ...]) -> bool:
    if number := _NUMBER.fullmatch(value):
        return value in allowed or "number" in allowed or ("integer" in allowed and not number[1])
    if {"{": "object", "[": "array"}.get(value[:1]) not in allowed:
        return value in allowed and value in PYTHON_LITERALS.values()
    try:
        json.loads(value, parse_constant=int)  # int() raises on NaN and Infinity.
    except (ValueError, RecursionError):
        return False
    return True


def _bare(style: BareKeyStyle, text: Scanner, out: Sink) -> Reading[None]:
    quote, after = regex.escape(style.quote), _AFTER_SCALAR.pattern
    string_start, string_end = regex.compile(quote), regex.compile(quote + after)
    literals = "|".join((*PYTHON_LITERALS, *PYTHON_LITERALS.values()))
    # A listed key may hold a colon, so a key ends where a value starts.
    after_key = regex.compile(rf":(?={quote}|[{{\[\d-]|(?:{literals}){after})")
    opened: list[str] = []
    while True:
        if found := (yield from text.match(_BRACKET_OR_COMMA)):
            char = found[0]
            out(", " if char == "," else char)
            opened = opened[:-1] if char in "}]" else opened + [char] * (char != ",")
            if not opened:
                return
            if char in "{," and opened[-1] == "{" and (yield from text.peek(1)) != "}":
                out(f"{_dumps((yield from text.before(after_key)))}: ")
        elif (yield from text.match(string_start)):
            yield from _raw_string(text, string_end, out)
        else:
            value = yield from text.before(_AFTER_SCALAR)
            out(PYTHON_LITERALS.get(value, value))


def write_arguments(style: ArgumentStyle, arguments: str) -> str:
    """`arguments` is JSON text, and must be an object unless the style is plain JSON."""
    if isinstance(style, BareKeyStyle):
        return _write_bare(json.loads(arguments), style.quote)
    if not isinstance(style, TaggedStyle):
        return arguments
    members = (
        f"{style.before_key}{key}{style.before_value.text}"
        f"{value if isinstance(value, str) else _dumps(value)}{style.after_value.text}"
        for key, value in json.loads(arguments).items()
    )
    return "".join(members) + style.end


def _write_bare(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_write_bare(value[key], quote)}' for key in value)}}}"
    if isinstance(value, list):
        return f"[{','.join(_write_bare(item, quote) for item in value)}]"
    return quote + value + quote if isinstance(value, str) else _dumps(value)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
