"""What a table needs to know of a JSON Schema: each value's types, fields and items."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from endstop.batch import exact_numbers
from endstop.grammar_cache.schema.dialect import DRAFTS, read_schema
from endstop.grammar_cache.schema.document import REFERENCES
from endstop.grammar_cache.schema.formats import TEMPORAL
from endstop.grammar_cache.schema.implied import properties_of

_MOST_NESTED_FIELDS = 2000
"""References can multiply fields without limit. Past this many, the deepest objects stay whole."""
_MOST_DEPTH = 16
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "then", "else")
_ITEMS = ("prefixItems", "items", "additionalItems")
_FORMATS = {**TEMPORAL, "decimal": "decimal"}
_TYPES = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}


@dataclass(eq=False)
class Shape:
    """The union of what the schema's branches say of a value. An empty shape says nothing."""

    types: set[str] = field(default_factory=set)
    """JSON's types but null. A string with a format is a date, time, date-time or decimal."""
    fields: dict[str, "Shape"] = field(default_factory=dict)
    items: "Shape | None" = None


class _Part(NamedTuple):
    schema: Any
    resolver: Any
    is_target: bool = False
    """The resolver of a reference's target already has that target's `$id` as its base."""


def shape_of(schema: Any) -> Shape:
    """The walk is breadth first, so that the shallow fields are the ones that get columns."""
    if schema is None:
        return Shape({"string"})
    root, draft = read_schema(exact_numbers.dumps(schema))
    specification = specification_with(DRAFTS[draft])
    resolver = Registry().with_resource("", specification.create_resource(root)).resolver()
    whole, nested_fields = Shape(), 0
    waiting = deque([(whole, [_Part(root, resolver)], list[set[int]]())])
    while waiting:
        shape, given, ancestors = waiting.popleft()
        seen = set[int]()
        parts = [part for each in given for part in _parts(each, specification, seen)]
        shape.types = {name for part in parts for name in types_of(part.schema)}
        fields, items, owners = dict[str, list[_Part]](), list[_Part](), set[int]()
        for part in parts:
            for name, inner in properties_of(part.schema).items():
                if inner is not False:
                    fields.setdefault(name, []).append(part._replace(schema=inner))
                    owners.add(id(part.schema))
            for inner in (each for key in _ITEMS for each in _listed(part.schema.get(key))):
                items.append(part._replace(schema=inner))
                owners.add(id(part.schema))
        if owners in ancestors or len(ancestors) > _MOST_DEPTH:
            continue
        if len(ancestors) > 1 and nested_fields > _MOST_NESTED_FIELDS:
            continue
        nested_fields += len(fields) if ancestors else 0
        ancestors = [*ancestors, owners]
        shape.fields = {name: Shape() for name in fields}
        waiting += ((shape.fields[name], inner, ancestors) for name, inner in fields.items())
        if items:
            shape.items = Shape()
            waiting.append((shape.items, items, ancestors))
    return whole


def _parts(part: _Part, specification: Specification[Any], seen: set[int]) -> Iterator[_Part]:
    """The schema and those that apply to the same value, in the order that the author wrote."""
    schema, resolver, is_target = part
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    # The compiler refuses a malformed `$id` or reference, with a message that names it.
    malformed = suppress(Unresolvable, ValueError, TypeError, AttributeError)
    if not is_target:
        with malformed:
            resolver = resolver.in_subresource(specification.create_resource(schema))
    # The schema's own fields come where `properties` is among its keywords, or else last.
    for keyword, value in (schema | {"properties": None}).items():
        inner = []
        if keyword == "properties":
            yield _Part(schema, resolver)
        elif keyword in REFERENCES:
            with malformed:
                found = resolver.lookup(value)
                inner = [_Part(found.contents, found.resolver, is_target=True)]
        elif keyword in _SAME_VALUE:
            inner = [_Part(each, resolver) for each in _listed(value)]
        elif keyword in ("dependentSchemas", "dependencies") and isinstance(value, dict):
            inner = [_Part(each, resolver) for each in value.values()]
        for each in inner:
            yield from _parts(each, specification, seen)


def types_of(schema: dict[str, Any]) -> set[str]:
    members = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    types = set(map(str, _listed(schema.get("type")))) or {
        "number" if isinstance(each, Decimal) else _TYPES.get(type(each), "null")
        for each in members
    }
    if (name := _FORMATS.get(str(schema.get("format")))) and (not types or "string" in types):
        types = types - {"string"} | {name}
    return types - {"null"}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
