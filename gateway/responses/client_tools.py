"""OpenAI's built-in tools that the client runs. To the model, each is a function of that name."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from endstop.gateway.protocol.field_types import Body, Integer, Texts
from endstop.gateway.protocol.reply_bodies import Json


class _Call(Body):
    id: str | None = None
    call_id: str

    def shown(self) -> Any:
        """The call's arguments, as the model sees them. Both shells have them in `action`."""
        return self.model_dump(exclude_defaults=True)["action"]


class _Output(Body):
    call_id: str

    def shown(self) -> str:
        raise NotImplementedError


class _Exec(Body):
    command: Texts
    working_directory: str | None = None
    env: dict[str, str] = Field(default={}, fail_fast=True)
    timeout_ms: Integer | None = None


class _LocalShellCall(_Call):
    action: _Exec


class _LocalShellOutput(_Output):
    # OpenAI's type has the call's id in `id`, and its Agents SDK sends `call_id`.
    id: str = ""
    call_id: str = ""
    output: str

    def shown(self) -> str:
        return self.output


class _Commands(Body):
    commands: Texts
    timeout_ms: Integer | None = None


class _ShellCall(_Call):
    action: _Commands


class _Outcome(Body):
    type: Literal["exit", "timeout"]
    exit_code: Integer | None = None


class _CommandOutput(Body):
    stdout: str = ""
    stderr: str = ""
    outcome: _Outcome

    def shown(self) -> str:
        ended = self.outcome
        end = "Timed out" if ended.type == "timeout" else f"Exit code: {ended.exit_code}"
        streams = (("stdout", self.stdout), ("stderr", self.stderr))
        return "\n".join([end, *(f"{name}:\n{text}" for name, text in streams if text)])


class _ShellOutput(_Output):
    output: Annotated[list[_CommandOutput], Field(fail_fast=True)]

    def shown(self) -> str:
        return "\n\n".join(each.shown() for each in self.output)


class _Operation(Body):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


class _PatchCall(_Call):
    operation: _Operation

    def shown(self) -> Json:
        operation, lines = self.operation, self.operation.diff.removesuffix("\n").split("\n")
        if operation.type == "create_file" and all(line.startswith("+") for line in lines):
            content = "\n".join(line[1:] for line in lines)
            return operation.model_dump(exclude={"diff"}) | {"content": content}
        return operation.model_dump(exclude_defaults=True)


class _PatchOutput(_Output):
    status: Literal["completed", "failed"]
    output: str = ""

    def shown(self) -> str:
        said = "The patch was applied." if self.status == "completed" else "The patch failed."
        return f"{said}\n{self.output}".rstrip()


class _SearchCall(_Call):
    arguments: Any = Field(default={})

    def shown(self) -> Any:
        return self.arguments


class _FoundTool(Body):
    name: str = ""


class _SearchOutput(_Output):
    tools: Annotated[list[_FoundTool], Field(fail_fast=True)]

    def shown(self) -> str:
        names = ", ".join(tool.name for tool in self.tools if tool.name)
        return f"These can be called now: {names}." if names else "No tool was found."


@dataclass(frozen=True)
class ClientTool:
    id_prefix: str
    description: str
    parameters: Json
    item_fields: Callable[[Json], Json]
    """Makes the fields of the call's item from the arguments that the model wrote."""
    call: type[_Call]
    output: type[_Output]


def _object(required: Json, **optional: Json) -> Json:
    return {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }


def _operation(arguments: Json) -> Json:
    """A new file's diff is made here, since models leave out the + before each of its lines."""
    operation = {"type": arguments["type"], "path": arguments["path"]}
    if arguments["type"] == "create_file" and "content" in arguments:
        operation["diff"] = "".join(f"+{line}\n" for line in arguments["content"].split("\n"))
    elif arguments["type"] != "delete_file":
        operation["diff"] = arguments.get("diff", "")
    return {"operation": operation}


_STRING = {"type": "string"}
# Small models fill in every limit that they are offered, and far too low. So the timeout has a
# minimum, and the length of a shell's output is left to the client.
_TIMEOUT = {"type": "integer", "minimum": 10_000, "description": "Only for a slow command."}
_STRINGS = {"type": "array", "items": _STRING, "minItems": 1}
CLIENT_TOOLS = {
    "local_shell": ClientTool(
        "lsh",
        "Run a program on the user's computer and get its output. command is the program and its "
        'arguments, such as ["ls", "-l"]. For a shell\'s syntax, use ["bash", "-c", SCRIPT].',
        _object(
            {"command": _STRINGS},
            working_directory=_STRING,
            env={"type": "object", "additionalProperties": _STRING},
            timeout_ms=_TIMEOUT,
        ),
        lambda arguments: {"action": {"type": "exec", "env": {}, **arguments}},
        _LocalShellCall,
        _LocalShellOutput,
    ),
    "shell": ClientTool(
        "sh",
        "Run shell commands on the user's computer, in order, and get their output. Each of "
        'commands is a whole command line, such as "ls -l".',
        _object({"commands": _STRINGS}, timeout_ms=_TIMEOUT),
        lambda arguments: {
            "action": {"timeout_ms": None, "max_output_length": None, **arguments},
            "environment": None,
        },
        _ShellCall,
        _ShellOutput,
    ),
    "apply_patch": ClientTool(
        "apc",
        "Create, update or delete one file. create_file takes content, the new file's text. "
        "update_file takes diff. Each change in it is a line @@ and then the file's lines around "
        "the change, with a space before a line that stays, - before one to remove and + before "
        "one to add. Write no file names or line numbers in diff.",
        _object(
            {
                "type": _STRING | {"enum": ["create_file", "update_file", "delete_file"]},
                "path": _STRING,
            },
            content=_STRING,
            diff=_STRING,
        ),
        _operation,
        _PatchCall,
        _PatchOutput,
    ),
    "tool_search": ClientTool(
        "tsc",
        "Search for more tools. Those that are found can then be called.",
        _object({"query": _STRING}),
        lambda arguments: {"arguments": arguments, "execution": "client"},
        _SearchCall,
        _SearchOutput,
    ),
}
"""Keyed by the tool's type. A call's item has the type TYPE_call."""
_CALLS = {f"{name}_call": name for name in CLIENT_TOOLS}
_OUTPUTS = {f"{name}_call_output": name for name in CLIENT_TOOLS if name != "tool_search"}
_OUTPUTS["tool_search_output"] = "tool_search"


def as_function_item(kind: str, fields: Json) -> Json | None:
    """The equivalent function call or output, if the item belongs to one of `CLIENT_TOOLS`."""
    # A stored input may have only an item's type, from a release that left such items out.
    if not (name := _CALLS.get(kind) or _OUTPUTS.get(kind)) or len(fields) == 1:
        return None
    found = {"tools": fields.get("tools")} if kind == "tool_search_output" else {}
    if name == "tool_search" and (fields.get("execution") == "server" or not fields.get("call_id")):
        return {"type": "additional_tools", **found} if found else None
    if kind in _CALLS:
        call = CLIENT_TOOLS[name].call.model_validate(fields)
        arguments = json.dumps(call.shown(), ensure_ascii=False)
        ids = call.model_dump(include={"id", "call_id"})
        return {"type": "function_call", **ids, "name": name, "arguments": arguments}
    output = CLIENT_TOOLS[name].output.model_validate(fields)
    call_id = output.call_id or fields.get("id")
    return {"type": "function_call_output", "call_id": call_id, "output": output.shown(), **found}
