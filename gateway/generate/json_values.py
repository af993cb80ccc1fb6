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
