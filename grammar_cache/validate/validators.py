"""A `jsonschema` validator that interprets a schema as the grammar does.

Numbers come as `int` or `Decimal`. The stock keywords match patterns with Python's `re`, and repeat
their work at each level of a recursive union, so those keywords are replaced here.
"""

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from decimal import Decimal
from fractions import Fraction
from typing import Any

from jsonschema import ValidationError
from jsonschema.validators import create, validator_for
from referencing import Registry
from referencing.jsonschema import lookup_recursive_ref

from endstop.grammar_cache.patterns.matching import compile_pattern
from endstop.grammar_cache.schema import dialect
from endstop.grammar_cache.schema.dialect import DRAFTS, QUOTE, Double
from endstop.grammar_cache.schema.implied import IMPLIED
from endstop.grammar_cache.validate.format_checks import FORMAT_CHECKS

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Errors]

_DRAFTS: dict[str, Any] = {name: validator_for({"$schema": uri}) for name, uri in DRAFTS.items()}
_STOCK = {name: keyword for d in _DRAFTS.values() for name, keyword in d.VALIDATORS.items()}

_verdicts: ContextVar[dict[tuple[int, int], bool] | None] = ContextVar("verdicts")
"""Whether a value is valid under a subschema, by their ids, in the document being checked."""
_is_quoted: ContextVar[Callable[[Any], bool] | None] = ContextVar("is_quoted")
_applied: ContextVar[list[tuple[Any, Any]] | None] = ContextVar("applied")
"""While `Validator.applied` runs, collects each value with its `format` or `x-quote` subschema."""


class Validator:
    """Validates against one schema. Its registry is empty, so no remote `$ref` is ever fetched."""

    def __init__(self, schema: str) -> None:
        root, draft = dialect.read_schema(schema)
        found = list(dialect.subschemas(root))
        self._pointers = {id(subschema): where for where, subschema in found}
        for _, subschema in found:
            subschema.pop("$schema", None)  # The library would switch to its stock validator.
        self._is_dynamic = any("$dynamicRef" in s or "$recursiveRef" in s for _, s in found)
        self._validator = _validator_class(draft)(root, registry=Registry())

    def first_error(
        self, value: Any, is_quoted: Callable[[Any], bool] | None, applied: list[Any] | None = None
    ) -> ValidationError | None:
        """Without `is_quoted`, `x-quote` is an annotation, as it is to any other validator."""
        _is_quoted.set(is_quoted)
        _applied.set(applied)
        # With a dynamic reference, a verdict depends on the path taken, so none can be cached.
        _verdicts.set(None if self._is_dynamic else {})
        return next(self._validator.iter_errors(value), None)

    def applied(self, value: Any) -> list[tuple[Any, str, dict[str, Any]]]:
        """Each value that a `format` or `x-quote` applies to, with the pointer and subschema."""
        found: list[tuple[Any, Any]] = []
        self.first_error(value, None, found)
        return [(each, self._pointers.get(id(schema), ""), schema) for each, schema in found]


@functools.cache
def _validator_class(draft: str) -> Any:
    stock, keywords = _DRAFTS[draft], _STOCK | _KEYWORDS
    keywords |= _bounds("minimum", "exclusiveMinimum") | _bounds("maximum", "exclusiveMaximum")
    types = stock.TYPE_CHECKER
    if types.is_type(1.0, "integer"):
        types = types.redefine("integer", _is_whole)
    return create(
        stock.META_SCHEMA,
        {name: _unless_nullable(keyword) for name, keyword in keywords.items()},
        type_checker=types,
        id_of=stock.ID_OF,
        applicable_validators=lambda schema: dialect.applicable(schema, draft).items(),  # type: ignore[arg-type]
    )


def _unless_nullable(keyword: Keyword) -> Keyword:
    def check(validator: Any, argument: Any, value: Any, schema: Any) -> Errors:
        if value is None and schema.get("nullable") is True:
            return iter(())
        return keyword(validator, argument, value, schema)

    return check


def _is_whole(_checker: Any, value: Any) -> bool:
    if isinstance(value, Decimal):
        return value == value.to_integral_value()
    return isinstance(value, int) and not isinstance(value, bool)


def _holds(validator: Any, subschema: Any, value: Any) -> bool:
    verdicts, key = _verdicts.get(), (id(subschema), id(value))
    if verdicts and key in verdicts:
        return verdicts[key]
    verdict = next(validator.descend(value, subschema), None) is None
    if verdicts is not None:
        verdicts[key] = verdict
    return verdict


def _ref(validator: Any, target: Any, value: Any, schema: Any) -> Errors:
    # The negated id keeps the verdict on the target apart from that on the referring schema.
    verdicts, key = _verdicts.get(), (-id(schema), id(value))
    if not (verdicts and key in verdicts):
        if error := next(_STOCK["$ref"](validator, target, value, schema), None):
            yield error
        elif verdicts is not None:
            verdicts[key] = True


def _any_of(validator: Any, options: Any, value: Any, _schema: Any) -> Errors:
    if not any(_holds(validator, option, value) for option in options):
        yield ValidationError(f"{value!r} is not valid under any of the given schemas")


def _one_of(validator: Any, options: Any, value: Any, _schema: Any) -> Errors:
    if (count := sum(_holds(validator, option, value) for option in options)) != 1:
        yield ValidationError(f"{value!r} is valid under {count} of the given schemas, not one")


def _if(validator: Any, condition: Any, value: Any, schema: Any) -> Errors:
    branch = "then" if _holds(validator, condition, value) else "else"
    yield from validator.descend(value, schema.get(branch, True), schema_path=branch)


def _bounds(inclusive: str, exclusive: str) -> dict[str, Keyword]:
    """Schemas mix draft 4's `"exclusiveMinimum": true` and the later number, under any draft."""
    old, new = _DRAFTS["draft-04"].VALIDATORS, _DRAFTS["2020-12"].VALIDATORS

    def inclusive_bound(validator: Any, bound: Any, value: Any, schema: Any) -> Errors:
        flag = {exclusive: schema.get(exclusive) is True}
        yield from old[inclusive](validator, bound, value, flag)

    def exclusive_bound(validator: Any, bound: Any, value: Any, schema: Any) -> Errors:
        if not isinstance(bound, bool):
            yield from new[exclusive](validator, bound, value, schema)

    return {inclusive: inclusive_bound, exclusive: exclusive_bound}


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Errors:
    keyword = "prefixItems" if isinstance(items, list) else "items"
    yield from _STOCK[keyword](validator, items, value, schema)


def _additional_items(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from _STOCK["items"](validator, subschema, value, {"prefixItems": schema["items"]})


def _implied(validator: Any, implied: Any, value: Any, _schema: Any) -> Errors:
    for subschema in implied.values():
        yield from validator.descend(value, subschema)


def _multiple_of(validator: Any, factor: Any, value: Any, _schema: Any) -> Errors:
    exact = value.exact if isinstance(value, Double) else value
    if validator.is_type(value, "number") and Fraction(exact) % Fraction(factor):
        yield ValidationError(f"{value!r} is not a multiple of {factor}")


def _format(_validator: Any, name: Any, value: Any, schema: Any) -> Errors:
    check = FORMAT_CHECKS.get(str(name))
    if check and isinstance(value, str) and not check(value):
        yield ValidationError(f"{value!r} is not a valid {name}")
    elif (applied := _applied.get()) is not None:
        applied.append((value, schema))


def _quote(_validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
    if wanted and (applied := _applied.get()) is not None:
        applied.append((value, schema))
    is_quoted = _is_quoted.get()
    applies = wanted and isinstance(value, str | int | Decimal) and not isinstance(value, bool)
    if is_quoted and applies and not is_quoted(value):
        yield ValidationError(f"{value!r} is not in the source")


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Errors:
    if isinstance(value, str) and not compile_pattern(pattern).search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, _schema: Any) -> Errors:
    if isinstance(value, dict):
        for pattern, subschema in patterns.items():
            for key in filter(compile_pattern(pattern).search, value):
                yield from validator.descend(value[key], subschema, path=key, schema_path=pattern)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    if isinstance(value, dict):
        yield from _other_properties(validator, subschema, value, _named(schema, value))


def _unevaluated_properties(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    if isinstance(value, dict):
        known = set[str]()
        for _, part in _applying(validator, schema, value):
            closes = "unevaluatedProperties" in part and part is not schema
            known.update(value if closes or "additionalProperties" in part else _named(part, value))
        yield from _other_properties(validator, subschema, value, known)


def _unevaluated_items(validator: Any, subschema: Any, value: Any, schema: Any) -> Errors:
    if not isinstance(value, list):
        return
    rest = dict(enumerate(value))
    for inner, part in _applying(validator, schema, value):
        is_tuple = isinstance(part.get("items"), list)
        closes = "unevaluatedItems" in part and part is not schema
        if closes or ("additionalItems" if is_tuple else "items") in part:
            return
        prefix = len(part.get("items" if is_tuple else "prefixItems", ()))
        contains = part.get("contains", False)
        rest = {i: v for i, v in rest.items() if i >= prefix and not _holds(inner, contains, v)}
    for index, item in rest.items():
        if not _holds(validator, subschema, item):
            yield ValidationError(f"the item {item!r} is not allowed", path=[index])


def _other_properties(validator: Any, subschema: Any, value: Any, known: set[str]) -> Errors:
    for key in (key for key in value if key not in known):
        if subschema is False:
            yield ValidationError(f"the property {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], subschema, path=key)


def _named(schema: Any, value: dict[str, Any]) -> set[str]:
    """The keys that `properties` or `patternProperties` covers."""
    keys = {key for key in value if key in schema.get("properties", ())}
    for pattern in schema.get("patternProperties", ()):
        keys.update(filter(compile_pattern(pattern).search, value))
    return keys


def _applying(validator: Any, schema: Any, value: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The schema, and each subschema that holds for this same value, with its validator."""
    if isinstance(schema, bool):
        return
    yield validator, schema
    parts = [part for name in ("allOf", "anyOf", "oneOf") for part in schema.get(name, ())]
    if isinstance(value, dict):
        parts += [part for key, part in schema.get("dependentSchemas", {}).items() if key in value]
    if "if" in schema:
        branch = "then" if _holds(validator, schema["if"], value) else "else"
        parts += [schema["if"], schema.get(branch, True)]
    for part in parts:
        if _holds(validator, part, value):
            yield from _applying(validator, part, value)
    resolver = validator._resolver
    targets = [resolver.lookup(schema[name]) for name in ("$ref", "$dynamicRef") if name in schema]
    if "$recursiveRef" in schema:
        targets.append(lookup_recursive_ref(resolver))
    for target in targets:
        inner = validator.evolve(schema=target.contents, _resolver=target.resolver)
        yield from _applying(inner, target.contents, value)


_KEYWORDS: dict[str, Keyword] = {
    QUOTE: _quote,
    IMPLIED: _implied,
    "$ref": _ref,
    "additionalItems": _additional_items,
    "additionalProperties": _additional_properties,
    "anyOf": _any_of,
    "format": _format,
    "if": _if,
    "items": _items,
    "multipleOf": _multiple_of,
    "oneOf": _one_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "unevaluatedItems": _unevaluated_items,
    "unevaluatedProperties": _unevaluated_properties,
}
