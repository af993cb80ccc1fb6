"""Regex lookaheads that compare a date, a time or a decimal, as a string, with a bound."""

import re
from decimal import Decimal

BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
"""Maps Pydantic's name for each bound to JSON Schema's."""
_MICROSECOND_PLACES = 6


def temporal_lookahead(name: str, bound: str) -> str:
    """Bounds a string in the same format as `bound`. Digits past a microsecond are ignored."""
    places = len(bound.partition(".")[2].rstrip("0"))
    zeros = f"0{{0,{_MICROSECOND_PLACES - 1 - places}}}"
    more = f"{zeros}[1-9]" if places < _MICROSECOND_PLACES else "[]"
    later = _sorting_after(bound, more if name in ("gt", "le") else None)
    return f"(?={later})" if name in ("ge", "gt") else f"(?!{later})"


def decimal_lookahead(name: str, bound: Decimal) -> str:
    """Bounds a numeral that has no exponent and no leading zero."""
    is_lower, strictly = name in ("ge", "gt"), name in ("gt", "le")
    text = f"{bound.copy_abs():f}"
    whole = len(text.partition(".")[0])
    # A lower bound below zero is an upper bound on the magnitude of negative numbers.
    if is_negative := bound < 0 or not (bound or strictly):
        is_lower, strictly = not is_lower, not strictly
    larger = _sorting_after(text, "0*[1-9]" if strictly else None, whole)
    return rf"(?{'=' if is_lower else '!'}{'-' * is_negative}(?:\d{{{whole + 1}}}|{larger}))"


def _sorting_after(bound: str, more: str | None, whole: int = 0) -> str:
    """Matches the start of any text that sorts after `bound`, or equals it if `more` is None.

    `more` matches the further digits that make a fraction greater. `whole` is the number of digits
    before the point.
    """
    if "." in bound:
        bound = bound.rstrip("0").rstrip(".")
    options = [re.escape(bound) + ("" if more is None else r"\." * ("." not in bound) + more)]
    for index, char in enumerate(bound):
        if char in "012345678":
            rest = max(whole - index - 1, 0)
            options.append(rf"{re.escape(bound[:index])}[{int(char) + 1}-9]\d{{{rest}}}")
    return "|".join(options)
