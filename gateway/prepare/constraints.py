"""Reads a constraint and its options from any of the fields that can give them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from endstop.contract.constraint import (
    DEFAULT_WHITESPACE,
    Backend,
    Constraint,
    GrammarText,
    JsonSchema,
    Literals,
    Plan,
    Regex,
    Shape,
    StructuralTag,
)
from endstop.contract.errors import BadRequest
from endstop.gateway.options import GatewayOptions, OnLength
from endstop.gateway.protocol.callers import caller
from endstop.gateway.protocol.parsing import compact_json, parse_json
from endstop.gateway.protocol.request_bodies import ConstraintBody, ResponseFormat
from endstop.gateway.tools.toolset import Toolset
from endstop.grammar_cache.compile.whitespace import check_whitespace

T = TypeVar("T")

_ANY_OBJECT = JsonSchema('{"type":"object"}')
_BACKENDS: dict[str, Backend | Literal["auto"]] = {
    "auto": "auto",
    "xgrammar": "xgrammar",
    "llguidance": "llguidance",
    "guidance": "llguidance",
    "outlines": "outlines",
    "lm-format-enforcer": "auto",
}
# A named backend never falls back, so "no-fallback" asks for nothing more.
_BACKEND_FLAGS = ("disable-any-whitespace", "no-additional-properties", "no-fallback")
_WRAPPER_KEYS = {"name", "description", "schema", "strict"}
_OPTIONS = "structured_outputs."
_MAX_SCORED_OPTIONS = 256
UNASKED_ENUM_OPTIONS = 8
"""`max_enum_options` where a task or a job turns the report on, since each member takes time."""


@dataclass(frozen=True)
class RequestedConstraint:
    constraint: Constraint
    on_length: OnLength
    param: str
    """The field in which the caller gave the constraint, for errors about it."""
    tools: Toolset | None = None
    field_report: bool = False
    max_enum_options: int = 0
    """A value's report has each member's probability if its enum has at most this many."""

    @property
    def scored_options(self) -> list[str]:
        """The options of a `choice`, if `field_report` is to give each one's probability."""
        shape = self.constraint.shape
        options = dict.fromkeys(shape.options if isinstance(shape, Literals) else ())
        return list(options) if self.field_report and len(options) <= _MAX_SCORED_OPTIONS else []

    def with_plan(self, plan: Plan) -> "RequestedConstraint":
        """Adds the types of the tools' arguments, which compiling finds and parsing needs."""
        if not self.tools:
            return self
        return replace(self, tools=replace(self.tools, value_types=dict(plan.value_types)))


def read_constraint(
    body: ConstraintBody, defaults: GatewayOptions, tools: Toolset | None = None
) -> RequestedConstraint | None:
    """Options are checked even where there is no constraint for them to apply to."""
    options = body.structured_outputs
    backend, flags = _backend(body)
    whitespace = _whitespace(body, "disable-any-whitespace" in flags, defaults.whitespace)
    no_others = _agreed(
        (_OPTIONS + "disable_additional_properties", options.disable_additional_properties),
        ("guided_decoding_backend", "no-additional-properties" in flags or None),
    )
    answer = _agreed(*_shapes(body), clash="are different constraints")
    on_length = defaults.on_length
    if tools:
        tools = tools.beside(answer[1], answer[0]) if answer else tools
        # A call that was closed early has filler arguments, and a client would run it unawares.
        answer, on_length = ("tools", tools.tag()), "truncate"
        # The other backends take too long to compile text that must avoid many marks.
        if tools.syntax.unmarked or tools.syntax.style != "json":
            backend = "llguidance"
    if not answer:
        return None
    (param, shape), ordered = answer, options.strict_property_order
    constraint = Constraint(
        shape,
        whitespace,
        no_others[1] if no_others else defaults.disable_additional_properties,
        backend or defaults.backend,
        defaults.strict_property_order if ordered is None else ordered,
        caller.get().tenant,
    )
    on_length = options.on_length or on_length
    most = options.max_enum_options if options.field_report else 0
    return RequestedConstraint(constraint, on_length, param, tools, options.field_report, most)


@contextmanager
def with_error_param(param: str) -> Iterator[None]:
    """Set `param` on a `BadRequest` from lower code, which doesn't know the request's fields."""
    try:
        yield
    except BadRequest as error:
        # Concurrent callers of one grammar may share the error object, so raise a copy.
        raise type(error)(error.message, param, error.code) from None


def _shapes(body: ConstraintBody) -> Iterator[tuple[str, Shape]]:
    if body.response_format:
        for shape in _format_shapes(body.response_format):
            yield "response_format", shape
    options = body.structured_outputs
    for param, value, kind in (
        (_OPTIONS + "json", options.json_, JsonSchema),
        (_OPTIONS + "json_object", _ANY_OBJECT.text if options.json_object else None, JsonSchema),
        (_OPTIONS + "regex", options.regex, Regex),
        (_OPTIONS + "choice", options.choice, Literals),
        (_OPTIONS + "grammar", options.grammar, GrammarText),
        (_OPTIONS + "structural_tag", options.structural_tag, StructuralTag),
        ("guided_json", body.guided_json, JsonSchema),
        ("guided_regex", body.guided_regex, Regex),
        ("guided_choice", body.guided_choice, Literals),
        ("guided_grammar", body.guided_grammar, GrammarText),
        ("structural_tag", body.structural_tag, StructuralTag),
        ("json_schema", body.json_schema, JsonSchema),
        ("regex", body.regex, Regex),
        ("ebnf", body.ebnf, GrammarText),
        # llama.cpp's clients send an empty grammar to mean none.
        ("grammar", body.grammar or None, GrammarText),
    ):
        if value is not None:
            yield param, _shape(kind, value, param)
    if body.format not in (None, "", "text"):
        yield "format", _ollama_format(body.format, "format")


def _format_shapes(given: ResponseFormat) -> list[Shape]:
    param = "response_format"
    value = None if given.type == "regex" else given.value
    schemas = (given.json_schema.schema_ if given.json_schema else None, given.schema_, value)
    shapes = [_shape(JsonSchema, schema, param) for schema in schemas if schema is not None]
    parts = {"format": given.format, "structures": given.structures, "triggers": given.triggers}
    tag = {name: part for name, part in parts.items() if part is not None}
    match given.type:
        case "text" if not shapes and not tag:
            return []
        case "regex" if not isinstance(given.value, str):
            raise BadRequest(f"{param} of type regex needs a string as its value.", param)
        case "regex" if not shapes and not tag:
            return [Regex(str(given.value))]
        case "json_object" | "json" if not tag:
            return shapes or [_ANY_OBJECT]
        case "json_schema" if not shapes:
            raise BadRequest(f"{param} of type json_schema needs json_schema.schema.", param)
        case "json_schema" if not tag:
            return shapes
        case "structural_tag" if not shapes:
            return [_shape(StructuralTag, {"type": given.type, **tag}, param)]
    raise BadRequest(
        f"{param} of type {given.type} has a field that belongs to another type.", param
    )


def _shape(kind: type[Shape], value: Any, param: str) -> Shape:
    if kind in (JsonSchema, StructuralTag):
        value = parse_json(value, param) if isinstance(value, str) else value
        # Read as a schema, OpenAI's wrapper around one has no keywords and would allow anything.
        is_wrapper = isinstance(value, dict) and "schema" in value and value.keys() <= _WRAPPER_KEYS
        value = compact_json(value["schema"] if is_wrapper and kind is JsonSchema else value, param)
    return Literals(tuple(value)) if kind is Literals else kind(value)


def _ollama_format(value: Any, param: str) -> Shape:
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        if value.lower() != "json":
            raise BadRequest(f'{param} must be "json" or a JSON Schema.', param)
        return _ANY_OBJECT
    return _shape(JsonSchema, value, param)


def _unordered(value: object) -> object:
    """Two copies of a schema are the same constraint whatever the order of their keys."""
    if isinstance(value, JsonSchema):
        return json.dumps(parse_json(value.text), sort_keys=True)
    return value


def _agreed(*spellings: tuple[str, T | None], clash: str = "disagree") -> tuple[str, T] | None:
    """The first field that gives a value, with that value. Any other field must agree."""
    given = [(param, value) for param, value in spellings if value is not None]
    for param, value in given[1:]:
        if _unordered(value) != _unordered(given[0][1]):
            raise BadRequest(f"{given[0][0]} and {param} {clash}. Give only one.", param)
    return given[0] if given else None


def _backend(body: ConstraintBody) -> tuple[Backend | Literal["auto"] | None, list[str]]:
    """The backend and its flags, from a value of the form `name` or `name:flag,flag`."""
    names, flags = [], []
    for param, value in (
        (_OPTIONS + "backend", body.structured_outputs.backend),
        ("guided_decoding_backend", body.guided_decoding_backend),
    ):
        if value is None:
            continue
        name, _, rest = value.partition(":")
        flags += rest.split(",") if rest else []
        if name not in _BACKENDS:
            raise BadRequest(f"{param} must be one of {', '.join(_BACKENDS)}.", param)
        if not set(flags).issubset(_BACKEND_FLAGS):
            raise BadRequest(f"The flags of {param} are {', '.join(_BACKEND_FLAGS)}.", param)
        names.append((param, _BACKENDS[name]))
    named = _agreed(*names)
    return named[1] if named else None, flags


def _whitespace(body: ConstraintBody, flagged: bool, default: str | None) -> str | None:
    options = body.structured_outputs
    pattern = _agreed(
        (_OPTIONS + "whitespace_pattern", options.whitespace_pattern),
        ("guided_whitespace_pattern", body.guided_whitespace_pattern),
    )
    one_line = _agreed(
        (_OPTIONS + "disable_any_whitespace", options.disable_any_whitespace),
        ("guided_decoding_backend", flagged or None),
    )
    if pattern:
        param, regex = pattern
        if one_line and one_line[1]:
            raise BadRequest(f"{param} can't be combined with disable_any_whitespace.", param)
        with with_error_param(param):
            check_whitespace(regex)
        return regex
    if not one_line:
        return default
    if one_line[1]:
        return None
    return DEFAULT_WHITESPACE if default is None else default
