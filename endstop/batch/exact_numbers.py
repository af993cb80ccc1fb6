"""Reads and writes JSON without rounding a number that has more digits than a double."""

import json
import math
import re
import secrets
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

# The standard encoder can't write a number's exact text. It writes a string that starts with this
# mark, and `dumps` then removes the mark and the quotation marks.
_MARK = secrets.token_hex(16)
_MARKED = re.compile(f'"{_MARK}([^"]*)"')


@dataclass(frozen=True)
class LongNumber:
    text: str


def loads(text: str | bytes) -> Any:
    return json.loads(text, parse_float=_number)


def dumps(value: Any) -> str:
    """A value that JSON has no type for, such as a date, is written as a string."""
    return _MARKED.sub(r"\1", json.dumps(value, ensure_ascii=False, default=_as_string))


def _number(text: str) -> float | LongNumber:
    if math.isinf(value := float(text)):
        raise ValueError(f"Most programs would read the number {text[:40]} as infinity.")
    return value if Decimal(repr(value)) == Decimal(text) else LongNumber(text)


def _as_string(value: Any) -> str:
    return _MARK + value.text if isinstance(value, LongNumber) else str(value)
