"""Encodes replies as JSON. A large reply is encoded in pieces, since orjson holds the GIL."""

import json
from collections.abc import Iterator
from typing import Any

import orjson

_ITEMS_AT_ONCE = 512
_DEEPEST = 6
# JSON allows these characters unescaped, but httpx takes them for line breaks and splits the event.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


class _Pieces(list[bytes]):
    """A value that has been encoded."""


def dumps(value: object) -> bytes:
    try:
        data = orjson.dumps(value)
    except orjson.JSONEncodeError:
        # A reply may quote a schema, with integers beyond the 64 bits that orjson can write.
        return json.dumps(value).encode()
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def encoded_ahead(value: object) -> Any:
    """Encodes a value now. The result can take its place inside a value given to `pieces_of`."""
    # Each piece is copied, since orjson's buffers are larger than their text.
    return _Pieces(bytes(memoryview(piece)) for piece in pieces_of(value))


def pieces_of(value: object, depth: int = 0) -> Iterator[bytes]:
    if isinstance(value, _Pieces):
        yield from value
    elif depth > _DEEPEST or not (value and isinstance(value, dict | list)):
        yield dumps(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + dumps(key) + b":"
            yield from pieces_of(item, depth + 1)
        yield b"}"
    elif isinstance(value[0], _Pieces) or len(value) < 4:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from pieces_of(item, depth + 1)
        yield b"]"
    else:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield (b"," if start else b"[") + dumps(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield b"]"
