"""Converts a label, as a person or a spreadsheet wrote it, to what a right reply would be."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from endstop.batch import exact_numbers
from endstop.batch.parts.schemas import Outline
from endstop.batch.prompts import as_text
from endstop.evaluation.allowed import NUMBER_TYPES, TEXT_TYPES, Allowed
from endstop.evaluation.meanings import (
    Amount,
    DateOrder,
    NumberText,
    amount_in,
    moment_in,
    order_shown_by,
    plain,
)
from endstop.grammar_cache.schema.dialect import pointer_step

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0"), False),
}
_SEPARATORS = ("\n", ";", "|", ",")
_GROUPED_DIGITS = re.compile(r"\d,\d{3}(?!\d)")
_EITHER_MARK = re.compile(r"\D*[1-9]\d{0,2}([.,])\d{3}\D*")
_DECIMAL_MARK = re.compile(r"\d([.,])(?:\d\d?|\d{4,})\D*$")
_SWAPPED_MARKS = str.maketrans(".,", ",.")
_SERIAL_DATE, _SERIAL_EPOCH = re.compile(r"[2-5][0-9]{4}"), date(1899, 12, 30)
"""A spreadsheet's cell that lost its format shows a date, from 1954 to 2064, as a count of days."""
_MOST_DEPTH = 64
_SHOWN = 60


class BadLabel(Exception):
    """A row's label can't be read. The message names the cause."""


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def parsed(text: str) -> Any:
    """Reads JSON, or a list or an object as Python prints it, which is what pandas saves."""
    try:
        return exact_numbers.finite(exact_numbers.loads(text))
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if isinstance(value := ast.literal_eval(text.strip()), list | dict):
                return exact_numbers.loads(exact_numbers.dumps(value))
        raise BadLabel(f"{_shown(text)} is not JSON: {error}.") from None


@dataclass(frozen=True)
class Conventions:
    """How a file writes the dates and numbers that have two meanings, like 04/03/2017 and 1.250."""

    date_order: DateOrder | None = None
    decimal_comma: bool = False


class Converter:
    def __init__(self, conventions: Conventions) -> None:
        self._conventions = conventions
        self._orders, self._marks = set[DateOrder](), set[str]()

    @property
    def conventions_shown(self) -> Conventions:
        """The conventions on which the values that were converted so far agree."""
        order = next(iter(self._orders)) if len(self._orders) == 1 else None
        return Conventions(order, self._marks == {","})

    def convert(self, value: Any, allowed: Allowed, pointer: str = "") -> Any:
        """Gives each value the type that the schema wants, or raises `BadLabel`."""
        types = allowed.types
        if pointer.count("/") > _MOST_DEPTH:
            raise BadLabel(f"The label is nested more than {_MOST_DEPTH} deep.")
        if value is None or (is_blank(value) and types and "string" not in types):
            return None
        if isinstance(value, dict) and (not types or "object" in types):
            return {
                key: self.convert(each, allowed.inside(key), f"{pointer}/{pointer_step(key)}")
                for key, each in value.items()
            }
        if isinstance(value, list | tuple) and (not types or "array" in types):
            return [
                self.convert(each, allowed.inside(at), f"{pointer}/{at}")
                for at, each in enumerate(value)
            ]
        if not isinstance(value, dict | list | tuple):
            if types and types <= {"array", "object"}:
                return self.convert(_container(value, allowed, pointer), allowed, pointer)
            if (scalar := self._scalar(value, allowed)) is not None:
                return scalar
        raise _wrong_type(value, allowed, pointer)

    def _scalar(self, value: Any, allowed: Allowed) -> Any:
        """Returns None if the value can't be given any of the types."""
        types, text = allowed.types, _as_text(value, allowed)
        if (member := _member(value, text, allowed.members)) is not None:
            return member
        if not types:
            return value if isinstance(value, int | float | Decimal) else text
        if isinstance(value, bool):
            return value if "boolean" in types else text if "string" in types else None
        is_number = isinstance(value, int | float | Decimal)
        if kind := allowed.temporal:
            if kind == "date" and _SERIAL_DATE.fullmatch(text):
                return (_SERIAL_EPOCH + timedelta(int(text))).isoformat()
            self._orders.update(filter(None, [order_shown_by(text)]))
            if moment := moment_in(text, kind, self._conventions.date_order):
                return moment.isoformat().replace("+00:00", "Z" if "Z" in text else "+00:00")
        wants_number = types & NUMBER_TYPES and (is_number or "string" not in types)
        if (wants_number or types == {"decimal"}) and (amount := self._amount(value, text, types)):
            return _number(amount.value, types) if wants_number else f"{amount.value:f}"
        if types & TEXT_TYPES:
            return NumberText(text) if is_number else text
        return _BOOLEANS.get(plain(text)) if "boolean" in types else None

    def _amount(self, value: Any, text: str, types: set[str]) -> Amount | None:
        if not isinstance(value, str):
            return amount_in(text)
        if not (unclear := _EITHER_MARK.fullmatch(text)):
            self._marks.update(_DECIMAL_MARK.findall(text)[-1:])
        elif self._conventions.decimal_comma:
            text = text.translate(_SWAPPED_MARKS)
        elif unclear[1] == "." and types == {"integer"}:
            return None  # A count of 1.000 is more likely a thousand than one.
        return amount_in(text)


def with_nulls(value: Any, allowed: Allowed, given: Outline) -> Any:
    """Puts fields in the schema's order, with null for each one that is missing and may be null."""
    outline = given.narrowed(value)
    if isinstance(value, list):
        return [
            with_nulls(each, allowed.inside(at), outline.inside(at))
            for at, each in enumerate(value)
        ]
    if not isinstance(value, dict):
        return value
    if not outline.field_names:
        # A label fits no branch of a union while it leaves out a required null.
        outline = given.narrowed(dict.fromkeys(allowed.field_names) | value)
    filled = {}
    for key, each in (dict.fromkeys(outline.field_names) | value).items():
        inner = outline.inside(key)
        if each is not None:
            filled[key] = with_nulls(each, allowed.inside(key), inner)
        elif inner.allows_null and (key in outline.field_names or not allowed.field_names):
            filled[key] = None
        elif key in outline.required and "array" in allowed.inside(key).types:
            filled[key] = []
    return filled


def _as_text(value: Any, allowed: Allowed) -> str:
    if isinstance(value, datetime) and value.time() == time() and allowed.temporal != "date-time":
        value = value.date()
    if isinstance(value, date | time):
        return value.isoformat()
    # A spreadsheet or a data frame may hold a whole number as a float.
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _member(value: Any, text: str, members: list[Any]) -> Any:
    """Returns the enum's member that the value spells, in any case and spacing."""
    if any(type(each) is type(value) and each == value for each in members):
        return value
    near = {each for each in members if isinstance(each, str) and plain(each) == plain(text)}
    return near.pop() if len(near) == 1 else None


def _number(value: Decimal, types: set[str]) -> int | float | Decimal | None:
    is_whole = value == value.to_integral_value()
    if is_whole and ("number" not in types or value.as_tuple().exponent == 0):
        return int(value)
    return exact_numbers.number(str(value)) if "number" in types else None


def _container(value: Any, allowed: Allowed, pointer: str) -> Any:
    """A cell holds a list or an object as JSON. A list of scalars may also be written out."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return parsed(value)
    items = allowed.inside(0)
    if "array" not in allowed.types or (items.types and items.types <= {"array", "object"}):
        raise _wrong_type(value, allowed, pointer)
    if not isinstance(value, str) or value.strip() in items.members:
        return [value]
    separator = next((each for each in _SEPARATORS if each in value), "\n")
    if separator == "," and _GROUPED_DIGITS.search(value):
        raise BadLabel(f"{_shown(value)} may be one item or several. Write the list as JSON.")
    return [item.strip() for item in value.split(separator) if item.strip()]


def _wrong_type(value: Any, allowed: Allowed, pointer: str) -> BadLabel:
    wanted = " or ".join(sorted(allowed.types))
    return BadLabel(f"{pointer or 'The label'} must be of type {wanted}, but is {_shown(value)}.")


def _shown(value: Any) -> str:
    text = exact_numbers.dumps(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
