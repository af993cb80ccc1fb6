"""Translates the tools of /v1/messages into a chat's functions."""

import json
from collections.abc import Iterator
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.gateway.messages.blocks import ToolChange, ToolDefinition
from endstop.gateway.messages.bodies import CountTokensBody, ToolChoice
from endstop.gateway.protocol.reply_bodies import Json


def offered_tools(body: CountTokensBody) -> dict[str, ToolDefinition]:
    """The tools that the model may call at the conversation's end, by their paths in the body."""
    known: dict[str, tuple[str, ToolDefinition]] = {}
    for index, tool in enumerate(body.tools):
        path = f"tools[{index}]"
        if tool.name in known:
            raise BadRequest(f"Two tools are named {tool.name}. Rename one.", f"{path}.name")
        known[tool.name] = path, _checked(tool, path)
    removed: dict[str, bool] = {}
    for path, change, removes in _changes(body):
        if change.definition:
            path += ".definition"
            known[name := change.definition.name] = path, _checked(change.definition, path)
        elif (name := change.name) not in known:
            raise BadRequest(f"{path} names {name[:128]!r}, which is not in tools.", path)
        removed[name] = removes
    return dict(
        each for name, each in known.items() if not (removed.get(name) or each[1].is_left_out)
    )


def as_function(tool: ToolDefinition) -> Json:
    examples = [json.dumps(each, ensure_ascii=False) for each in tool.input_examples]
    lines = [tool.description, *(f"Example input: {each}" for each in examples)]
    description = "\n".join(filter(None, lines)) or None
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def as_chat_choice(choice: ToolChoice) -> Any:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


def _changes(body: CountTokensBody) -> Iterator[tuple[str, ToolChange, bool]]:
    for index, message in enumerate(body.messages):
        for at, block in enumerate(message.content):
            if block.tool and block.type in ("tool_addition", "tool_removal"):
                path = f"messages[{index}].content[{at}].tool"
                yield path, block.tool, block.type == "tool_removal"


def _checked(tool: ToolDefinition, path: str) -> ToolDefinition:
    if tool.type != "custom" and not tool.is_left_out:
        raise BadRequest(
            f"{path} has the type {tool.type}, but this server neither runs nor defines "
            "Anthropic's tools. Offer a tool of your own, with an input_schema and no type.",
            f"{path}.type",
            "unsupported_parameter",
        )
    if tool.allowed_callers is not None and "direct" not in tool.allowed_callers:
        raise BadRequest(
            f"This server runs no code that could call {tool.name}. Allow the caller `direct`.",
            f"{path}.allowed_callers",
            "unsupported_parameter",
        )
    return tool
