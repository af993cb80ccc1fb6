"""The tools of /v1/responses, as the functions that a chat has."""

from dataclasses import dataclass
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.gateway.responses.bodies import AllowedToolList, ResponsesBody, ToolSpec

CUSTOM_KEY = "input"
"""A custom tool is a function with this one argument, a string."""


@dataclass(frozen=True)
class Offered:
    spec: ToolSpec
    namespace: ToolSpec | None
    param: str

    @property
    def naming(self) -> dict[str, str]:
        """The fields that name it in an item."""
        inside = {"namespace": self.namespace.name} if self.namespace else {}
        return {"name": self.spec.name, **inside}


def shown_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    def __init__(self, body: ResponsesBody) -> None:
        self.offered: dict[str, Offered] = {}
        """By the name that the model sees."""
        self.hosted = [tool.type for tool in body.tools if tool.is_hosted]
        for index, tool in enumerate(body.tools):
            if tool.type == "namespace":
                for place, inner in enumerate(tool.tools):
                    self._add(Offered(inner, tool, f"tools[{index}].tools[{place}]"))
            elif not tool.is_hosted:
                self._add(Offered(tool, None, f"tools[{index}]"))

    def _add(self, tool: Offered) -> None:
        name = shown_name(tool.namespace.name if tool.namespace else None, tool.spec.name)
        if tool.spec.type not in ("function", "custom"):
            raise BadRequest("A namespace holds functions and custom tools.", f"{tool.param}.type")
        if name in self.offered:
            raise BadRequest(f"Two tools are named {name}.", f"{tool.param}.name")
        self.offered[name] = tool

    def functions(self) -> list[dict[str, Any]]:
        return [
            {"type": "function", "function": {"name": name, **_definition(tool)}}
            for name, tool in self.offered.items()
        ]

    def grammars(self) -> dict[str, str]:
        formats = {name: tool.spec.format for name, tool in self.offered.items()}
        return {name: each.definition for name, each in formats.items() if each.syntax == "lark"}

    def choice(self, choice: str | ToolSpec | AllowedToolList) -> Any:
        """A chat's `tool_choice`."""
        if isinstance(choice, AllowedToolList):
            names = (name for tool in choice.tools for name in self._named(tool))
            allowed = {"mode": choice.mode, "tools": [{"function": {"name": n}} for n in names]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        if isinstance(choice, str):
            return choice
        if choice.is_hosted:
            raise BadRequest(
                f"tool_choice names {choice.type}, a hosted tool, and this server runs none.",
                "tool_choice",
                "unsupported_parameter",
            )
        if len(found := self._named(choice)) > 1:
            raise BadRequest(f"tool_choice could be any of {', '.join(found)}.", "tool_choice")
        return {"type": "function", "function": {"name": found[0]}}

    def _named(self, wanted: ToolSpec) -> list[str]:
        if wanted.is_hosted:
            return []
        if (exact := shown_name(wanted.namespace, wanted.name)) in self.offered:
            return [exact]
        inside = [
            name
            for name, tool in self.offered.items()
            if tool.namespace
            and (tool.namespace if wanted.type == "namespace" else tool.spec).name == exact
        ]
        return inside or [exact]


def _definition(tool: Offered) -> dict[str, Any]:
    spec, form = tool.spec, tool.spec.format
    about = [tool.namespace.description if tool.namespace else "", spec.description]
    parameters = spec.parameters if "parameters" in spec.model_fields_set else None
    if spec.type == "custom":
        pattern = {"pattern": f"^(?:{form.definition})$"} if form.syntax == "regex" else {}
        properties = {CUSTOM_KEY: {"type": "string", **pattern}}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_KEY]}
        if form.syntax == "lark":
            about.append(f"The {CUSTOM_KEY} must match this Lark grammar:\n{form.definition}")
    description = "\n\n".join(filter(None, about))
    return {"description": description or None, "parameters": parameters}
