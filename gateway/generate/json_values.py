"""Locates each value in a JSON text, which may be cut off but is otherwise well formed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from endstop.grammar_cache.schema.dialect import pointer_step

_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*+"|[{}\[\]"]|[^\s{}\[\],:"]+')


@dataclass
class _Open:
    pointer: str
    start: int
    is_object: bool
    items: int = 0
    key: str | None = None

    def next_pointer(self) -> str:
        step, self.key = str(self.items) if self.key is None else pointer_step(self.key), None
        self.items += 1
        return f"{self.pointer}/{step}"


def located_values(text: bytes) -> Iterator[tuple[str, int, int]]:
    """The JSON pointer, start and end of each finished value, in the order in which they end."""
    stack: list[_Open] = []
    for found in _TOKEN.finditer(text):
        token = found[0]
        if token == b'"' or (stack and found.end() == len(text) and token[-1:] not in b'"]}'):
            return
        if token in b"]}":
            ended = stack.pop()
            yield ended.pointer, ended.start, found.end()
        elif stack and stack[-1].is_object and stack[-1].key is None:
            stack[-1].key = json.loads(token)
        else:
            pointer = stack[-1].next_pointer() if stack else ""
            if token in b"[{":
                stack.append(_Open(pointer, found.start(), token == b"{"))
            else:
                yield pointer, *found.span()


def finished_part(text: str) -> str:
    """A text that was cut off, as a JSON document that ends with its last finished value."""
    data, closers = text.encode(), bytearray()
    end = max((end for _, _, end in located_values(data)), default=0)
    for token in _TOKEN.findall(data, 0, end):
        if token in b"[{":
            closers += b"]" if token == b"[" else b"}"
        elif token in b"]}":
            closers.pop()
    return (data[:end] + closers[::-1]).decode()
