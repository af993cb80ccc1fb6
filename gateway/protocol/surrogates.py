"""Lone surrogates: what is left of an emoji when a client cuts a string in UTF-16.

In ordinary text, a lone surrogate becomes U+FFFD. In a constraint or a stop it is refused, since no
reply can hold one, and U+FFFD would change what the reply must match.
"""

import re
from typing import Any, Literal

from endstop.gateway.protocol.request_bodies import ConstraintBody

Content = Literal["text", "request", "input", "questions", "row", "constraint", "names", "exact"]
"""What a JSON value holds. `names` is a schema's map from a property's name to its schema."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPE = re.compile(
    r"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(?P<lone>\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)
_CONSTRAINTS = (
    *ConstraintBody.model_fields.keys() - {"model"},
    *("tools", "tool_choice", "text", "output_config", "output_format"),
)
_PROSE = ("description", "title", "$comment", "default", "examples", "example", "name", "source")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def _all(keys: tuple[str, ...], content: Content) -> dict[str, Content]:
    return dict.fromkeys(keys, content)


# For each kind of object: the content under particular keys, and the content under any other key.
_INSIDE: dict[Content, tuple[dict[str, Content], Content]] = {
    "text": ({}, "text"),
    "row": ({"body": "request"}, "text"),
    "request": (
        _all(_CONSTRAINTS, "constraint")
        | _all(("stop", "stop_sequences", "bad_words", "examples", "cache_salt"), "exact")
        | _all(("input",), "input")
        | _all(("questions",), "questions"),
        "text",
    ),
    "questions": (
        _all(("choices", "levels"), "questions") | _all(("value", "label"), "exact"),
        "text",
    ),
    "input": ({"tools": "constraint"}, "text"),
    "constraint": (
        _all(_PROSE, "text")
        | _all(_MAPS, "names")
        | _all(("enum", "const", "dependentRequired"), "exact"),
        "constraint",
    ),
    "names": ({}, "constraint"),
    "exact": ({}, "exact"),
}


class LoneSurrogateError(Exception):
    def __init__(self) -> None:
        self.path = ""
        """The path from the root to the surrogate, such as `.stop[0]`."""


def replace_surrogates(value: Any, content: Content) -> Any:
    if isinstance(value, str):
        if content in ("constraint", "names", "exact") and _SURROGATE.search(value):
            raise LoneSurrogateError
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [_at(f"[{index}]", item, content) for index, item in enumerate(value)]
    if isinstance(value, dict):
        special, other = _INSIDE[content]
        return {
            replace_surrogates(key, content): _at(f".{key}", item, special.get(key, other))
            for key, item in value.items()
        }
    return value


def _at(step: str, value: Any, content: Content) -> Any:
    try:
        return replace_surrogates(value, content)
    except LoneSurrogateError as error:
        error.path = replace_surrogates(step, "text") + error.path
        raise


def replace_surrogate_escapes(text: str) -> str:
    """Replaces the escapes of lone surrogates, in text that a library may parse as JSON."""
    return _ESCAPE.sub(lambda escape: r"\ufffd" if escape["lone"] else escape[0], text)
