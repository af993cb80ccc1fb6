"""The request bodies of /v1/messages, which also accept a chat request's extra fields."""

from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice
from typing import Any, Literal

from pydantic import Field, model_validator

from endstop.gateway.messages.blocks import Blocks, ContentBlock, InnerBody, ToolDefinition
from endstop.gateway.protocol.field_types import Body, Count
from endstop.gateway.protocol.messages import MAX_MESSAGES
from endstop.gateway.protocol.request_bodies import MAX_STOPS, Effort, ReplyBody, StopString
from endstop.gateway.protocol.tool_bodies import MAX_TOOLS, ToolName
from endstop.gateway.protocol.unknown_fields import MOST_NAMES

_FORMAT_NAMES = ("format", "schema", "json_schema", "output_format", "response_format")


class InputMessage(InnerBody):
    role: Literal["user", "assistant", "system"]
    """Who speaks."""
    content: Blocks = Field(default=[])
    """A text, or a list of content blocks."""
    clear_at: Literal["next_user_message", "never"] = "never"
    """With `next_user_message`, a system message is hidden once a user's message follows it."""

    @model_validator(mode="after")
    def _fits_its_role(self) -> "InputMessage":
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError(f"A message with the role {self.role} needs content")
        if self.role != "system" and self.clear_at != "never":
            raise ValueError("Only a system message can have clear_at")
        return self


class ToolChoice(InnerBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    """`any` requires a call, and `tool` requires a call of the tool in `name`."""
    name: ToolName = ""
    disable_parallel_tool_use: bool = False
    """Allows at most one call in a reply."""

    @model_validator(mode="after")
    def _names_a_tool(self) -> "ToolChoice":
        if (self.type == "tool") != bool(self.name):
            raise ValueError("The type tool needs a name, and no other type takes one")
        return self


class ThinkingConfig(InnerBody):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    """`between_tools` is the same as `disabled`."""
    budget_tokens: Count | None = None
    """With `enabled`, the most tokens that the model may think for."""
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    """`omitted` moves the thinking into its block's signature. Otherwise it is sent in full."""

    @model_validator(mode="after")
    def _has_its_budget(self) -> "ThinkingConfig":
        if (self.type == "enabled") != (self.budget_tokens is not None):
            raise ValueError("The type enabled needs budget_tokens, and no other type takes it")
        return self

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")

    def unread(self) -> Iterator[str]:
        yield from super().unread()
        if self.display in ("updates", "titles"):
            yield "display"


class OutputFormat(InnerBody):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")
    """The JSON Schema that the reply must satisfy."""


class OutputConfig(InnerBody):
    format: OutputFormat | None = None
    """The constraint on the reply."""
    effort: Effort | None = None
    """How long a reasoning model thinks before it answers."""

    @model_validator(mode="after")
    def _loses_no_format(self) -> "OutputConfig":
        for name in islice(self.unread(), MOST_NAMES):
            if get_close_matches(name[:64].lower(), _FORMAT_NAMES, 1, 0.8):
                raise ValueError(
                    f"{name[:64]} is not a field here, so its constraint would be lost. "
                    "Give a schema as output_config.format.schema"
                )
        return self


class CountTokensBody(ReplyBody):
    """A request to /v1/messages, which needs no `max_tokens` when it is only counted."""

    main_fields = (
        *("model", "system", "tools", "tool_choice", "output_config", "thinking"),
        *("stop_sequences", "temperature", "stream"),
    )

    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    """The conversation so far. If the last message is the assistant's, the reply continues it."""
    system: Blocks = Field(default=[])
    """The system prompt, as a text or a list of text blocks."""
    tools: list[ToolDefinition] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    """The tools that the model may call."""
    tool_choice: ToolChoice = ToolChoice()
    """Whether the model may, must or mustn't call a tool, or which one it must call."""
    output_config: OutputConfig = OutputConfig()
    """Holds the reply's `format`, which is a JSON Schema, and a reasoning model's `effort`."""
    output_format: OutputFormat | None = None
    """The older spelling of `output_config.format`."""
    thinking: ThinkingConfig | None = None
    """Whether a reasoning model thinks, and for how long. The default is the model's own."""
    stop_sequences: list[StopString] = Field(default=[], max_length=MAX_STOPS, fail_fast=True)
    """Texts at which the reply ends."""
    container: Any = None
    """This isn't supported, since the server runs no code."""
    mcp_servers: Any = None
    """This isn't supported, since the server calls no tools. List them in `tools`."""
    compaction: Any = None
    """This isn't supported. Ask for a summary in a message."""
    thread: Any = None
    """This isn't supported. Send the whole conversation in `messages`."""

    @property
    def without_effect(self) -> list[str]:
        names = dict.fromkeys(_unread(self, ""))
        if self.stream_options:
            names["stream_options"] = None
        if self.output_config.effort and self.thinking and not self.thinking.is_on:
            names["output_config.effort"] = None
        return list(names)


class MessagesBody(CountTokensBody):
    max_tokens: Count
    """The most tokens that the reply may have, or fewer if the context has no room for them."""


def _unread(body: Body, path: str) -> Iterator[str]:
    """The paths, without their indexes, of whatever has no effect inside a body."""
    if isinstance(body, ContentBlock | ToolDefinition) and body.is_left_out:
        yield body.type
    elif isinstance(body, InnerBody):
        # A request may have a `cache_control` in every kind of place.
        names = islice(body.unread(), MOST_NAMES)
        yield from (name if name == "cache_control" else path + name for name in names)
    for name, value in vars(body).items():
        for inner in value if isinstance(value, list) else (value,):
            if isinstance(inner, InnerBody):
                yield from _unread(inner, f"{path}{name}.")
