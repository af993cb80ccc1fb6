"""Reads a caller's schema into subschemas: checks their keywords and resolves references."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.patterns.languages import read_pattern
from endstop.grammar_cache.patterns.syntax import PatternError
from endstop.grammar_cache.schema.dialect import (
    DRAFTS,
    QUOTE,
    Number,
    applicable,
    pointer_step,
    read_schema,
    subschemas,
)
from endstop.grammar_cache.schema.formats import FORMATS
from endstop.grammar_cache.schema.implied import IMPLIED

TYPES = ("null", "boolean", "string", "number", "integer", "array", "object")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

Test = Callable[[Any], bool]


def _is(*kinds: type) -> Test:
    return lambda value: type(value) in kinds


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _map_of(test: Test) -> Test:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


_schema, _number, _names = _is(dict, bool), _is(int, Number, Decimal), _list_of(_is(str))
KEYWORDS: dict[str, tuple[str, Test]] = {
    keyword: (noun, test)
    for keywords, noun, test in (
        (
            "type",
            f"one of {', '.join(TYPES)}, or a list of them",
            lambda v: v in TYPES or _list_of(TYPES.__contains__)(v),
        ),
        ("const", "any value", lambda v: True),
        ("enum", "a list", _is(list)),
        ("pattern format $ref $dynamicRef $recursiveRef", "a string", _is(str)),
        ("minimum maximum", "a number", _number),
        ("exclusiveMinimum exclusiveMaximum", "a number", _is(int, Number, Decimal, bool)),
        ("multipleOf", "a number above 0", lambda v: _number(v) and v > 0),
        (
            "minLength maxLength minItems maxItems minContains maxContains "
            "minProperties maxProperties",
            "a whole number, 0 or more",
            lambda v: _number(v) and v >= 0 and v == int(v),
        ),
        (f"uniqueItems nullable {QUOTE}", "true or false", _is(bool)),
        ("required", "a list of strings", _names),
        ("items", "a schema or a list of schemas", lambda v: _schema(v) or _list_of(_schema)(v)),
        (
            "not if then else contains propertyNames additionalItems additionalProperties "
            "unevaluatedItems unevaluatedProperties",
            "a schema",
            _schema,
        ),
        ("allOf anyOf oneOf prefixItems", "a list of schemas", _list_of(_schema)),
        ("properties patternProperties dependentSchemas", "an object of schemas", _map_of(_schema)),
        ("dependentRequired", "an object of lists of strings", _map_of(_names)),
        (
            "dependencies",
            "an object of schemas or lists of strings",
            _map_of(lambda v: _schema(v) or _names(v)),
        ),
    )
    for keyword in keywords.split()
}


@dataclass(frozen=True, order=True)
class Origin:
    """A keyword, and the JSON pointer of the schema that holds it."""

    pointer: str
    keyword: str

    def __str__(self) -> str:
        return f"#{self.pointer}/{pointer_step(self.keyword)}"


@dataclass(frozen=True, eq=False)
class Subschema:
    """The root schema or one inside it, with its JSON pointer."""

    keywords: dict[str, Any]
    """The keywords that constrain a value. The others are annotations."""
    annotations: tuple[str, ...]
    pointer: str
    resolver: Any
    implied: dict[str, Any] = field(default_factory=dict)
    """The standard schemas that also apply, keyed by the keyword that implies each."""

    def origin(self, keyword: str) -> Origin:
        return Origin(self.pointer, keyword)


class Document:
    def __init__(self, text: str) -> None:
        self._root, self._draft = read_schema(text)
        self._specification = specification_with(DRAFTS[self._draft])
        self._pointers = dict(_pointers(self._root, ""))
        written = [schema for _, schema in subschemas(self._root)]
        self._written = set(map(id, written))
        self._visited: dict[int, Subschema] = {}
        self.has_unevaluated = any(
            schema.get(keyword, True) is not True
            for schema in written
            for keyword in ("unevaluatedItems", "unevaluatedProperties")
        )

    @property
    def subschemas(self) -> list[Subschema]:
        """The author's subschemas that have been visited."""
        return [each for key, each in self._visited.items() if key in self._written]

    def root(self) -> Subschema:
        resource = self._specification.create_resource(self._root)
        return self._subschema(self._root, lambda: Registry().resolver_with_root(resource))

    def inside(self, parent: Subschema, schema: Any) -> Subschema:
        resource = self._specification.create_resource(schema)
        return self._subschema(schema, lambda: parent.resolver.in_subresource(resource))

    def follow(self, subschema: Subschema, keyword: str) -> Subschema:
        target, where = subschema.keywords[keyword], subschema.origin(keyword)
        try:
            found = subschema.resolver.lookup(target)
        except (Unresolvable, ValueError, TypeError, AttributeError):
            problem = "points to nothing in the schema"
            if not target.startswith("#"):
                problem = "is remote, and isn't fetched. Copy its target into `$defs`"
            raise BadRequest(f"The reference {target!r} at {where} {problem}.") from None
        if not _schema(found.contents):
            raise BadRequest(f"The reference {target!r} at {where} isn't to a schema.")
        return self._subschema(found.contents, lambda: found.resolver)

    def _subschema(self, schema: Any, resolver: Callable[[], Any]) -> Subschema:
        if isinstance(schema, bool):
            return Subschema({} if schema else {"enum": []}, (), "", None)
        if id(schema) not in self._visited:
            pointer = self._pointers[id(schema)]
            given = applicable(schema, self._draft)
            keywords = {key: value for key, value in given.items() if _constrains(key, value)}
            for keyword, value in keywords.items():
                _check(Origin(pointer, keyword), value)
            implied = schema.get(IMPLIED, {})
            keywords |= {
                key: schema[key] for key in implied if key in schema and key not in KEYWORDS
            }
            read = {IMPLIED, *keywords, *implied}
            annotations = tuple(key for key in schema if key not in read)
            try:
                found = Subschema(keywords, annotations, pointer, resolver(), implied)
            except (ValueError, TypeError, AttributeError):
                raise BadRequest(f"The `$id` or `id` at #{pointer} must be a URI.") from None
            self._visited[id(schema)] = found
        return self._visited[id(schema)]


def _constrains(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return str(value) in FORMATS
    if keyword == QUOTE:
        return value is not False
    return value is True if keyword == "nullable" else keyword in KEYWORDS


def _check(origin: Origin, value: Any) -> None:
    noun, test = KEYWORDS[origin.keyword]
    if not test(value):
        raise BadRequest(f"The schema is invalid: {origin} must be {noun}.")
    for source in {"pattern": [value], "patternProperties": value}.get(origin.keyword, ()):
        try:
            read_pattern(source, anchored=False)
        except PatternError as error:
            raise BadRequest(
                f"The pattern {source[:100]!r} at {origin} is invalid: {error}."
            ) from None


def _pointers(value: Any, pointer: str, is_implied: bool = False) -> Iterator[tuple[int, str]]:
    """The `id` and pointer of each object. An implied schema has the pointer of its owner."""
    if isinstance(value, dict):
        yield id(value), pointer
    elif not isinstance(value, list):
        return
    for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if is_implied or step == IMPLIED:
            yield from _pointers(inner, pointer, True)
        elif isinstance(inner, dict | list):
            yield from _pointers(inner, f"{pointer}/{pointer_step(str(step))}")
