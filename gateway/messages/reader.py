"""The reader for /v1/messages, which translates a request into the equivalent chat request."""

import re
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.gateway.messages.bodies import CountTokensBody
from endstop.gateway.messages.replies import NO_THREADS
from endstop.gateway.messages.tools import as_chat_choice, as_function, offered_tools
from endstop.gateway.messages.transcript import Transcript
from endstop.gateway.protocol.parsing import parse_body
from endstop.gateway.protocol.request_bodies import ChatBody, ReplyBody

_UNSUPPORTED = {
    "container": "This server runs no code.",
    "mcp_servers": "This server calls no tools. List them in tools, and run them yourself.",
    "compaction": "Ask for a summary in a message.",
}
_TOOL_PATH = re.compile(r"tools\[(\d+)\](?:\.function)?(.*)")
_DEFAULT_EFFORT = "high"
"""Anthropic's default. Any effort turns thinking on in a template that has a switch for it."""


class MessagesRequest:
    """A request as a chat's fields, with the caller's own name for each."""

    def __init__(self, body: CountTokensBody, is_task: bool, kind: type[ChatBody]) -> None:
        _refuse_what_chat_cannot_do(body)
        self.body, self._kind = body, kind
        # A task with several columns takes a user message for each.
        self.transcript = Transcript(
            body, joins_users=not is_task, moves_media=kind is not ChatBody
        )
        self._tools = offered_tools(body)
        shared = (ReplyBody.model_fields.keys() & body.model_fields_set) - {"stream_options"}
        self._fields = body.model_dump(include=shared, by_alias=True, exclude_unset=True)
        self._own_names: dict[str, str] = {}
        # Anthropic's clients know no mark for a document that was closed early.
        self._fields.setdefault("structured_outputs", {}).setdefault("on_length", "truncate")
        if body.stop_sequences:
            self._give("stop", body.stop_sequences, "stop_sequences")
        formats = body.output_config.format, body.output_format
        for own, given in zip(("output_config.format", "output_format"), formats, strict=True):
            if given:
                self._give("response_format", {"type": given.type, "schema": given.schema_}, own)
        self._read_thinking()
        is_told = shared & {"continue_final_message", "add_generation_prompt"}
        if not is_told and (prefill := self.transcript.prefill_path()):
            self._give("continue_final_message", True, prefill)

    def as_chat(self) -> ChatBody:
        choice = self.body.tool_choice
        conversation = {
            "messages": self.transcript.chat_messages(),
            "tools": list(map(as_function, self._tools.values())),
            "tool_choice": as_chat_choice(choice),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
        return parse_body(self._kind, self._fields | conversation).with_ceilings()

    def own_param(self, chat_param: str) -> str:
        """The path of a field in the caller's request, given its path in the translated chat."""
        if (tool := _TOOL_PATH.fullmatch(chat_param)) and int(tool[1]) < len(self._tools):
            return [*self._tools][int(tool[1])] + tool[2].replace(".parameters", ".input_schema")
        if chat_param.startswith("messages["):
            return self.transcript.own_path(chat_param)
        return self._own_names.get(chat_param.partition(".")[0], chat_param)

    def _read_thinking(self) -> None:
        thinking, effort = self.body.thinking, self.body.output_config.effort
        if thinking and not thinking.is_on:
            self._give("reasoning_effort", "none", "thinking")
        elif effort:
            self._give("reasoning_effort", effort, "output_config.effort")
        elif thinking and not self.body.reasoning_effort:
            self._give("reasoning_effort", _DEFAULT_EFFORT, "thinking")
        if thinking and thinking.budget_tokens is not None:
            self._give("thinking_token_budget", thinking.budget_tokens, "thinking.budget_tokens")

    def _give(self, name: str, value: Any, own: str) -> None:
        if self._fields.get(name, value) != value:
            other = self._own_names.get(name, name)
            raise BadRequest(f"{other} and {own} disagree. Give only one.", own)
        self._fields[name], self._own_names[name] = value, own


def _refuse_what_chat_cannot_do(body: CountTokensBody) -> None:
    for name, advice in _UNSUPPORTED.items():
        if getattr(body, name):
            raise BadRequest(f"{name} is not supported. {advice}", name, "unsupported_parameter")
    if body.thread:
        message = "thread is not supported. Send the whole conversation in messages."
        raise BadRequest(message, "thread", NO_THREADS)
    if body.n > 1:
        raise BadRequest("A message has one choice, so n must be 1.", "n")
