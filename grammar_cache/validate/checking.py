"""The final check of a finished document against the caller's own schema."""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

from referencing.exceptions import Unresolvable

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.patterns.syntax import PatternError
from endstop.grammar_cache.schema.dialect import QUOTE, Double, Number, pointer_step
from endstop.grammar_cache.schema.formats import TEMPORAL
from endstop.grammar_cache.source.index import CharSpan
from endstop.grammar_cache.source.indexing import build_index
from endstop.grammar_cache.source.occurrences import Quote, assign_occurrences, field_of
from endstop.grammar_cache.validate.validators import Validator

CharSpans = dict[str, CharSpan]
"""Each quoted value's span in the source, keyed by the value's JSON pointer."""
_UNSHARED: dict[type, type] = {kind: type(kind.__name__, (kind,), {}) for kind in (str, int)}
_validator = functools.lru_cache(maxsize=64)(Validator)


@dataclass(frozen=True)
class Violation:
    keyword: str
    """The keyword that the document breaks, or "json" if it doesn't parse."""
    pointer: str
    """The JSON pointer of the offending value in the document."""
    message: str


class _JsonObject(dict[str, Any]):
    """A JSON object that knows which of its keys came twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        last = {key: index for index, (key, _) in enumerate(pairs)}
        self.repeated = [key for index, (key, _) in enumerate(pairs) if last[key] != index]


def find_violation(schema: str, document: str) -> Violation | None:
    """The first way in which the document breaks the schema.

    A hostile schema can make this run for ever. `GrammarCache.check` runs it under a time limit.
    """
    try:
        exact, rounded = _parse(document, Number), _parse(document, Double)
    except (ValueError, ArithmeticError, RecursionError) as error:
        return Violation("json", "", f"not valid JSON: {error}")
    if repeat := _repeated_key(exact):
        return repeat
    # Most programs read numbers as doubles, to which 0.99999999999999999999 is not below 1.
    found = _validate(schema, exact)
    return found or (_validate(schema, rounded) if rounded != exact else None)


def find_quotes(schema: str, document: str, source: str) -> Violation | CharSpans:
    """Locate each quote of an otherwise valid document in the source, or report an absent one."""
    steps: dict[int, tuple[str | int, ...]] = {}

    def with_identity(value: Any, path: tuple[str | int, ...]) -> Any:
        if isinstance(value, dict):
            return {key: with_identity(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [with_identity(item, (*path, index)) for index, item in enumerate(value)]
        # Values are told apart by `id`. Python interns short strings and small integers, but not
        # instances of their subclasses.
        value = _UNSHARED[type(value)](value) if type(value) in _UNSHARED else value
        steps[id(value)] = path
        return value

    root = with_identity(_parse(document, Number), ())
    index_of = functools.cache(functools.partial(build_index, source))
    kinds, pointers = dict[int, str](), dict[int, str]()
    for value, pointer, subschema in _validator(schema).applied(root):
        if kind := TEMPORAL.get(str(subschema.get("format"))):
            kinds.setdefault(id(value), kind)
        if subschema.get(QUOTE):
            pointers.setdefault(id(value), pointer)
    quotes: dict[int, Quote] = {}

    def is_quoted(value: Any) -> bool:
        index = index_of(kinds.get(id(value), "text") if isinstance(value, str) else "number")
        spelling = str(value)
        if not any(index.spells(span, spelling) for span in index.occurrences(index.key(spelling))):
            return False
        path = (None if isinstance(step, int) else step for step in steps[id(value)])
        field = field_of(path, pointers.get(id(value), ""))
        quotes[id(value)] = Quote(field, index, spelling)
        return True

    if violation := _validate(schema, root, is_quoted):
        return violation
    found = [each for each in steps if each in quotes]
    spans = dict(zip(found, assign_occurrences([quotes[each] for each in found]), strict=True))
    # A value that is quoted too often may still be allowed by a branch with no `x-quote`.
    repeats = [each for each in found if spans[each] is None]
    if repeats and _validate(schema, root, lambda value: spans.get(id(value)) is not None):
        message = f"{quotes[repeats[0]].spelling[:300]!r} comes more often than the source has it"
        return Violation(QUOTE, _pointer(steps[repeats[0]]), message)
    return {_pointer(steps[each]): span for each, span in spans.items() if span}


def _pointer(path: Iterable[str | int]) -> str:
    return "".join(f"/{pointer_step(str(step))}" for step in path)


def _repeated_key(root: Any) -> Violation | None:
    """A repeated key is always a violation, since a parser would silently drop one value."""
    stack = [("", root)] if isinstance(root, dict | list) else []
    while stack:
        pointer, value = stack.pop()
        if isinstance(value, _JsonObject) and value.repeated:
            return Violation("json", pointer, f"the key {value.repeated[0][:300]!r} comes twice")
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, dict | list):
                stack.append((f"{pointer}/{pointer_step(str(step))}", child))
    return None


def _validate(
    schema: str, value: Any, is_quoted: Callable[[Any], bool] | None = None
) -> Violation | None:
    try:
        error = _validator(schema).first_error(value, is_quoted)
    except Unresolvable as cause:
        raise BadRequest(f"The $ref {cause.ref!r} points to nothing in the schema.") from None
    except PatternError as cause:
        raise BadRequest(f"The schema has an invalid pattern: {cause}.") from None
    except RecursionError:
        raise BadRequest(
            "The schema has a $ref cycle, or the reply is nested too deeply."
        ) from None
    if error is None:
        return None
    # A message quotes the value, which may be the whole document.
    text = error.message
    message = text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"
    return Violation(str(error.validator or "false"), _pointer(error.absolute_path), message)


def _parse(text: str, number: Callable[[str], Decimal]) -> Any:
    return json.loads(
        text, parse_float=number, parse_constant=_refuse_constant, object_pairs_hook=_JsonObject
    )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
