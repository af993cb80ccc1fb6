"""How each model family writes a tool call's arguments. Grammars and the parser both use this."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class Mark(NamedTuple):
    """A fixed piece of a tool call: its usual text, and a regex for each form a model may write."""

    text: str
    pattern: str


def exactly(text: str) -> Mark:
    return Mark(text, re.escape(text))


@dataclass(frozen=True)
class JsonStyle:
    """The arguments are a JSON object."""


@dataclass(frozen=True)
class TaggedStyle:
    """Each argument has a tag. A string is written as it is, and any other value as JSON.

    A value ends at the first `after_value` that a "<" follows, so it may hold any other text.
    """

    before_key: str
    before_value: Mark
    after_value: Mark
    end: str


@dataclass(frozen=True)
class BareKeyStyle:
    """The arguments are like JSON, but with no whitespace, no escapes and no quotes around keys.

    A string ends at the first `quote` that one of `AFTER_STRING` follows.
    """

    quote: str


AFTER_STRING = ",]}"
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
"""Outside JSON, chat templates write these as Python does, so models do too."""

ArgumentStyle = JsonStyle | TaggedStyle | BareKeyStyle


def _glm(gap: str) -> TaggedStyle:
    return TaggedStyle(
        "<arg_key>",
        Mark(f"</arg_key>{gap}<arg_value>", r"</arg_key>\n?<arg_value>"),
        Mark(f"</arg_value>{gap}", r"</arg_value>\n?"),
        "</tool_call>",
    )


ARGUMENT_STYLES: dict[str, ArgumentStyle] = {
    "json": JsonStyle(),
    "qwen_xml": TaggedStyle(
        "<parameter=", exactly(">\n"), exactly("\n</parameter>\n"), "</function>"
    ),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "gemma": BareKeyStyle('<|"|>'),
}

ValueTypes = tuple[tuple[str | None, tuple[str, ...]], ...]
"""The types that each key allows, which a tagged value doesn't show. None is any unlisted key.

A type is "string", "integer", "number", "array" or "object", or the JSON text of a constant.
"""
