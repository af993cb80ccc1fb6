"""The request body of /v1/responses, which also accepts a chat request's extra fields."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from endstop.gateway.protocol.field_types import Body, Count, JsonDocument, Positive, Texts, must_be
from endstop.gateway.protocol.request_bodies import Effort, ReplyBody
from endstop.gateway.protocol.tool_bodies import MAX_TOOLS, ToolName
from endstop.gateway.responses.client_tools import CLIENT_TOOLS, as_function_item


def text_as(listed: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: [listed(value)] if isinstance(value, str) else value)


# A media part needs one of the fields that are listed for its type. Any other part needs text.
MEDIA_FIELDS = {
    "input_image": ("image_url", "file_id"),
    "input_audio": ("input_audio",),
    "input_video": ("video_url",),
    "input_file": ("file_data", "file_id", "file_url"),
}


class Part(Body):
    type: Literal[
        "input_text",
        "output_text",
        "reasoning_text",
        "summary_text",
        "thinking",
        "text",
        "refusal",
        "input_image",
        "input_audio",
        "input_video",
        "input_file",
    ]
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    image_url: str = ""
    """A data: URL, or an address on a host in --allowed-media-domains."""
    detail: str = "auto"
    """`low` has no effect, since the model's image processor picks the size."""
    input_audio: dict[str, Any] = Field(default={})
    video_url: str = ""
    filename: str = ""
    file_data: str = ""
    file_id: str = ""
    file_url: str = ""

    @model_validator(mode="after")
    def _has_content(self) -> "Part":
        text = self.type if self.type in ("refusal", "thinking") else "text"
        needed = MEDIA_FIELDS.get(self.type, (text,))
        if self.model_fields_set.isdisjoint(needed):
            raise ValueError(f"A part of type {self.type} needs {' or '.join(needed)}")
        return self


ItemParts = Annotated[
    list[Part], Field(fail_fast=True), text_as(lambda text: {"type": "input_text", "text": text})
]


_OWN_TOOLS = ("function", "custom", "namespace")


class Skill(Body):
    name: str
    description: str
    path: str


class Environment(Body):
    """Where a shell runs."""

    type: Literal["local"]
    skills: list[Skill] = Field(default=[], fail_fast=True)


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""

    @model_validator(mode="after")
    def _is_whole(self) -> "CustomFormat":
        if (self.type == "grammar") != bool(self.syntax and self.definition):
            raise ValueError("A grammar needs syntax and definition, and text takes neither")
        return self


class ToolSpec(Body):
    """A function, a custom tool, a namespace of them, or one of OpenAI's built-in tools."""

    type: str = Field(pattern=r"^\w+$", max_length=64)
    name: ToolName = ""
    description: str = ""
    parameters: dict[str, Any] = Field(default={})
    strict: bool | None = None
    format: CustomFormat = CustomFormat()
    tools: list["ToolSpec"] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    namespace: str | None = None
    """Used in `tool_choice`."""
    environment: Environment | None = None
    """Used by `shell`."""
    execution: Literal["client", "server"] | None = None
    """Who runs a built-in tool, where its type doesn't say."""
    allowed_callers: Texts | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_the_type_if_hosted(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or (kind := fields.get("type")) is None:
            return fields
        if kind in _OWN_TOOLS and fields.get("name") is None:
            raise ValueError("A tool needs a name, beside its type")
        # A misspelt type mustn't make a function vanish.
        if kind not in (*_OWN_TOOLS, "mcp") and fields.get("name"):
            raise ValueError(f"The type of a tool with a name is one of {', '.join(_OWN_TOOLS)}")
        place = fields.get("environment") if kind == "shell" else None
        if isinstance(place, dict) and str(place.get("type")).startswith("container"):
            return {"type": kind, "execution": "server"}
        return fields if kind in (*_OWN_TOOLS, *CLIENT_TOOLS) else {"type": kind}

    @property
    def is_hosted(self) -> bool:
        """Whether OpenAI's servers would run the tool, or it needs a vision model."""
        if self.type in CLIENT_TOOLS:
            default = "server" if self.type == "tool_search" else "client"
            return (self.execution or default) == "server"
        return self.type not in _OWN_TOOLS


NEEDED_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("output",),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "reasoning": (),
    "additional_tools": ("tools",),
    "item_reference": ("id",),
}
"""The required fields of each type of item."""
_HOSTED_ITEM = re.compile(r"\w{1,40}_(call|output)|mcp_\w{1,40}")


class Item(Body):
    """An item of `input`. Its required fields depend on its type.

    A hosted tool's call or output is left out. If the client runs the built-in tool, its call or
    output is read as a function's.
    """

    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: ItemParts | None = None
    summary: ItemParts | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: ItemParts | None = None
    tools: Annotated[list[ToolSpec], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    """Tools that the item adds to those of the request."""

    @model_validator(mode="before")
    @classmethod
    def _read_built_in_tools(cls, fields: Any) -> Any:
        kind = str(fields.get("type")) if isinstance(fields, dict) else ""
        if kind in NEEDED_FIELDS or not _HOSTED_ITEM.fullmatch(kind):
            return fields
        return as_function_item(kind, fields) or {"type": kind}

    @field_validator("type")
    @classmethod
    def _is_known(cls, kind: str) -> str:
        if kind not in NEEDED_FIELDS and not _HOSTED_ITEM.fullmatch(kind):
            raise ValueError(f"Input should be one of {', '.join(NEEDED_FIELDS)}")
        return kind

    @property
    def is_hosted(self) -> bool:
        return self.type not in NEEDED_FIELDS

    @property
    def speaker(self) -> str:
        """The role of the chat message that the item belongs to."""
        if self.type.endswith("_output"):
            return "tool"
        return self.role if self.type == "message" and self.role else "assistant"

    @property
    def image_paths(self) -> list[str]:
        """Where the item has each image that reaches the chat."""
        name = "content" if self.type == "message" else "output"
        parts = getattr(self, name) if self.speaker != "assistant" and not self.is_hosted else None
        return [
            f"{name}[{at}]" for at, part in enumerate(parts or ()) if part.type == "input_image"
        ]

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}


class AllowedToolList(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[ToolSpec], Field(max_length=MAX_TOOLS, fail_fast=True)]


class ReasoningOptions(Body):
    effort: Effort | None = None
    """How long a reasoning model thinks before it answers."""
    summary: str | None = None
    """Ignored: reasoning is sent in full."""


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    """`json_schema` for a schema, `json_object` for any object, or `text` for no constraint."""
    name: str | None = None
    schema_: JsonDocument | None = Field(default=None, alias="schema")
    """The JSON Schema that the reply must satisfy."""
    strict: bool | None = None


class TextOptions(Body):
    format: Format = Format()
    """The constraint on the reply."""
    verbosity: Literal["low", "medium", "high"] = "medium"
    """This has no effect."""


class ResponsesBody(ReplyBody):
    main_fields = (
        *("model", "instructions", "text", "max_output_tokens", "temperature", "stream"),
        *("tools", "tool_choice", "reasoning", "previous_response_id"),
    )

    input: Annotated[
        list[Item],
        Field(min_length=1, fail_fast=True),
        text_as(lambda text: {"role": "user", "content": text}),
    ]
    """A user's text, or the conversation so far as a list of messages, calls and outputs."""
    instructions: str | None = None
    """A system message, which comes before `input`."""
    max_output_tokens: Positive | None = None
    """The most tokens that the reply may have. A reply that reaches it is `incomplete`."""
    text: TextOptions = TextOptions()
    """Holds the reply's `format`, such as a JSON Schema."""
    tools: list[ToolSpec] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    """The tools that the model may call."""
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | AllowedToolList | ToolSpec,
        Field(union_mode="left_to_right"),
        must_be('"none", "auto", "required", a named tool or allowed_tools'),
    ] = "auto"
    """Whether the model may, must or mustn't call a tool, or which one it must call."""
    parallel_tool_calls: bool = True
    """Allows several calls in one reply."""
    include: list[str] = Field(default=[], fail_fast=True)
    """Extra output to return. `message.output_text.logprobs` gives log probabilities."""
    top_logprobs: Count = 0
    """Returns each token's log probability, with this many alternatives."""
    metadata: Annotated[
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
        Field(max_length=16, fail_fast=True),
        must_be("up to 16 strings of up to 512 characters, under keys of up to 64"),
    ] = Field(default={})
    """Up to 16 strings of your own, which the response repeats."""
    reasoning: ReasoningOptions = ReasoningOptions()
    """Holds the `effort` of a reasoning model."""
    truncation: Literal["disabled", "auto"] = "disabled"
    """`auto` drops the oldest exchanges until the rest fit the context."""
    store: bool = True
    """Keeps the response for later requests, if the server has `--store-responses`."""
    background: bool = False
    """This isn't supported, so true is refused."""
    previous_response_id: str | None = None
    """Continues the conversation of a stored response."""
    conversation: Any = None
    """This isn't supported. Use `previous_response_id`, or send the whole `input`."""
    prompt: Any = None
    """OpenAI's stored prompts aren't supported. Use `input` and `instructions`."""

    @property
    def without_effect(self) -> list[str]:
        parts: list[ToolSpec | Item] = [*self.tools, *self.input]
        return [
            *dict.fromkeys(part.type for part in parts if part.is_hosted),
            *["reasoning.summary"] * bool(self.reasoning.summary),
            *["text.verbosity"] * (self.text.verbosity != "medium"),
        ]
