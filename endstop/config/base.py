"""The base class of settings, which makes them from the packages' options and back again."""

import ast
import inspect
from dataclasses import fields
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, get_args, get_origin

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, SettingsConfigDict

from endstop.contract.errors import StartupError
from endstop.gateway.option_types import FromJson
from endstop.gateway.options import GatewayOptions
from endstop.grammar_cache.options import CacheOptions
from endstop.worker.options import WorkerOptions

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

PREFIX = "ENDSTOP_"

Options = TypeVar("Options", bound="DataclassInstance")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return PREFIX + name.upper()


def as_switch(value: Any) -> bool | None:
    """Returns None for a value that means neither on nor off."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return None


def is_json(field: FieldInfo) -> bool:
    """Whether the setting's value is JSON, whose scalars have types."""
    is_mapping = any(get_origin(each) is dict for each in get_args(field.annotation))
    return is_mapping or FromJson in field.metadata


def cause_of(error: ErrorDetails) -> str:
    """Describes a validation error without the value, which may be a secret."""
    keys = [f"{key}: " for key in error["loc"][1:] if isinstance(key, str)]
    return "".join(keys) + error["msg"].removeprefix("Value error, ")


def _field_docstrings(kind: type) -> dict[str, str]:
    """Python keeps no docstring of a field, so this reads them from the source."""
    definition: Any = ast.parse(inspect.getsource(kind)).body[0]
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = text
    return docstrings


_DOCSTRINGS = {
    kind: _field_docstrings(kind) for kind in (GatewayOptions, CacheOptions, WorkerOptions)
}


class Settings(BaseSettings):
    """A subclass that names a `section` is one heading of --help.

    Besides its own fields, it gets each of the packages' options that is annotated with that
    section. A keyword overrides a variable.
    """

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_ignore_empty=True,
        enable_decoding=False,
        use_attribute_docstrings=True,
        frozen=True,
        defer_build=True,
    )
    heading: ClassVar[str | None] = None
    refused: ClassVar[dict[str, str]] = {}
    """The settings of other commands that this one refuses, each with the reason."""

    def __init_subclass__(cls, section: str | None = None) -> None:
        """Python calls this before Pydantic collects the class's fields."""
        super().__init_subclass__()
        cls.heading, annotations = section, inspect.get_annotations(cls)
        for kind, docstrings in _DOCSTRINGS.items():
            for option in fields(kind):
                if section in getattr(option.type, "__metadata__", ()):
                    annotations[name := option.name] = option.type
                    field = Field(option.default, description=docstrings[name], repr=option.repr)
                    setattr(cls, name, field)
        cls.__annotations__ = annotations

    @classmethod
    def read(cls, **given: Any) -> Self:
        """Takes only the settings' own names. A user's input goes through `read_settings`."""
        try:
            return cls(**given)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            name = str(error["loc"][0])
            source = flag(name) if name in given else variable(name)
            raise StartupError(f"{source}: {cause_of(error)}.") from None

    def without_effect(self) -> list[str]:
        """Names the settings that were given but have no effect in combination with the others."""
        return []

    def options(self, kind: type[Options], **derived: Any) -> Options:
        """Builds a package's options from the attributes of the same names, and from `derived`."""
        names = (field.name for field in fields(kind) if hasattr(self, field.name))
        return kind(**{name: getattr(self, name) for name in names} | derived)

    @property
    def worker(self) -> WorkerOptions:
        """The worker's options, without the LoRA adapters, which have to be fetched."""
        return self.options(WorkerOptions)

    @property
    def gateway(self) -> GatewayOptions:
        """The gateway's options, without those that depend on a model."""
        return self.options(GatewayOptions, model_names=(), max_model_len=0)
