"""Reads and writes JSON without rounding a number that has more digits than a double."""

import json
import math
import re
import secrets
from decimal import Decimal, InvalidOperation
from typing import Any

# The standard encoder can't write a number's exact text. It writes a string that starts with this
# mark, and `dumps` then removes the mark and the quotation marks.
_MARK = secrets.token_hex(16)
_MARKED = re.compile(f'"{_MARK}([^"]*)"')
_MOST_ZEROS = 100


def loads(text: str | bytes) -> Any:
    """A number that a double would round becomes a `Decimal`."""
    return json.loads(text, parse_float=_finite_number)


def dumps(value: Any, indent: int | None = None) -> str:
    """NaN and infinities are written as null, and a value such as a date as a string."""
    text = json.dumps(finite(value), ensure_ascii=False, indent=indent, default=_as_string)
    return _MARKED.sub(r"\1", text)


def finite(value: Any) -> Any:
    """Replaces NaN and infinities with None, at any depth."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return None if isinstance(value, Decimal) and not value.is_finite() else value


def number(text: str) -> float | Decimal | None:
    """Reads a JSON number. The result is None if most programs would read it as infinity."""
    if not math.isfinite(value := float(text)):
        return None
    try:
        return (
            value if repr(value) == text or Decimal(repr(value)) == Decimal(text) else Decimal(text)
        )
    except InvalidOperation:
        raise ValueError(f"The exponent of the number {text[:40]} is too long") from None


def _finite_number(text: str) -> float | Decimal:
    if (value := number(text)) is None:
        raise ValueError(f"Most programs would read the number {text[:40]} as infinity.")
    return value


def _as_string(value: Any) -> str:
    if isinstance(value, Decimal):
        return _MARK + format(value, "f" if abs(value.adjusted()) <= _MOST_ZEROS else "e")
    return str(value)
