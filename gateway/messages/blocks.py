"""The content blocks and the tools in a request to /v1/messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from endstop.gateway.protocol.field_types import Body, Texts, must_be
from endstop.gateway.protocol.tool_bodies import ToolName

# For each type of block: the fields that it needs, and the others that it reads.
_BLOCK_FIELDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "text": (("text",), ()),
    "image": (("source",), ()),
    "document": (("source",), ("title", "context")),
    "search_result": (("source", "title", "content"), ()),
    "thinking": (("thinking",), ("signature",)),
    "tool_use": (("id", "name", "input"), ()),
    "tool_result": (("tool_use_id",), ("content", "is_error", "status")),
    "tool_reference": (("tool_name",), ()),
    "tool_addition": (("tool",), ()),
    "tool_removal": (("tool",), ()),
}
# Only Anthropic's servers write or read these blocks, so they are left out of the prompt.
_LEFT_OUT = re.compile(
    r"redacted_thinking|fallback|mcp_tool_listing|[a-z_]{1,40}_tool_(use|result)"
)
_SOURCE_FIELDS = {"base64": "data", "text": "data", "url": "url", "content": "content"}
_SOURCES = (
    "a string in a search_result. In an image or a document it is an object with the type base64 "
    "(with data and media_type), url, text (with data) or content. This server stores no files"
)


class InnerBody(Body):
    """An object inside a request. It keeps unknown fields, so that a header can name them."""

    model_config = ConfigDict(extra="allow")

    def unread(self) -> Iterator[str]:
        """The names of this object's own fields that have no effect."""
        return iter(self.model_extra or ())


def _as_blocks(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("Input should be a string or a list of content blocks")
    return content


class ToolDefinition(InnerBody):
    type: str = Field(default="custom", pattern=r"^\w+$", max_length=64)
    """`custom`, for a tool that your code runs."""
    name: ToolName = ""
    description: str = ""
    """Tells the model what the tool is for."""
    input_schema: dict[str, Any] = Field(default={})
    """A JSON Schema for the input, which is always enforced."""
    input_examples: list[dict[str, Any]] = Field(default=[], fail_fast=True)
    """Inputs that are shown to the model after the description."""
    allowed_callers: Texts | None = None
    strict: bool = True
    """Every tool is strict, whatever this says."""
    eager_input_streaming: bool = True
    """A stream always sends the input as it is written."""

    @model_validator(mode="after")
    def _is_whole(self) -> "ToolDefinition":
        if self.type == "custom" and not {"name", "input_schema"} <= self.model_fields_set:
            raise ValueError("A tool needs a name and an input_schema")
        return self

    @property
    def is_left_out(self) -> bool:
        """A search for tools isn't needed, since the model is shown even the deferred ones."""
        return self.type.startswith("tool_search_tool_")

    def unread(self) -> Iterator[str]:
        yield from super().unread()
        if not self.eager_input_streaming:
            yield "eager_input_streaming"


class ToolChange(InnerBody):
    """The tool that a system message adds or removes."""

    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: ToolDefinition | None = None


class BlockSource(InnerBody):
    type: Literal["base64", "url", "text", "content"]
    data: str = ""
    media_type: str = Field(default="", pattern=r"^\w+/[\w.+-]+$", max_length=128)
    url: str = ""
    content: "Blocks" = Field(default=[])

    @model_validator(mode="after")
    def _is_whole(self) -> "BlockSource":
        needed = [_SOURCE_FIELDS[self.type], *["media_type"] * (self.type == "base64")]
        if not self.model_fields_set.issuperset(needed):
            raise ValueError(f"A source of type {self.type} needs {' and '.join(needed)}")
        return self


class ContentBlock(InnerBody):
    """A block's required fields depend on its type."""

    type: str
    text: str = ""
    source: Annotated[BlockSource | str, must_be(_SOURCES)] = ""
    """A search result's source is text. An image's or a document's is an object."""
    title: str = ""
    context: str = ""
    content: "Blocks" = Field(default=[])
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = Field(default="", min_length=1, max_length=1024)
    input: dict[str, Any] = Field(default={})
    tool_use_id: str = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"
    tool_name: str = ""
    tool: ToolChange | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_its_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(kind := fields.get("type"), str):
            return fields
        if _LEFT_OUT.fullmatch(kind):
            return {"type": kind}
        if kind not in _BLOCK_FIELDS:
            raise ValueError(
                f"A block of type {kind[:64]!r} isn't supported. "
                f"The types are {', '.join(_BLOCK_FIELDS)}"
            )
        if missing := [name for name in _BLOCK_FIELDS[kind][0] if fields.get(name) is None]:
            raise ValueError(f"A block of type {kind} needs {' and '.join(missing)}")
        if isinstance(citations := fields.get("citations"), dict) and citations.get("enabled"):
            raise ValueError(
                "citations aren't supported. For exact quotes and their spans, "
                "mark a schema's fields with x-quote"
            )
        if isinstance(fields.get("source"), dict) != (kind in ("image", "document")):
            raise ValueError(f"source should be {_SOURCES}")
        return fields

    @property
    def is_left_out(self) -> bool:
        return self.type not in _BLOCK_FIELDS

    def unread(self) -> Iterator[str]:
        needed, optional = _BLOCK_FIELDS.get(self.type, ((), ()))
        return iter(sorted(self.model_fields_set - {"type", *needed, *optional}))


_BlockList = Annotated[list[ContentBlock], Field(fail_fast=True)]
Blocks = Annotated[_BlockList, BeforeValidator(_as_blocks, json_schema_input_type=str | _BlockList)]

BlockSource.model_rebuild()
ContentBlock.model_rebuild()
