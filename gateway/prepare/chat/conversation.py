"""Adapts messages and tools to a chat template. Whatever it doesn't support becomes text."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.gateway.prepare.chat.abilities import Abilities, Turn, tool_call
from endstop.gateway.prepare.chat.pairing import paired
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.parsing import parse_json
from endstop.gateway.protocol.tool_bodies import Tool
from endstop.gateway.tools.syntax import Syntax

BRIDGE: Turn = {"role": "assistant", "content": "OK."}
"""A filler between a tool's result and a user's message, for templates whose roles alternate."""


def tool_definitions(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": tool.function.as_given} for tool in tools]


def read_turns(messages: Sequence[Message], syntax: Syntax) -> list[Turn]:
    """Convert messages to transformers' format. The result has none of our markers yet."""
    turns: list[Turn] = []
    names: dict[str, str] = {}
    for message in paired(messages):
        fields = {
            "role": "system" if message.role == "developer" else message.role,
            "content": message.shown,
            "name": message.name,
            "reasoning_content": message.reasoning_content or message.reasoning,
        }
        turns.append(turn := {name: value for name, value in fields.items() if value is not None})
        for call in message.tool_calls:
            names[call.id] = call.function.name
            arguments = _arguments(call.function.arguments, syntax)
            shown = tool_call(syntax.shown_id(call.id), call.function.name, arguments)
            turn.setdefault("tool_calls", []).append(shown)
        if message.role == "tool":
            turn["tool_call_id"] = syntax.shown_id(message.tool_call_id)
            turn.setdefault("name", names.get(message.tool_call_id, ""))
    return turns


def _arguments(text: str, syntax: Syntax) -> dict[str, Any] | str:
    """Parse a past call's arguments. Broken ones stay text, under a key if the style needs one."""
    try:
        arguments = parse_json(text or "{}", holds="text")
    except BadRequest:
        arguments = None
    if isinstance(arguments, dict):
        return arguments
    return text if syntax.style == "json" else {"arguments": text}


def adapted(
    turns: Sequence[Turn], tools: list[dict[str, Any]], syntax: Syntax, can: Abilities
) -> tuple[list[Turn], list[dict[str, Any]] | None]:
    """Return the turns and the template's `tools`, changing only what the template can't show."""
    if can.calls != "written" and syntax.separator is None:
        turns = list(_one_call_a_turn(turns))
    turns = [_with_calls(turn, syntax, can) for turn in turns]
    if tools and can.tools != "variable":
        first = turns.pop(0) if turns[0]["role"] == "system" else {"role": "system", "content": ""}
        if can.tools == "system":
            first["tools"] = _text([tool["function"] for tool in tools])
        else:
            first["content"] = _joined(first["content"], _description(tools, syntax))
        turns.insert(0, first)
    if not can.bare_tools:
        defaults = {"name": "", "description": "", "parameters": {}}
        tools = [tool | {"function": defaults | tool["function"]} for tool in tools]
    return _with_roles(turns, can), tools if tools and can.tools == "variable" else None


def _one_call_a_turn(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Give each of a turn's calls a turn of its own, directly before its result."""
    waiting: list[Turn] = []
    rest: Turn = {}
    for turn in [*turns, {"role": None}]:
        wanted = (call for call in waiting if call["id"] == turn.get("tool_call_id"))
        due = [next(wanted, *waiting[:1])] if waiting and turn["role"] == "tool" else list(waiting)
        for call in due:
            waiting.remove(call)
            yield rest | {"tool_calls": [call]}
            rest = {"role": "assistant", "content": ""}
        if "tool_calls" in turn:
            rest, waiting = turn, list(turn["tool_calls"])
        elif turn["role"]:
            yield turn


def _with_calls(turn: Turn, syntax: Syntax, can: Abilities) -> Turn:
    turn = dict(turn)
    if "reasoning_content" in turn:
        turn[can.reasoning_key] = turn.pop("reasoning_content")
    if "tool_calls" not in turn:
        return turn
    if can.calls == "objects":
        if turn["content"] and "thinking" in turn:
            # gpt-oss's template takes text or reasoning before a call, but not both.
            turn |= {"content": "", "thinking": _joined(turn["thinking"], turn["content"])}
        return turn
    calls = turn.pop("tool_calls")
    texts = [(call["function"]["name"], _text(call["function"]["arguments"])) for call in calls]
    if can.calls == "written":
        return turn | {"content": _joined(turn["content"], syntax.write(texts), "\n")}
    as_strings = [tool_call(call["id"], *text) for call, text in zip(calls, texts, strict=True)]
    return turn | {"tool_calls": as_strings}


def _with_roles(turns: list[Turn], can: Abilities) -> list[Turn]:
    """Relabel, merge and bridge turns until the template accepts their roles and order."""
    groups: list[list[Turn]] = []
    before = None
    for turn in turns:
        given = role = turn["role"]
        last = groups[-1][0] if groups else {"role": None}
        if role == "tool" and not can.results:
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            role, turn = "user", {"content": result}
        elif role == "system":
            first = not groups or (len(groups) == 1 and last["role"] == "system")
            role = role if (can.system if first else can.later_system) else "user"
        follows_result = before == "tool" and role == "user"
        merges = (
            (follows_result and (given == "tool" or not can.user_after_result))
            or (role == "system" and not can.later_system)
            or (before == "system" and not can.system)
            or (role in ("user", "assistant") and not can.repeated_roles)
        )
        if merges and role == last["role"] and "tool_calls" not in (*last, *turn):
            groups[-1].append(turn)
        else:
            groups += [[BRIDGE]] * (follows_result and not can.user_after_result)
            groups.append([turn | {"role": role}])
        before = given
    return [_merged(*group) for group in groups]


def _merged(first: Turn, *others: Turn) -> Turn:
    contents = [turn["content"] for turn in (first, *others)]
    if not all(isinstance(content, str) for content in contents):
        as_parts = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents)
        return first | {"content": [part for parts in as_parts for part in parts]}
    results = all(content.startswith("<tool_response>") for content in contents)
    return first | {"content": ("\n" if results else "\n\n").join(filter(None, contents))}


def _description(tools: list[dict[str, Any]], syntax: Syntax) -> str:
    listed = "\n".join(_text(tool["function"]) for tool in tools)
    example = syntax.write([("function_name", '{"argument_name": "value"}')])
    return (
        f"You can call these functions:\n{listed}\n\n"
        f"To call one, reply in this form:\n{example}\n"
        "If no function is needed, reply in plain text."
    )


def _joined(first: str, second: str, between: str = "\n\n") -> str:
    return between.join(filter(None, (first, second)))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
