"""Reads vllm_flags.toml, which lists vLLM's flags that aren't settings of Endstop."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from endstop.config.base import as_switch
from endstop.gateway.option_types import from_json, none_if_unset

Arity = Literal["switch", "value", "list"]


@dataclass(frozen=True)
class Alias:
    arity: Arity
    name: str


@dataclass(frozen=True)
class NoOpFlag:
    """A flag that is accepted and logged at a harmless value, and is refused at any other."""

    arity: Arity
    accepted: bool | str | dict[str, str] | None = None
    """The harmless values, as vllm_flags.toml writes them. None accepts every value."""
    lacking: str = ""
    """The unsupported feature that any other value asks for."""

    def harmless(self, value: Any, given: Mapping[str, Any]) -> bool:
        match self.accepted:
            case bool(position):
                return as_switch(value) is position
            case str(words):
                word = str(value).strip().lower().removesuffix(".0")
                return none_if_unset(word) in (None, *words.split())
            case {"test": "no_image_options"}:
                options = from_json(value)
                return isinstance(options, Mapping) and not options.get("image")
            case {"test": "same_revision"}:
                revision = None if given.get("tokenizer") else given.get("revision")
                return bool(value == (revision or "main"))
        return self.accepted is None


_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))

FLAGS: dict[str, NoOpFlag | Alias] = {}
for _arity, _aliases in _TABLES["aliases"].items():
    FLAGS |= {name: Alias(_arity, target) for name, target in _aliases.items()}
for _topic in _TABLES["ignored"].values():
    FLAGS |= {name: NoOpFlag(arity) for arity in _topic for name in _topic[arity].split()}
for _feature, _flags in _TABLES["unsupported"].items():
    FLAGS |= {
        name: NoOpFlag("switch" if isinstance(accepted, bool) else "value", accepted, _feature)
        for name, accepted in _flags.items()
    }

STRUCTURED_OUTPUTS = "structured_outputs_config"
STRUCTURED_OUTPUTS_KEYS: dict[str, str] = _TABLES["structured_outputs_keys"]
BACKEND_OPTIONS: dict[str, str] = _TABLES["backend_options"]
SHORT: dict[str, str] = _TABLES["short"]
_SHARED_NAMES: dict[str, str] = _TABLES["shared_names"]


def asks_for_nothing(name: str, value: Any) -> bool:
    """Whether this is a harmless value of vLLM's flag of that name."""
    return isinstance(row := FLAGS.get(name), NoOpFlag) and row.harmless(value, {})


def is_vllms_value(name: str, value: Any) -> bool:
    """Whether the value of a flag that is also our setting means what it does in vLLM."""
    is_their_word = value in _SHARED_NAMES[name].split() and not os.path.isdir(value)
    return is_their_word or asks_for_nothing(name, value)
