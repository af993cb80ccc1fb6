"""Reads a user's flags, by our names or vLLM's, into settings. All mistakes are reported at once.

Flags override a --config file, which overrides variables.
"""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import ValidationError

from endstop.config import vllm_flags
from endstop.config.base import Settings, as_switch, cause_of, flag, is_json, variable
from endstop.config.config_file import read_config_file
from endstop.config.media_limits import UNSUPPORTED
from endstop.config.settings import WorkerSettings
from endstop.config.vllm_flags import STRUCTURED_OUTPUTS, Alias, NoOpFlag
from endstop.contract.errors import StartupError, Unservable
from endstop.gateway.option_types import from_json

log = logging.getLogger("endstop")

S = TypeVar("S", bound=Settings)

CONFIG = "config"
STRAY = "<stray>"
"""This name stands for the words on a command line that belong to no flag."""

# An unknown value of these settings is reported as an unsupported feature, and not as a typo.
_FEATURE_SETTINGS = (
    *("tool_call_parser", "reasoning_parser", "tokenizer_mode"),
    *("load_format", "quantization", "kv_cache_dtype", "device"),
)


@dataclass(frozen=True)
class LoadedSettings(Generic[S]):
    settings: S
    no_effect: tuple[str, ...]

    def log_no_effect(self) -> None:
        if self.no_effect:
            log.warning("These flags have no effect here: %s", ", ".join(self.no_effect))


class _Given(NamedTuple):
    value: Any
    spelling: str
    """The flag or variable as an error message should name it."""


def vllm_flags_of(kind: type[Settings]) -> dict[str, NoOpFlag | Alias]:
    """A command that runs no model takes only vLLM's aliases for its own settings."""
    return {
        name: row
        for name, row in vllm_flags.FLAGS.items()
        if issubclass(kind, WorkerSettings)
        or (isinstance(row, Alias) and row.name in kind.model_fields)
    }


def read_settings(
    kind: type[S],
    given: Mapping[str, Any],
    unknown: str = "unknown flag {flag}",
    without: Collection[str] = (),
) -> LoadedSettings[S]:
    """`unknown` is the error's template for an unknown name. Names in `without` are unknown."""
    reader = _Reader(kind, unknown, without)
    values = reader.merged({name: value for name, value in given.items() if name != STRAY})
    no_effect = reader.take_no_op_flags(values)
    settings = reader.validated(values)
    if STRAY in given and not (reader.mistakes or reader.lacking):
        reader.mistakes.append("too many arguments")
    if reader.lacking:
        raise Unservable("; ".join(reader.mistakes + reader.lacking))
    if reader.mistakes or settings is None:
        raise StartupError("; ".join(reader.mistakes) + ".")
    no_effect += [flag(name) for name in settings.without_effect()]
    return LoadedSettings(settings, tuple(no_effect))


class _Reader(Generic[S]):
    """Collects mistakes. A value may be a secret, so only `_FEATURE_SETTINGS` show theirs."""

    def __init__(self, kind: type[S], unknown: str, without: Collection[str]) -> None:
        self.mistakes: list[str] = []
        self.lacking: list[str] = []
        self._kind = kind
        self._unknown = unknown
        self._rows = vllm_flags_of(kind)
        self._others = {*self._rows, STRUCTURED_OUTPUTS, CONFIG}
        self._json = {name for name, each in kind.model_fields.items() if is_json(each)}
        self._known = (kind.model_fields.keys() | self._others) - set(without)

    def merged(self, given: Mapping[str, Any]) -> dict[str, _Given]:
        # Pydantic reads the settings' own variables. These are the variables of vLLM's flags.
        variables = {
            name: _Given(value, variable(name))
            for name in sorted(self._others)
            if (value := os.environ.get(variable(name)))
        }
        below, above, file = self._resolve_aliases(variables), self._named(given), {}
        if config := (below | above).get(CONFIG):
            path = str(config.value)
            file = self._named(read_config_file(path, self._json), f" in {path}")
            if CONFIG in file:
                self.mistakes.append(f"--config in {path}: one file can't name another")
        for name, reason in self._kind.refused.items():
            if not vllm_flags.asks_for_nothing(name, os.environ.get(variable(name), "")):
                self.mistakes.append(f"{variable(name)}: {reason}")
        values = below | file | above
        values.pop(CONFIG, None)
        return values

    def take_no_op_flags(self, values: dict[str, _Given]) -> list[str]:
        """Removes vLLM's own flags from `values`, and returns those that have no effect."""
        plain, no_effect = {name: each.value for name, each in values.items()}, []
        for name in plain:
            if isinstance(row := self._rows.get(name), NoOpFlag):
                value, spelling = values[name]
                if field := self._kind.model_fields.get(name):
                    value = value[0] if isinstance(value, list) and len(value) == 1 else value
                    if not vllm_flags.is_vllms_value(name, value):
                        continue
                del values[name]
                if field and os.environ.get(variable(name)):  # Pydantic would read the variable.
                    values[name] = _Given(field.default, spelling)
                if row.harmless(value, plain):
                    no_effect.append(spelling)
                else:
                    self.lacking.append(f"{spelling}: Endstop doesn't support {row.lacking}")
        return no_effect

    def validated(self, values: Mapping[str, _Given]) -> S | None:
        try:
            return self._kind(**{name: each.value for name, each in values.items()})
        except StartupError as error:
            self.mistakes.append(error.message.rstrip("."))
        except ValidationError as invalid:
            for name, fault in {str(each["loc"][0]): each for each in invalid.errors()}.items():
                spelling = values[name].spelling if name in values else variable(name)
                if name in _FEATURE_SETTINGS:
                    only = fault.get("ctx", {}).get("expected")
                    lacked = f"{fault['input']!r:.40}, only {only}"
                    self.lacking.append(f"{spelling}: Endstop doesn't support {lacked}")
                elif fault["type"] == UNSUPPORTED:
                    self.lacking.append(f"{spelling}: Endstop doesn't support {fault['msg']}")
                else:
                    self.mistakes.append(f"{spelling}: {cause_of(fault)}")
        return None

    def _named(self, given: Mapping[str, Any], place: str = "") -> dict[str, _Given]:
        """Returns one source's values, keyed by the names of settings and of no-op flags."""
        values = dict[str, _Given]()
        # Dotted names come last, since they add to a JSON value.
        for key, value in sorted(given.items(), key=lambda item: "." in item[0]):
            head, *path = key.split(".")
            name = head.lstrip("-").replace("-", "_")
            spelling = (head if head.startswith("-") else flag(name)) + place
            if name not in self._known and name.removeprefix("no_") in self._known:
                name = name.removeprefix("no_")
                # As in vLLM, `no-x: false` asks for nothing.
                value = {True: False, False: None, None: value}[as_switch(value)]
            if name in self._kind.refused:
                self.mistakes.append(f"{spelling}: {self._kind.refused[name]}")
            elif name not in self._known:
                name = re.sub(r"\W.*", "", name, flags=re.DOTALL)  # A secret may follow the name.
                shown = f"-{name}" if re.match("-[^-]", head) else flag(name)
                self.mistakes.append(self._unknown.format(flag=shown, name=name) + place)
            elif path:
                before = values[name].value if name in values else {}
                values[name] = _Given(_with_key(before, path, from_json(value)), spelling)
            elif value is not None:
                plain = os.fspath(value) if isinstance(value, os.PathLike) else value
                values[name] = _Given(plain, spelling)
        return self._resolve_aliases(values)

    def _resolve_aliases(self, values: Mapping[str, _Given]) -> dict[str, _Given]:
        result = dict[str, _Given]()
        for pair in values.items():
            for name, each in self._expand(*pair):
                first = result.setdefault(name, each)
                if name not in self._known:
                    self.mistakes.append(f"{each.spelling} doesn't apply here")
                    del result[name]
                elif str(first.value).lower() != str(each.value).lower():
                    self.mistakes.append(f"{first.spelling} and {each.spelling} disagree")
        return result

    def _expand(self, name: str, given: _Given) -> Iterator[tuple[str, _Given]]:
        value, spelling = given
        if isinstance(row := self._rows.get(name), Alias):
            yield from self._expand(row.name, given)
        elif name == "backend" and ":" in str(value):
            backend, _, options = str(value).partition(":")
            yield name, _Given(backend, spelling)
            switches = dict.fromkeys(options.split(","), True)
            yield from self._parts(switches, vllm_flags.BACKEND_OPTIONS, spelling)
        elif name == STRUCTURED_OUTPUTS:
            yield from self._parts(from_json(value), vllm_flags.STRUCTURED_OUTPUTS_KEYS, spelling)
        else:
            yield name, given

    def _parts(
        self, parts: Any, names: Mapping[str, str], spelling: str
    ) -> Iterator[tuple[str, _Given]]:
        if not isinstance(parts, Mapping):
            self.mistakes.append(f"{spelling} must be a JSON object")
            return
        for key, value in parts.items():
            if not (name := names.get(key) or names.get(str(key).replace("-", "_"))):
                self.mistakes.append(f"{spelling} has no option {key!r:.40}")
            elif value is not None and (value != "" or name == "whitespace_pattern"):
                yield from self._expand(name, _Given(value, f"{spelling} ({key})"))


def _with_key(mapping: Any, path: list[str], value: Any) -> Any:
    """Applies `--flag.a.b VALUE` to the flag's JSON. A non-object is left to fail validation."""
    if not path:
        return value
    if not isinstance(mapping := from_json(mapping), Mapping):
        return mapping
    return {**mapping, path[0]: _with_key(mapping.get(path[0], {}), path[1:], value)}
