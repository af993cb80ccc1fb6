"""Reads Pydantic's own bounds (such as `ge`), its `Decimal`, and dict keys that aren't strings.

These have no other meaning, so they are read in any schema, whoever wrote it.
"""

import json
import re
from decimal import Decimal
from itertools import product
from typing import Any

from endstop.grammar_cache.schema.formats import FORMATS, TEMPORAL
from endstop.grammar_cache.schema.implied import IMPLIED, Json, branches_of, imply, parts_of
from endstop.grammar_cache.schema.pydantic.comparisons import (
    BOUNDS,
    decimal_lookahead,
    temporal_lookahead,
)

NUMERIC = BOUNDS | {"multiple_of": "multipleOf"}
DIGIT_LIMITS = ("max_digits", "decimal_places")
LIMIT_KEYWORDS = (*NUMERIC, *DIGIT_LIMITS)
_MAX_DIGITS = 100
NUMERAL = re.compile(r"-?\d{1,100}(\.\d{1,100})?([eE][+-]?\d\d?)?")
_WHOLE = r"-?(?:0|[1-9]\d*)"
_DECIMAL_START = "^(?!^[-+.]*$)[+-]?0*"
_DECIMAL_PATTERNS = [
    re.compile(re.escape(_DECIMAL_START + rest).replace("<", "(?P<").replace(">", r">\d{1,2})"))
    for rest in (
        r"\d*\.?\d*$",
        r"\d*\.?\d{0,<decimal_places>}0*$",
        r"(?:\d{0,<max_digits>}|(?=[\d.]{1,<a>}0*$)\d*\.\d*0*$)",
        r"(?:\d{0,<whole>}|(?=[\d.]{1,<a>}0*$)\d{0,<b>}\.\d{0,<decimal_places>}0*$)",
    )
]
"""Pydantic 2.12's patterns for a `Decimal`. In the last two, the first option lacks its `$`."""


def read_bounds(schema: Json) -> None:
    number: Json = {}
    for branch in branches_of(schema, "anyOf") or [schema]:
        if branch.get("type") == "number":
            number = branch
        elif branch.get("type") == "string" and IMPLIED not in branch:
            _read_decimal(schema, number, branch)
    for name, keyword in NUMERIC.items():
        if (bound := _number(schema.get(name))) is not None and (name in BOUNDS or bound > 0):
            imply(schema, name, {keyword: bound})
        elif name in BOUNDS and isinstance(text := schema.get(name), str):
            _read_temporal_bound(schema, name, text)


def read_keys(root: Any, schema: Json) -> None:
    """Keys are strings, so `propertyNames` of another type means that type's values as strings."""
    parts = list(parts_of(root, schema.get("propertyNames")))
    keys = {keyword: value for part in parts for keyword, value in part.items()}
    members = [keys["const"]] if "const" in keys else keys.get("enum")
    if isinstance(members, list):
        if members and all(isinstance(each, int | Decimal) for each in members):
            # A boolean is an `int` too, and JSON writes it in lower case.
            spelled = [json.dumps(m) if isinstance(m, bool) else str(m) for m in members]
            schema["propertyNames"] = {"enum": spelled}
    elif keys.get("type") == "boolean":
        schema["propertyNames"] = {"enum": ["true", "false"]}
    elif keys.get("type") in ("integer", "number"):
        fraction = r"(?:\.\d+)?" * (keys["type"] == "number")
        schema["propertyNames"] = {"pattern": f"^(?!-0$){_lookaheads(keys)}{_WHOLE}{fraction}$"}


def _number(value: Any) -> Decimal | None:
    """Pydantic writes a `Decimal` as a string."""
    if isinstance(value, str):
        return Decimal(value) if NUMERAL.fullmatch(value) else None
    return Decimal(value) if isinstance(value, int | Decimal) and type(value) is not bool else None


def _read_temporal_bound(schema: Json, name: str, bound: str) -> None:
    """No pattern can compare times across zones, so only a bound with no zone is enforced."""
    for branch in (schema, *branches_of(schema, "anyOf")):
        if kind := TEMPORAL.get(str(branch.get("format"))):
            local = kind if kind == "date" else f"{kind}-local"
            if len(bound) < 40 and re.fullmatch(FORMATS[local], bound, re.ASCII):
                branch["format"] = local  # Python can't compare a time with a zone to one without.
                imply(schema, name, {"pattern": "^" + temporal_lookahead(name, bound)})


def _read_decimal(union: Json, number: Json, string: Json) -> None:
    """A `Decimal` is a number or a string, and Pydantic gives each only some of its limits."""
    limits = {}
    for holder, name in product((string, union), DIGIT_LIMITS):
        if type(count := holder.get(name)) is int and 0 <= count <= _MAX_DIGITS:
            limits[name] = count
            imply(holder, name, {})
    source = str(string.get("pattern"))
    written = next(filter(None, (each.fullmatch(source) for each in _DECIMAL_PATTERNS)), None)
    if written:
        counts = {name: int(count) for name, count in written.groupdict().items()}
        if "whole" in counts:
            counts["max_digits"] = counts["whole"] + counts["decimal_places"]
        limits = {name: counts[name] for name in DIGIT_LIMITS if name in counts} | limits
        del string["pattern"]
    has_bound = any(_number(union.get(name)) is not None for name in NUMERIC)
    # Pydantic would raise on comparing a `str` with a number, so a bound means a `Decimal`.
    is_marked = has_bound or string.get("format") == "decimal"
    if not (written or limits or (number and is_marked)):
        return
    shapes = _shapes(*map(limits.get, DIGIT_LIMITS))
    if limits:
        imply(number, "type", {"anyOf": [_number_of_shape(*shape) for shape in shapes]})
    lookaheads = _lookaheads(number) + _lookaheads(union)
    spellings = "|".join(_numeral_of_shape(*shape) for shape in shapes)
    exponent = "" if limits or lookaheads else r"(?:[eE][+-]?\d{1,3})?"
    pattern = f"^{lookaheads}-?(?:{spellings}){exponent}$"
    imply(string, "pattern" if written else "format", {"pattern": pattern})


def _shapes(digits: int | None, places: int | None) -> list[tuple[int | None, int | None]]:
    """Each allowed split of the digits, as the maximum before the point and that after it."""
    if digits is None:
        return [(None, places)]
    if places is not None:
        return [(max(digits - places, 0), min(digits, places))]
    return [(whole, digits - whole) for whole in range(digits + 1)]


def _number_of_shape(whole: int | None, places: int | None) -> Json:
    limit = 10 ** (whole or 0)
    size = {} if whole is None else {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
    return size | {"multipleOf": Decimal(1).scaleb(-(places or 0))}


def _numeral_of_shape(whole: int | None, places: int | None) -> str:
    before = r"0|[1-9]\d*" if whole is None else rf"0|[1-9]\d{{0,{whole - 1}}}" if whole else "0"
    after = r"\d+" if places is None else rf"\d{{1,{places}}}0*" if places else "0+"
    return rf"(?:{before})(?:\.{after})?"


def _lookaheads(schema: Json) -> str:
    """Lookaheads for a numeral's bounds. Nothing matches unless `multipleOf` is 1, 0.1, 0.01..."""
    found = ""
    for name, keyword in NUMERIC.items():
        for bound in (_number(schema.get(name)), _number(schema.get(keyword))):
            if bound is None:
                continue
            places = -bound.adjusted()
            if name in BOUNDS:
                found += decimal_lookahead(name, bound)
            elif places >= 0 and bound == Decimal(1).scaleb(-places):
                found += rf"(?![^.]*\.\d{{{places}}}0*[1-9])"
            else:
                found += "(?!)"
    return found
