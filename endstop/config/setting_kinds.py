"""The base class of settings, their flag and variable names, and their value types."""

import json
import re
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, SettingsConfigDict

from endstop.contract.errors import StartupError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

PREFIX = "ENDSTOP_"

Options = TypeVar("Options", bound="DataclassInstance")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return PREFIX + name.upper()


def from_json(value: Any) -> Any:
    """Text that is JSON, decoded. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_switch(value: Any) -> bool | None:
    """None if it is neither on nor off."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return None


def cause_of(error: ErrorDetails) -> str:
    """The value is left out, since it may be a secret."""
    keys = [f"{key}: " for key in error["loc"][1:] if isinstance(key, str)]
    return "".join(keys) + error["msg"].removeprefix("Value error, ")


def _scaled(value: Any) -> Any:
    """As in vLLM, 8k is 8,000 and 8K is 8,192. 8kB is 8,000 and 8KiB is 8,192."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(i?b)?", str(value), re.IGNORECASE)
    if match is None:
        return value
    number, prefix, unit = match.groups()
    binary = len(unit) == 2 if unit else prefix.isupper()
    return round(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))


def _split(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def synonyms(names: dict[str, str | None]) -> BeforeValidator:
    return BeforeValidator(lambda value: names.get(str(value), value))


def _header_safe(key: str) -> str:
    if not re.fullmatch("[!-~]+", key):
        raise ValueError("A key must be printable ASCII with no space, and not empty")
    return key


FromJson = BeforeValidator(from_json)
Count = Annotated[int, Field(gt=0), BeforeValidator(_scaled)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split)]
Key = Annotated[str, AfterValidator(_header_safe)]
Keys = Annotated[tuple[Key, ...], BeforeValidator(_split)]


class Settings(BaseSettings):
    """Keywords override variables. A subclass's docstring is its heading in --help."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_ignore_empty=True,
        enable_decoding=False,
        use_attribute_docstrings=True,
        frozen=True,
        defer_build=True,
    )

    @classmethod
    def read(cls, **given: Any) -> Self:
        """From the settings' own names. What a user gave goes through `read_settings`."""
        try:
            return cls(**given)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            name = str(error["loc"][0])
            source = flag(name) if name in given else variable(name)
            raise StartupError(f"{source}: {cause_of(error)}.") from None

    def without_effect(self) -> list[str]:
        """The settings that were given, and that the others leave nothing to do."""
        return []

    def options(self, kind: type[Options], **derived: Any) -> Options:
        """One package's options, from the settings of the same names."""
        names = {field.name for field in fields(kind)} & type(self).model_fields.keys()
        return kind(**{name: getattr(self, name) for name in names} | derived)
