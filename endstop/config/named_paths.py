"""What the settings that list NAME=PATH pairs have in common."""

import re
from collections.abc import Callable, Mapping
from os import PathLike, fspath
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from endstop.gateway.option_types import from_json


def _text(path: Any) -> Any:
    return fspath(path) if isinstance(path, PathLike) else path


Name = Annotated[str, Field(min_length=1)]
PathText = Annotated[str, Field(min_length=1), BeforeValidator(_text)]


def split_pairs(value: Any) -> Any:
    """Makes a list from a variable's text, or from a mapping of names to paths."""
    if isinstance(value, str):
        value = from_json(value)
    if isinstance(value, str):
        # A path may hold commas and spaces, so they separate pairs only before NAME=.
        return re.split(r"[,\s]+(?=[^,\s=]+=)", value.strip())
    if isinstance(value, Mapping):
        pairs = [{"name": name, "path": path} for name, path in value.items()]
        return [value] if {"name", "path"} <= value.keys() else pairs
    return value


def distinct(plural: str) -> Callable[[Any], Any]:
    """Returns a validator that refuses two pairs with one name."""

    def check(pairs: Any) -> Any:
        names = [each.name for each in pairs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two {plural} are named {twice[0]}")
        return pairs

    return check
