"""The calls that a request allows, and the structural tag that enforces them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from endstop.contract.arguments import ValueTypes
from endstop.contract.constraint import JsonSchema, Literals, Regex, Shape, StructuralTag
from endstop.contract.errors import BadRequest
from endstop.gateway.protocol.parsing import compact_json
from endstop.gateway.protocol.tool_bodies import AllowedToolsChoice, NamedChoice, ToolsBody
from endstop.gateway.tools.arguments import Types
from endstop.gateway.tools.syntax import Syntax

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_OTHER_KEYS = (
    *("required", "additionalProperties", "patternProperties", "unevaluatedProperties"),
    *("propertyNames", "minProperties", "allOf", "anyOf", "oneOf", "if", "$ref", "enum", "const"),
)
"""The keywords that can give an object keys that `properties` doesn't list."""

_Format = dict[str, Any]


@dataclass(frozen=True)
class Toolset:
    syntax: Syntax
    schemas: dict[str, dict[str, Any]]
    """The schema of each tool's arguments, by the tool's name."""
    required: bool
    several: bool
    answer: Shape | None = None
    """The constraint on a reply that makes no call. With None, text is free until a call opens."""
    grammars: Mapping[str, str] = field(default_factory=dict)
    """The Lark grammar of each tool whose one argument is a string that must match a grammar."""
    value_types: Mapping[str, ValueTypes] = field(default_factory=dict)
    """The JSON types of each tool's arguments, which the compiled plan of `tag()` gives."""

    def types_of(self, name: str) -> Types:
        return dict(self.value_types.get(_title(name), ()))

    def schema(self, name: str) -> JsonSchema:
        return JsonSchema(compact_json(self.schemas[name], "tools"))

    def beside(self, answer: Shape, param: str) -> Self:
        if self.required:
            return self
        if not isinstance(answer, JsonSchema | Regex | Literals):
            raise BadRequest(
                f"In a request with tools, {param} must be a schema, a regex or a choice. "
                'With tool_choice "none" it can be any constraint.',
                param,
            )
        return replace(self, answer=answer)

    def tag(self) -> StructuralTag:
        syntax, channels = self.syntax, self.syntax.channels
        answer = _format(self.answer) if self.answer else self._free_text()
        if channels:
            answer = _sequence(_regex(channels.answer.pattern), answer)
        before: list[_Format] = []
        if syntax.follows_text and not (self.required or self.answer):
            before = [self._free_text()]
        if before and channels:
            preamble = _sequence(_text(channels.preamble), *before, _text(channels.after_preamble))
            before = [{"type": "optional", "content": preamble}]
        calls = _sequence(*before, *self._calls(), _regex(syntax.closing.pattern))
        whole = {"format": calls if self.required else _any_of(answer, calls)}
        return StructuralTag(compact_json(whole, "tools"), checked=True)

    def _calls(self) -> list[_Format]:
        syntax = self.syntax
        if syntax.unmarked:
            # With its whole head as one lexeme, a greedy lexer can tell a call from text.
            heads = {name: _regex(self._head(re.escape(name))) for name in self.schemas}
            return [_any_of(*(_sequence(heads[name], self._arguments(name)) for name in heads))]
        middle = _regex(syntax.middle.pattern)
        calls = (_sequence(_text(name), middle, self._arguments(name)) for name in self.schemas)
        series = {
            "type": "tags_with_separator",
            "tags": [{"begin": "", "content": call, "end": ""} for call in calls],
            "separator": syntax.separator.pattern if syntax.separator else "",
            "at_least_one": True,
            "stop_after_first": not self.several,
        }
        return [_regex(syntax.opening.pattern), series]

    def _arguments(self, name: str) -> _Format:
        extras = {"style": self.syntax.style, "lark": self.grammars.get(name)}
        return _json(self.schemas[name], _title(name)) | extras

    def _free_text(self) -> _Format:
        triggers = list(map(re.escape, self.syntax.triggers))
        if self.syntax.unmarked:
            triggers.append(self._head("|".join(map(re.escape, self.schemas))))
        return _regex(f"(?s)(?!.*(?:{'|'.join(triggers)})).*")

    def _head(self, name: str) -> str:
        return f"{self.syntax.opening.pattern}(?:{name}){self.syntax.middle.pattern}"


def read_tools(body: ToolsBody, syntax: Syntax) -> Toolset | None:
    """Return the calls that a request allows, or None if it allows none."""
    schemas: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(body.tools):
        name, param = tool.function.name, f"tools[{index}].function"
        if name in schemas:
            raise BadRequest(f"Two tools are named {name}. Rename one.", f"{param}.name")
        schemas[name] = _arguments(tool.function.parameters, f"{param}.parameters")

    choice, several = body.tool_choice, body.parallel_tool_calls and syntax.separator is not None
    if isinstance(choice, NamedChoice):
        mode, names, several = "required", [choice.function.name], False
    elif isinstance(choice, AllowedToolsChoice):
        allowed = choice.allowed_tools
        mode, names = allowed.mode, [each.function.name for each in allowed.tools]
    else:
        mode, names = choice, list(schemas)
    if unknown := [name for name in names if name not in schemas]:
        raise BadRequest(f"tool_choice names {unknown[0]}, which is not in tools.", "tool_choice")
    if mode == "required" and not names:
        raise BadRequest("tool_choice requires a call, but there are no tools.", "tool_choice")
    if mode == "none" or not names:
        return None
    schemas = {name: schemas[name] for name in names}
    return Toolset(syntax, schemas, mode == "required", several, grammars=body.grammars)


def _title(name: str) -> str:
    return f"the parameters of {name}"


def _arguments(parameters: dict[str, Any], param: str) -> dict[str, Any]:
    kinds = parameters.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise BadRequest(f"{param} must be a JSON Schema of type object.", param)
    given = {keyword: value for keyword, value in parameters.items() if value is not None}
    # Only at a tool's root do empty `properties` mean no keys. A nested object stays free-form.
    lists_none = parameters.get("properties", True) in (None, {}, [])
    if not given or (lists_none and all(given.get(k, False) in (False, []) for k in _OTHER_KEYS)):
        return _NO_ARGUMENTS
    return {k: v for k, v in parameters.items() if k != "nullable"} | {"type": "object"}


def _format(answer: Shape) -> _Format:
    if isinstance(answer, Literals):
        return _any_of(*map(_text, answer.options))
    if isinstance(answer, Regex):
        return _regex(answer.pattern)
    assert isinstance(answer, JsonSchema)
    return _json(answer.text, "the answer's schema")


def _json(schema: dict[str, Any] | str, title: str) -> _Format:
    return {"type": "json_schema", "json_schema": schema, "title": title}


def _regex(pattern: str) -> _Format:
    return {"type": "regex", "pattern": pattern}


def _text(value: str) -> _Format:
    return {"type": "const_string", "value": value}


def _sequence(*elements: _Format) -> _Format:
    return {"type": "sequence", "elements": elements}


def _any_of(*elements: _Format) -> _Format:
    return {"type": "or", "elements": elements}
