"""Says whether an answered scalar is the labelled one, by the type that the schema gives it."""

import re
from datetime import UTC, datetime, time
from decimal import Decimal
from typing import Any

from endstop.evaluation.allowed import NUMBER_TYPES, Allowed
from endstop.evaluation.meanings import Amount, Moment, NumberText, amount_in, moment_in, plain

RULES = (
    "Text is compared without case and spacing, and enums and choices exactly.",
    "Numbers and amounts of money are compared by value, and dates and times by meaning.",
    "Lists are compared in any order. Null, an empty string and an absent key are the same.",
)
_LEADING_ZERO = re.compile(r"\s*0\d")
_FULL_DATE = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")


def is_same(expected: Any, answered: Any, allowed: Allowed) -> bool:
    if isinstance(expected, bool) or isinstance(answered, bool):
        return expected is answered
    if expected == answered:
        return True
    if not (isinstance(expected, str) and isinstance(answered, str)):
        return _is_same_amount(_amount(expected), _amount(answered))
    if expected in allowed.members or answered in allowed.members:
        return False
    if kind := allowed.temporal:
        return _is_same_moment(expected, answered, kind) or plain(expected) == plain(answered)
    if plain(expected) == plain(answered):
        return True
    # A plain string may be an id or a version, so 007 isn't 7 and 1.10 isn't 1.1.
    one, other = _amount(expected), _amount(answered)
    if one and other:
        is_number = isinstance(expected, NumberText) or allowed.types & {"decimal", *NUMBER_TYPES}
        return bool(is_number or one.currency or other.currency) and _is_same_amount(one, other)
    has_years = _FULL_DATE.search(expected) and _FULL_DATE.search(answered)
    return bool(has_years) and _is_same_moment(expected, answered, "date")


def _amount(value: Any) -> Amount | None:
    if isinstance(value, str):
        return None if _LEADING_ZERO.match(value) else amount_in(value)
    return Amount(Decimal(str(value)), None)


def _is_same_amount(one: Amount | None, other: Amount | None) -> bool:
    if one is None or other is None:
        return False
    return one.value == other.value and len({one.currency, other.currency} - {None}) < 2


def _is_same_moment(expected: str, answered: str, kind: str) -> bool:
    one, other = moment_in(expected, kind), moment_in(answered, kind)
    return one is not None and other is not None and _zoned(one) == _zoned(other)


def _zoned(moment: Moment) -> Moment:
    """A time with no zone is taken as UTC, since some servers can't write a time without one."""
    is_naive = isinstance(moment, time | datetime) and moment.tzinfo is None
    return moment.replace(tzinfo=UTC) if is_naive else moment  # type: ignore[call-arg]
