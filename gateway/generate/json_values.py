"""Where each value of a JSON text lies. The text may be cut off, but is otherwise well formed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from endstop.grammar_cache.schema.dialect import pointer_step

_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*+"|[{}\[\]"]|[^\s{}\[\],:"]+')


class Located(NamedTuple):
    pointer: str
    start: int
    end: int
    closers: bytes
    """The brackets that close all that is around it."""


@dataclass
class _Open:
    pointer: str
    start: int
    closers: bytes
    items: int = 0
    key: str | None = None

    def next_pointer(self) -> str:
        step, self.key = str(self.items) if self.key is None else pointer_step(self.key), None
        self.items += 1
        return f"{self.pointer}/{step}"


def located_values(text: bytes) -> Iterator[Located]:
    """Each finished value, in the order in which they end."""
    stack: list[_Open] = []
    for found in _TOKEN.finditer(text):
        token, closers = found[0], stack[-1].closers if stack else b""
        if token == b'"' or (stack and found.end() == len(text) and token[-1:] not in b'"]}'):
            return
        if token in b"]}":
            ended = stack.pop()
            yield Located(ended.pointer, ended.start, found.end(), ended.closers[1:])
        elif closers[:1] == b"}" and stack[-1].key is None:
            stack[-1].key = json.loads(token)
        else:
            pointer = stack[-1].next_pointer() if stack else ""
            if token in b"[{":
                closer = b"]" if token == b"[" else b"}"
                stack.append(_Open(pointer, found.start(), closer + closers))
            else:
                yield Located(pointer, *found.span(), closers)


def finished_part(text: str) -> str:
    """A document of the values that were finished. It is null if none was."""
    data = text.encode()
    last = max(located_values(data), key=lambda value: value.end, default=None)
    return (data[: last.end] + last.closers).decode() if last else "null"
