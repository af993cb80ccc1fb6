"""Finds the digit at which a number becomes too long, or too large for a double."""

import math
import re

from endstop.grammar_cache.decode.tracking import Position, Tracker
from endstop.grammar_cache.language.digits import MAX_DIGITS, counts_next_digit

TOO_LONG = (
    f"A reply is cut off here. A number may have {MAX_DIGITS} digits before its point, as many "
    "after it and 3 in its exponent, and must be finite as a double."
)

_NUMERAL = b"0123456789.eE+-"
_KEPT_BYTES = 2 * MAX_DIGITS + 8
_SUSPECT = re.compile(rb"\d{%d}|\d[eE][+-]?\d{3}" % (MAX_DIGITS + 1))
_LAST_DIGITS = re.compile(rb"(?<!\d)(?:\d+(?:\.\d+)?[eE][+-]?)?(\d+)\Z")


def numeral_after(
    numeral: bytes, text: bytes, tracker: Tracker, position: Position
) -> bytes | None:
    """Add `text` at `position`, and return the reply's suffix that may be part of a number.

    `numeral` is the last call's result, or empty. None means that the reply must be cut off.
    """
    joined = numeral + text
    if _SUSPECT.search(joined):
        for index in range(len(text)):
            end = len(numeral) + index + 1
            if _is_too_much(joined[max(end - _KEPT_BYTES, 0) : end]) and counts_next_digit(
                tracker.after(position, text[:index]).state
            ):
                return None
    return joined[len(joined.rstrip(_NUMERAL)) :][-_KEPT_BYTES:]


def _is_too_much(text: bytes) -> bool:
    if not (text[-1:].isdigit() and (found := _LAST_DIGITS.search(text))):
        return False
    if found[0] == found[1]:
        return len(found[1]) > MAX_DIGITS
    return len(found[1]) > 3 or math.isinf(float(found[0]))
