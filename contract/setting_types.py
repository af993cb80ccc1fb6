"""The annotations with which a package declares a setting on a field of its options class.

From `max_queue: Annotated[Count, Section.ENGINE] = 1024`, endstop/config makes a flag, a variable
and a key of the config file. The field's docstring is the help text.

Pydantic calls the hooks below when it reads the settings. They return its core schemas, which are
plain dictionaries, so a package needs only the standard library to declare its options.
"""

import re
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Annotated, Any


class Section(StrEnum):
    """Makes an option a setting, under this heading in --help. Commands take whole sections."""

    SERVER = "Server"
    MODEL = "Model"
    ENGINE = "Engine"
    PROMPTS = "Names and prompts"
    TEMPLATE = "Chat template"
    REQUESTS = "Requests"
    CONSTRAINTS = "Constraint defaults, which a request overrides"
    GRAMMAR_LIMITS = "Limits on a constraint"
    GRAMMAR_CACHE = "Grammar cache"
    STORE = "Stored responses"


class InRange:
    """Bounds a number, with the keywords of Pydantic's `Field`, such as `gt` and `le`."""

    def __init__(self, **limits: float) -> None:
        self._limits = limits

    def __get_pydantic_core_schema__(self, kind: Any, schema_of: Any) -> Any:
        return schema_of(kind) | self._limits


class LimitedTo:
    """Limits an optional string to these names."""

    def __init__(self, *names: str) -> None:
        self._names = list(names)

    def __get_pydantic_core_schema__(self, kind: Any, schema_of: Any) -> Any:
        return {"type": "nullable", "schema": {"type": "literal", "expected": self._names}}


class ParsedBy:
    """Converts what the user gave before its type is checked, as Pydantic's `BeforeValidator`."""

    def __init__(self, parse: Callable[[Any], Any]) -> None:
        self._function = {"type": "no-info", "function": parse}

    def __get_pydantic_core_schema__(self, kind: Any, schema_of: Any) -> Any:
        return {"type": "function-before", "function": self._function, "schema": schema_of(kind)}


def synonyms(names: Mapping[str, str | None]) -> ParsedBy:
    return ParsedBy(lambda value: names.get(str(value), value))


def _parse_size(value: Any) -> Any:
    """As in vLLM, 8k is 8,000 and 8K is 8,192. 8kB is 8,000 and 8KiB is 8,192."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(i?b)?", str(value), re.IGNORECASE)
    if match is None:
        return value
    number, prefix, unit = match.groups()
    binary = len(unit) == 2 if unit else prefix.isupper()
    return round(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))


Count = Annotated[int, InRange(gt=0), ParsedBy(_parse_size)]
Seconds = Annotated[float, InRange(gt=0, allow_inf_nan=False)]
