"""The final check of a finished document against the caller's own schema."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

from referencing.exceptions import Unresolvable

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.patterns.syntax import PatternError
from endstop.grammar_cache.schema.dialect import Number, pointer_step, read_schema
from endstop.grammar_cache.validate.source_text import SourceText, Span
from endstop.grammar_cache.validate.validators import JsonObject, Validator

Spans = dict[str, Span]
"""By the pointer of each value."""
_UNSHARED: dict[type, type] = {kind: type(kind.__name__, (kind,), {}) for kind in (str, int)}


@dataclass(frozen=True)
class Violation:
    keyword: str
    """The keyword that the document breaks, or "json" if it doesn't parse."""
    pointer: str
    """Where in the document, as a JSON pointer."""
    message: str


def find_violation(schema: str, document: str, only: str = "") -> Violation | None:
    """The first way in which the document breaks the schema, or `only` that keyword of it.

    A hostile schema can make this run for ever. `GrammarCache.check` runs it under a time limit.
    """
    try:
        exact, rounded = _parse(document, Number), _parse(document, _as_double)
    except (ValueError, ArithmeticError, RecursionError) as error:
        return Violation("json", "", f"not valid JSON: {error}")
    # Most programs read numbers as doubles, to which 0.99999999999999999999 is not below 1.
    found = _validate(schema, exact, only)
    return found or (_validate(schema, rounded, only) if rounded != exact else None)


def find_quotes(schema: str, document: str, source: str) -> Violation | Spans:
    """Where in the source each quote of an otherwise valid document is, or one that isn't there."""
    text, pointers, spans = SourceText(source), dict[int, str](), Spans()

    def with_identity(value: Any, pointer: str) -> Any:
        if isinstance(value, dict):
            return {k: with_identity(v, f"{pointer}/{pointer_step(k)}") for k, v in value.items()}
        if isinstance(value, list):
            return [with_identity(item, f"{pointer}/{index}") for index, item in enumerate(value)]
        # Python shares short strings and small integers, but no instance of a subclass.
        value = _UNSHARED[type(value)](value) if type(value) in _UNSHARED else value
        pointers[id(value)] = pointer
        return value

    def is_quoted(value: Any) -> bool:
        if span := text.span_of(value):
            spans[pointers[id(value)]] = span
        return span is not None

    return _validate(schema, with_identity(_parse(document, Number), ""), "", is_quoted) or spans


def _validate(
    schema: str, value: Any, only: str, is_quoted: Callable[[Any], bool] | None = None
) -> Violation | None:
    try:
        errors = _validator(schema).errors(value, is_quoted)
        error = next((each for each in errors if only in ("", each.validator)), None)
    except Unresolvable as cause:
        raise BadRequest(f"The $ref {cause.ref!r} points to nothing in the schema.") from None
    except PatternError as cause:
        raise BadRequest(f"The schema has an invalid pattern: {cause}.") from None
    except RecursionError:
        raise BadRequest("The schema's $refs loop, or the reply is too deep to check.") from None
    if error is None:
        return None
    pointer = "".join(f"/{pointer_step(str(step))}" for step in error.absolute_path)
    # A message quotes the value, which may be the whole document.
    text = error.message
    message = text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"
    return Violation(str(error.validator or "false"), pointer, message)


@functools.lru_cache(maxsize=64)
def _validator(schema: str) -> Validator:
    return Validator(read_schema(schema))


def _parse(text: str, number: Callable[[str], Decimal]) -> Any:
    return json.loads(
        text, parse_float=number, parse_constant=_refuse_constant, object_pairs_hook=JsonObject
    )


def _as_double(text: str) -> Decimal:
    return Number(repr(value) if math.isfinite(value := float(text)) else text)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
