"""A chat request's messages."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)
from typing_extensions import TypedDict

from endstop.gateway.protocol.field_types import Body

MAX_MESSAGES = 10_000
# Clients spell a part's type in many ways: image, image_url, input_image, image_embeds.
_MEDIA = ("image", "audio", "video", "file")


def as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("Input should be a string or a list of text parts")
    return [
        {"type": "text", "text": part.get("refusal")}
        if isinstance(part, dict) and part.get("type") == "refusal"
        else part
        for part in content
    ]


def _refuse_media(kind: Any) -> Any:
    if isinstance(kind, str) and any(medium in kind for medium in _MEDIA):
        raise ValueError(
            "The worker serves text only. For images, audio, video and files, "
            "run `endstop sidecar` in front of a server that reads them"
        )
    return kind


class TextPart(TypedDict):
    type: Annotated[Literal["text"], BeforeValidator(_refuse_media)]
    text: str


Parts = Annotated[list[TextPart], Field(fail_fast=True)]


class PastFunctionCall(Body):
    name: str = Field(min_length=1, max_length=1024)
    arguments: str = ""


class PastCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: PastFunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Parts, BeforeValidator(as_parts, json_schema_input_type=str | Parts)] = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[PastCall], Field(max_length=1024, fail_fast=True)] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("Only an assistant message can have tool_calls")
        return self

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self.content if part["type"] == "text")

    @property
    def shown(self) -> Any:
        """The content for the prompt: text, or the parts if a sidecar has accepted other kinds."""
        return self.text if all(part["type"] == "text" for part in self.content) else self.content


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
