"""Command-line flags, made from the settings' declarations."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from endstop.config.base import Settings, flag, is_json
from endstop.config.reading import CONFIG, STRAY, vllm_flags_of
from endstop.config.vllm_flags import SHORT, STRUCTURED_OUTPUTS, Arity
from endstop.contract.errors import StartupError

_METAVARS = {"bytes": "SIZE", "timeout": "SECONDS", "ttl": "SECONDS", "redis": "URL", "key": "KEY"}
_ARITIES: dict[Arity, dict[str, Any]] = {
    "switch": {"action": argparse.BooleanOptionalAction},
    "value": {},
    "list": {"nargs": "+"},
}
_LONG = {short: flag(name) for name, short in SHORT.items()}
_DOTTED = re.compile(r"(--?[a-zA-Z][\w-]*)(\.[\w.+-]+)")
_PAIR = re.compile(r"[^-=][^=]*=")
_ONE_DASH = re.compile(r"-[hnr]\S+")
# Errors repeat only words of this form. Any other may be a value, and so a secret.
_FLAG_NAME = re.compile(r"--[a-zA-Z][a-zA-Z0-9-]*|-[a-zA-Z]{1,3}")


class Parser(argparse.ArgumentParser):
    """Omits flags that weren't given, so that variables and defaults can supply them."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._switches: set[str] = set()

    def error(self, message: str) -> NoReturn:
        cause = message.partition(": ignored explicit argument")
        raise StartupError(f"{cause[0]}{cause[1] and ' takes no value'} (see `{self.prog} --help`)")

    def add_settings(self, settings: type[Settings]) -> None:
        self.add_argument(flag(CONFIG), metavar="FILE", help="A YAML file of flags and values.")
        self.add_argument(
            flag(STRUCTURED_OUTPUTS), metavar="JSON", help="The constraint defaults, as in vLLM."
        )
        for section in settings.__mro__:
            if issubclass(section, Settings) and section.heading:
                group = self.add_argument_group(section.heading)
                for name, field in section.model_fields.items():
                    self._add(group, name, _syntax(name, field) | {"help": _help(name, field)})
        for name, row in vllm_flags_of(settings).items():
            if name not in settings.model_fields:
                self._add(self, name, _ARITIES[row.arity] | {"help": argparse.SUPPRESS})

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Keeps unknown flags, so that `read_settings` can report them with the other mistakes."""
        given, unknown = self.parse_known_args([_with_dashes(word) for word in arguments])
        names = (word.partition("=")[0] for word in unknown)
        strange = {name if _FLAG_NAME.fullmatch(name) else STRAY: True for name in names}
        return {**vars(given), **strange}

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse also calls this on a subcommand's parser, with the words that follow it."""
        return super().parse_known_args(
            self._in_argparse_spelling(args) if self._switches else args, namespace
        )

    def _add(self, group: Any, name: str, options: dict[str, Any]) -> None:
        group.add_argument(flag(name), *([SHORT[name]] if name in SHORT else []), **options)
        if options.get("action") is argparse.BooleanOptionalAction:
            self._switches.add(flag(name))

    def _in_argparse_spelling(self, arguments: Sequence[str]) -> list[str]:
        """Turns the spellings that vLLM takes, and argparse doesn't, into ones that it does."""
        words, result = list(arguments), list[str]()
        has_model = bool(words) and not words[0].startswith("-")
        while words:
            name, equals, value = (word := words.pop(0)).partition("=")
            following = value if equals else "".join(words[:1])
            if name in self._switches and following.lower() in ("true", "false"):
                word = name if following.lower() == "true" else f"--no-{name[2:]}"
                words = words if equals else words[1:]
            elif dotted := _DOTTED.fullmatch(name):
                name = _LONG.get(dotted[1], dotted[1]) + dotted[2]
                if name not in self._option_string_actions:
                    self.add_argument(name, dest=name, help=argparse.SUPPRESS)
                word = name + equals + value
            elif _ONE_DASH.fullmatch(name) and name not in self._option_string_actions:
                word = f"--{STRAY}"  # argparse would read a value such as -hunter as -h.
            elif has_model and result[-2:-1] == ["--api-key"] and not word.startswith("-"):
                result.append("--api-key")
            elif result[-2:-1] == ["--task"] and all(map(_PAIR.match, (result[-1], word))):
                result.append("--task")
            result.append(word)
        return result


def shown_default(name: str, field: FieldInfo) -> str:
    """Returns the default as --help shows it, or "" if there is no fixed default."""
    value = field.default
    if isinstance(value, bool):
        return "on" if value else "off"
    if value in (None, ()):
        return ""
    if name.endswith("_bytes") and value % 2**20 == 0:
        return f"{value // 2**20}MiB"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _help(name: str, field: FieldInfo) -> str | None:
    default = shown_default(name, field)
    return f"{field.description} Default: {default}." if default else field.description


def _syntax(name: str, field: FieldInfo) -> dict[str, Any]:
    """Returns argparse's options. Values stay text, so that flags and variables parse alike."""
    kind = field.annotation
    if kind in (bool, bool | None):
        return _ARITIES["switch"]
    if name.endswith("api_key") and get_origin(kind) is tuple:
        # If the flag took several values, a MODEL that followed it would become a key.
        return {"action": "append", "metavar": "KEY" if name == "api_key" else "NAME=KEY"}
    if name == "task" and get_origin(kind) is tuple:
        # A MODEL may follow the flag, as in vLLM's `--task generate MODEL`.
        return {"action": "append", "metavar": "NAME=FOLDER"}
    if is_json(field):
        return {"metavar": "JSON"}
    if get_origin(kind) is tuple:
        metavar = "NAME=PATH" if name == "lora_modules" else "VALUE"
        return {"action": "extend", "nargs": "+", "metavar": metavar}
    if get_origin(kind) is Literal:
        return {"metavar": "{" + ",".join(get_args(kind)) + "}"}
    return {"metavar": _METAVARS.get(name.rpartition("_")[2], "VALUE")}


def _with_dashes(word: str) -> str:
    """vLLM takes --max_model_len too."""
    return re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word)
