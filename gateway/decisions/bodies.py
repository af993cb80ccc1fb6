"""The request body of /v1/decisions, in the shape of the OpenAI SDK's `decisions.create`."""

import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from endstop.gateway.protocol.field_types import Body, Fraction, must_be
from endstop.gateway.protocol.image_parts import Detail
from endstop.gateway.protocol.messages import MAX_MESSAGES
from endstop.gateway.protocol.request_bodies import ModelBody
from endstop.gateway.responses.bodies import MEDIA_FIELDS, NEEDED_FIELDS, text_as

MAX_QUESTIONS = 400
MAX_OPTIONS = 255


class EvidencePart(Body):
    type: Literal["input_text", "output_text", "refusal", "input_json", "input_image"]
    text: str | None = None
    refusal: str | None = None
    data: Annotated[dict[str, Any] | list[Any] | None, must_be("an object or a list")] = None
    image_url: str | None = None
    """A data: URL, or an address on a host in --allowed-media-domains."""
    detail: Detail | None = None
    """`low` has no effect, since the model's image processor picks the size."""
    prompt_cache_breakpoint: Any = None
    """This has no effect, since every prefix is cached."""

    @field_validator("type", mode="before")
    @classmethod
    def _is_readable(cls, kind: Any) -> Any:
        if isinstance(kind, str) and kind in MEDIA_FIELDS and kind != "input_image":
            raise ValueError(f"The worker reads only text and images, so it can't read an {kind}")
        return kind

    @model_validator(mode="after")
    def _has_content(self) -> "EvidencePart":
        if getattr(self, self._field) is None:
            raise ValueError(f"A part of type {self.type} needs {self._field}")
        return self

    @property
    def _field(self) -> str:
        names = {"refusal": "refusal", "input_json": "data", "input_image": "image_url"}
        return names.get(self.type, "text")

    @property
    def is_image(self) -> bool:
        return self.type == "input_image"

    @property
    def shown(self) -> str:
        content = getattr(self, self._field)
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


EvidenceParts = Annotated[
    list[EvidencePart],
    Field(fail_fast=True),
    text_as(lambda text: {"type": "input_text", "text": text}),
]


def text_of(parts: list[EvidencePart]) -> str:
    return "\n".join(part.shown for part in parts)


class EvidenceItem(Body):
    """A message, a tool's call or its output. The required fields depend on the type."""

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: EvidenceParts | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: EvidenceParts | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "EvidenceItem":
        for name in NEEDED_FIELDS[self.type]:
            if getattr(self, name) is None:
                raise ValueError(f"A {self.type} needs {name}")
        return self


class _Closed(Body):
    """A misspelt field in a question would change its answer unseen, so none is let through."""

    model_config = ConfigDict(extra="forbid")


class ChoiceOption(_Closed):
    value: Annotated[str | bool, must_be("a string or a boolean")]
    description: str = ""


class ScoreLevel(_Closed):
    label: str
    description: str = ""


_Options = Field(min_length=2, max_length=MAX_OPTIONS, fail_fast=True)


class Question(_Closed):
    type: Literal["predicate", "choice", "score"]
    instructions: EvidenceParts
    """The question, or for a predicate a statement that may be true."""
    name: str | None = None
    """The answer repeats this. The model doesn't see it."""
    choices: Annotated[list[ChoiceOption], _Options] = Field(default=[])
    """The options of a choice, in any order."""
    levels: Annotated[list[ScoreLevel], _Options] = Field(default=[])
    """The levels of a score, from the lowest to the highest."""

    @field_validator("instructions")
    @classmethod
    def _is_text(cls, parts: list[EvidencePart]) -> list[EvidencePart]:
        if any(part.is_image for part in parts):
            raise ValueError("A question is text. Put the image in input, for all the questions")
        return parts

    @model_validator(mode="after")
    def _has_its_options(self) -> "Question":
        for kind, name in (("choice", "choices"), ("score", "levels")):
            if (self.type == kind) != bool(getattr(self, name)):
                raise ValueError(
                    f"A {self.type} {'needs' if self.type == kind else 'has no'} {name}"
                )
        seen = set[str | bool]()
        for value, _ in self.options:
            if value in seen:
                raise ValueError(f"The option {value!r:.100} is given twice")
            seen.add(value)
        return self

    @property
    def options(self) -> list[tuple[str | bool, str]]:
        """The value and the description of each choice or level."""
        choices = [(each.value, each.description) for each in self.choices]
        return choices or [(each.label, each.description) for each in self.levels]


class DecisionsBody(ModelBody):
    main_fields = ("model", "prior_weight")

    input: Annotated[
        list[EvidenceItem],
        Field(min_length=1, max_length=MAX_MESSAGES - 1, fail_fast=True),
        text_as(lambda text: {"role": "user", "content": text}),
    ]
    """What the questions are about: a text, or messages, calls and outputs, images included."""
    questions: Annotated[
        list[Question], Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    ]
    """Each is answered as if it were the only one."""
    prior_weight: Fraction | None = None
    """How much of each option's logprob for a blank input is subtracted. 0 corrects nothing."""
    prompt_cache_key: str = Field(default="", max_length=1024)
    """Requests share cached prompts only if they have the same API key and the same cache key."""
    cache_salt: str = Field(default="", max_length=1024)
    """vLLM's name for `prompt_cache_key`. If both are given, both count."""
    stream: Annotated[Literal[False], must_be("false, since decisions aren't streamed")] = False
    """Decisions come whole, so true is refused."""

    @property
    def without_effect(self) -> list[str]:
        contents = (item.content or item.output or () for item in self.input)
        parts = [part for content in contents for part in content]
        marked = any(part.prompt_cache_breakpoint for part in parts)
        is_low = any(part.detail == "low" for part in parts)
        return ["prompt_cache_breakpoint"] * marked + ["detail"] * is_low
