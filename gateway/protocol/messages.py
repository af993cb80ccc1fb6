"""A chat request's messages."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from pydantic import BeforeValidator, Field, TypeAdapter, WrapValidator, model_validator
from typing_extensions import TypedDict

from endstop.gateway.protocol.field_types import Body
from endstop.gateway.protocol.image_parts import (
    IMAGE_TYPES,
    FilePart,
    ImageFile,
    ImagePart,
    NamedImagePart,
    as_image_part,
)

MAX_MESSAGES = 10_000
# Clients spell a part's type in many ways: audio_url, input_audio, input_file, image_embeds.
_MEDIA = ("image", "audio", "video", "file")
# How clients send reasoning back: the types of its parts, the keys that hold a part's text, and
# the fields of a message.
_THOUGHT_TYPES = (
    *("thinking", "think", "redacted_thinking", "redacted-reasoning"),
    *("reasoning", "reasoning_text", "reasoning_content", "summary_text"),
)
_THOUGHT_KEYS = (
    "thinking",
    "think",
    "reasoning",
    "reasoning_content",
    "text",
    "content",
    "summary",
)
_THOUGHT_FIELDS = ("thinking", "reasoning_text", "thinking_blocks", "reasoning_details")
_THOUGHT_DEPTH = 4


def as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("Input should be a string or a list of parts")
    return [_as_text_part(part) for part in content]


def _as_text_part(part: Any) -> Any:
    """Converts a part that is text under another type. Any other part is left as it is."""
    if not isinstance(part, dict):
        return part
    if part.get("type") in ("refusal", "input_text", "output_text"):
        key = "refusal" if part["type"] == "refusal" else "text"
        return {"type": "text", "text": part.get(key)}
    return {"type": "text", "text": _thought(part)} if _is_thought(part) else part


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _THOUGHT_TYPES


def _thought(value: Any, depth: int = 0) -> str:
    """The text in any client's shape of reasoning. A redacted or encrypted thought has none."""
    if depth > _THOUGHT_DEPTH or not isinstance(value, str | list | dict | None):
        raise ValueError("Reasoning should be text, or parts that hold text")
    if isinstance(value, list):
        return "\n".join(filter(None, (_thought(each, depth + 1) for each in value)))
    if isinstance(value, dict):
        return _thought(next(filter(None, map(value.get, _THOUGHT_KEYS)), None), depth + 1)
    return value or ""


def _refuse_media(kind: Any) -> Any:
    if isinstance(kind, str) and any(medium in kind for medium in _MEDIA):
        raise ValueError(
            "The worker reads only text and images. For audio, video, files and embeddings, "
            "run `endstop sidecar` in front of a server that reads them"
        )
    return kind


class TextPart(TypedDict):
    type: Annotated[Literal["text"], BeforeValidator(_refuse_media)]
    text: str


_TEXT, _IMAGE = TypeAdapter(TextPart), TypeAdapter(ImagePart)


def _read_part(part: Any, _: Any) -> TextPart | ImagePart:
    """Unlike a union, this gives one error, and its path is the request's own."""
    # vLLM lets an image leave out its type.
    if isinstance(part, dict) and part.get("type", "image_url" in part and "image") in IMAGE_TYPES:
        return _IMAGE.validate_python(as_image_part(part), strict=True)
    return _TEXT.validate_python(part, strict=True)


if TYPE_CHECKING:
    Part = TextPart | ImagePart | NamedImagePart | FilePart
else:
    Part = Annotated[TextPart | ImagePart, WrapValidator(_read_part)]
Parts = Annotated[list[Part], Field(fail_fast=True)]


class PastFunctionCall(Body):
    name: str = Field(min_length=1, max_length=1024)
    arguments: str = ""


class PastCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: PastFunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    """Who speaks. `developer` is the same as `system`."""
    content: Annotated[Parts, BeforeValidator(as_parts, json_schema_input_type=str | Parts)] = []
    """A text, or a list of parts. Only an assistant's message may leave it out."""
    name: str | None = None
    """The speaker's name, which is passed to the chat template."""
    reasoning_content: str | None = None
    """The reasoning that came before an assistant's message."""
    reasoning: str | None = None
    """Another name for `reasoning_content`."""
    tool_calls: Annotated[list[PastCall], Field(max_length=1024, fail_fast=True)] = []
    """The calls that an assistant's message made."""
    tool_call_id: str = ""
    """In a tool's message, the id of the call that it answers."""

    @model_validator(mode="before")
    @classmethod
    def _gather_reasoning(cls, fields: Any) -> Any:
        """Some clients send the same reasoning in several shapes. The first with text is used."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        shapes = [fields.get(name) for name in _THOUGHT_FIELDS]
        if isinstance(parts := fields.get("content"), list):
            shapes.insert(0, [part for part in parts if _is_thought(part)])
            fields = fields | {"content": [part for part in parts if not _is_thought(part)]}
        if fields.get("reasoning_content") or fields.get("reasoning") or not any(shapes):
            return fields
        return fields | {"reasoning_content": next(filter(None, map(_thought, shapes)), None)}

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("Only an assistant message can have tool_calls")
        return self

    @model_validator(mode="after")
    def _may_have_its_parts(self) -> "Message":
        if self.role not in ("user", "tool") and not isinstance(self.shown, str):
            raise ValueError("Only a user's or a tool's message can have an image")
        return self

    @property
    def images(self) -> list[ImageFile]:
        """The images that have been read. A sidecar reads none, and its parts may be anything."""
        files = (part.get("file") for part in self.content)
        return [file for file in files if isinstance(file, ImageFile)]

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self.content if part["type"] == "text")

    @property
    def shown(self) -> Any:
        """The content for the prompt: text, or the parts if any is of another kind."""
        return self.text if all(part["type"] == "text" for part in self.content) else self.content


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


def name_images(messages: Sequence[Message], params: Iterable[str]) -> None:
    """Errors then name each image by its entry in `params`, and not by its place in the chat."""
    names = iter(params)
    for content in (message.content for message in messages):
        for at, part in enumerate(content):
            if part["type"] == "image_url":
                content[at] = cast(NamedImagePart, {**part, "param": next(names)})
