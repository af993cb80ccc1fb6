"""Detects what a chat template supports, by rendering small conversations at start-up."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from endstop.gateway.protocol.request_bodies import EFFORTS

Turn = dict[str, Any]
Render = Callable[..., str]
"""Renders turns, tools and template variables. The result is "" if the template raises."""

PROBE = "endstop_probe"
USER: Turn = {"role": "user", "content": "Hello"}
IMAGE = {"type": "image"}
_CALL_ID = "123456789"
_TOOL = {"name": PROBE, "description": "None.", "parameters": {"type": "object", "properties": {}}}


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Build an entry of a turn's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(arguments: Any) -> Turn:
    """Build an assistant's turn with one call, to probe a template with."""
    return {"role": "assistant", "content": "", "tool_calls": [tool_call(_CALL_ID, "f", arguments)]}


@dataclass(frozen=True)
class Abilities:
    """The defaults suit a template that is unknown, as an upstream's may be."""

    tools: Literal["variable", "system", "described"] = "described"
    """Tools go in the `tools` variable, in a key of the system message, or in its text."""
    bare_tools: bool = True
    """True if the template accepts a tool that has no description or parameters."""
    calls: Literal["objects", "strings", "written"] = "written"
    """The form of a past call's arguments. "written" puts the whole call in the message's text."""
    results: bool = False
    images_in_results: bool = False
    system: bool = True
    later_system: bool = True
    repeated_roles: bool = True
    user_after_result: bool = False
    reasoning_key: str = "reasoning_content"
    efforts: tuple[str, ...] = ()
    """The values that the template accepts for `reasoning_effort`."""
    switches: tuple[str, ...] = ()
    """The template's variables that turn thinking on and off."""


def find_abilities(render: Render, source: str, knows_calls: bool, marker: str = "") -> Abilities:
    """`knows_calls` is False if we can't parse the template's calls. Its tools then go unused.

    `marker` is what the template writes for an image, if the model reads images.
    """

    def shows(*turns: Turn, tool: dict[str, Any] | None = None) -> bool:
        return PROBE in render(list(turns), tool and [{"type": "function", "function": tool}])

    def takes(arguments: Any) -> bool:
        rendered = render([USER, calling(arguments), result], None)
        return knows_calls and PROBE in rendered and f"'{PROBE}'" not in rendered

    system, answer = {"role": "system", "content": PROBE}, {"role": "assistant", "content": "Hi"}
    result = {"role": "tool", "tool_call_id": _CALL_ID, "content": "1"}
    asking = USER | {"content": PROBE}
    two_systems = [system, USER, answer, system, USER]
    tools: Literal["variable", "system", "described"] = "described"
    calls: Literal["objects", "strings", "written"] = "written"
    if knows_calls and shows(USER, tool=_TOOL):
        tools = "variable"
    elif knows_calls and shows(system | {"content": "", "tools": PROBE}, USER):
        tools = "system"
    if takes({"a": PROBE}):
        calls, answer = "objects", calling({})
    elif takes(json.dumps({"a": PROBE})):
        calls, answer = "strings", calling("{}")
    results = knows_calls and shows(USER, answer, result | {"content": PROBE})
    pictured = result | {"content": [IMAGE, {"type": "text", "text": PROBE}]}
    with_image = render([USER, answer, pictured], None) if marker and results else ""
    reads_thinking = ".thinking" in source and "reasoning_content" not in source
    return Abilities(
        tools=tools,
        bare_tools=shows(USER, tool={"name": PROBE}),
        calls=calls,
        results=results,
        images_in_results=PROBE in with_image and with_image.count(marker) == 1,
        system=shows(system, USER),
        later_system=render(two_systems, None).count(PROBE) == 2,
        repeated_roles=shows(USER, asking),
        user_after_result=shows(USER, answer, result if results else USER, asking),
        reasoning_key="thinking" if reads_thinking else "reasoning_content",
        efforts=_efforts(render, source),
        switches=tuple(
            name
            for name in ("enable_thinking", "thinking")
            if len({render([USER], None, **{name: on}) for on in (True, False)}) > 1
        ),
    )


def _efforts(render: Render, source: str) -> tuple[str, ...]:
    if "reasoning_effort" not in source:
        return ()
    quoted = [each for each in EFFORTS if re.search(f"['\"]{each}['\"]", source)]
    # gpt-oss's template names only its default.
    named = quoted if len(quoted) > 1 else ["low", "medium", "high"]
    return tuple(each for each in named if render([USER], None, reasoning_effort=each))
