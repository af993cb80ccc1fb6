"""The value of --lora-modules, in each of its spellings."""

import re
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from endstop.gateway.option_types import from_json

_USAGE = 'Give each as NAME=PATH, or as {"name": NAME, "path": PATH}'


def _text(path: Any) -> Any:
    return fspath(path) if isinstance(path, PathLike) else path


class LoraModule(BaseModel, frozen=True, extra="forbid"):
    name: Annotated[str, Field(min_length=1)]
    path: Annotated[str, Field(min_length=1), BeforeValidator(_text)]
    """A folder, or a name on the hub."""
    base_model_name: str | None = None
    """The adapter's `parent` in /v1/models, in place of the first served name."""


def _one(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        if isinstance(module := from_json(value), dict):
            return module
    elif "=" in value:
        return dict(zip(("name", "path"), value.split("=", 1), strict=True))
    raise ValueError(_USAGE)


def _several(value: Any) -> Any:
    if isinstance(value, str):
        value = from_json(value)
    if isinstance(value, str):
        # A path may hold commas and spaces, so they separate adapters only before NAME=.
        return re.split(r"[,\s]+(?=[^,\s=]+=)", value.strip())
    if isinstance(value, Mapping):
        pairs = [{"name": name, "path": path} for name, path in value.items()]
        return [value] if {"name", "path"} <= value.keys() else pairs
    return value


def _distinct(modules: tuple[LoraModule, ...]) -> tuple[LoraModule, ...]:
    names = [module.name for module in modules]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two adapters are named {twice[0]}")
    return modules


LoraModules = Annotated[
    tuple[Annotated[LoraModule, BeforeValidator(_one)], ...],
    BeforeValidator(_several),
    AfterValidator(_distinct),
]
