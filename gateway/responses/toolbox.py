"""Translates the tools of /v1/responses into a chat's functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.gateway.responses.bodies import AllowedToolList, Item, ResponsesBody, ToolSpec
from endstop.gateway.responses.client_tools import CLIENT_TOOLS

CUSTOM_KEY = "input"
"""A custom tool is a function with this one argument, a string."""
# These hosted tools are only ways to reach the other tools, which the model is shown in full.
_NOT_NEEDED = ("tool_search", "programmatic_tool_calling")
# Coding agents always offer a web search beside their own tools, so it is refused only when alone.
_WEB_SEARCH = "web_search"
_NO_WEB_SEARCH = "You have no web search tool. If an answer needs a search, say so. Don't guess."


@dataclass(frozen=True)
class OfferedTool:
    spec: ToolSpec
    namespace: ToolSpec | None
    param: str

    @property
    def name(self) -> str:
        """The name that the model sees."""
        own = self.spec.name or self.spec.type
        return shown_name(self.namespace.name if self.namespace else None, own)


def shown_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    def __init__(self, body: ResponsesBody, items: Sequence[Item]) -> None:
        """`items` is the whole conversation, since a search for tools may have added some."""
        self.offered: dict[str, OfferedTool] = {}
        """Keyed by the name that the model sees."""
        for index, tool in enumerate(body.tools):
            for each in _offered(tool, f"tools[{index}]"):
                if self.offered.setdefault(each.name, each) is not each:
                    raise BadRequest(f"Two tools are named {each.name}.", f"{each.param}.name")
        added = (tool for item in items for tool in item.tools or ())
        found = {each.name: each for tool in added for each in _offered(tool, "input")}
        self.offered |= {name: each for name, each in found.items() if name not in self.offered}

        self.note = ""
        """An instruction that tells the model about a tool that was left out."""
        for index, tool in enumerate(body.tools):
            if tool.type.startswith(_WEB_SEARCH) and body.tool_choice != "none":
                if not self.offered:
                    raise _unserved(tool, f"tools[{index}]")
                self.note = _NO_WEB_SEARCH

    def functions(self) -> list[dict[str, Any]]:
        return [
            {"type": "function", "function": {"name": name, **_definition(tool)}}
            for name, tool in self.offered.items()
        ]

    def grammars(self) -> dict[str, str]:
        formats = {name: tool.spec.format for name, tool in self.offered.items()}
        return {name: each.definition for name, each in formats.items() if each.syntax == "lark"}

    def choice(self, choice: str | ToolSpec | AllowedToolList) -> Any:
        """Translates `tool_choice` into a chat's."""
        if isinstance(choice, AllowedToolList):
            names = (name for tool in choice.tools for name in self._named(tool))
            allowed = {"mode": choice.mode, "tools": [{"function": {"name": n}} for n in names]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        if isinstance(choice, str):
            return choice
        if not (found := self._named(choice)):
            raise BadRequest(
                f"tool_choice names {choice.type}, a hosted tool, and this server runs none.",
                "tool_choice",
                "unsupported_parameter",
            )
        if len(found) > 1:
            raise BadRequest(f"tool_choice could be any of {', '.join(found)}.", "tool_choice")
        return {"type": "function", "function": {"name": found[0]}}

    def _named(self, wanted: ToolSpec) -> list[str]:
        if wanted.is_hosted and wanted.type not in self.offered:
            return []
        if (exact := shown_name(wanted.namespace, wanted.name or wanted.type)) in self.offered:
            return [exact]
        inside = [
            name
            for name, tool in self.offered.items()
            if tool.namespace
            and (tool.namespace if wanted.type == "namespace" else tool.spec).name == exact
        ]
        return inside or [exact]


def _offered(tool: ToolSpec, param: str) -> Iterator[OfferedTool]:
    if tool.is_hosted:
        if not (tool.type in _NOT_NEEDED or tool.type.startswith(_WEB_SEARCH)):
            raise _unserved(tool, param)
        return
    inside = [OfferedTool(each, tool, f"{param}.tools[{at}]") for at, each in enumerate(tool.tools)]
    for each in inside if tool.type == "namespace" else [OfferedTool(tool, None, param)]:
        if each.namespace and each.spec.type not in ("function", "custom"):
            raise BadRequest(
                "A namespace may hold only functions and custom tools.", f"{each.param}.type"
            )
        if "direct" not in (each.spec.allowed_callers or ["direct"]):
            raise BadRequest(
                f"Only a program may call {each.name}, and this server runs none.",
                f"{each.param}.allowed_callers",
                "unsupported_parameter",
            )
        yield each


def _unserved(tool: ToolSpec, param: str) -> BadRequest:
    name = "shell in a container" if tool.type == "shell" else tool.type
    return BadRequest(
        f"This server can't run the tool {name}, and without it the model would make its results "
        "up. Leave it out, or offer a function that your own code runs.",
        param,
        "unsupported_parameter",
    )


def _definition(tool: OfferedTool) -> dict[str, Any]:
    spec, form = tool.spec, tool.spec.format
    about = [tool.namespace.description if tool.namespace else "", spec.description]
    parameters = spec.parameters if "parameters" in spec.model_fields_set else None
    if built_in := CLIENT_TOOLS.get(spec.type):
        own = spec.type == "tool_search"  # Only this tool may bring its own definition.
        parameters = (own and parameters) or built_in.parameters
        about = [(own and spec.description) or built_in.description]
        about += [
            f"Skill {skill.name}: {skill.description} To use it, first read {skill.path}/SKILL.md."
            for skill in (spec.environment.skills if spec.environment else ())
        ]
    elif spec.type == "custom":
        pattern = {"pattern": f"^(?:{form.definition})$"} if form.syntax == "regex" else {}
        properties = {CUSTOM_KEY: {"type": "string", **pattern}}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_KEY]}
        if form.syntax == "lark":
            about.append(f"The {CUSTOM_KEY} must match this Lark grammar:\n{form.definition}")
    description = "\n\n".join(filter(None, about))
    return {"description": description or None, "parameters": parameters}
