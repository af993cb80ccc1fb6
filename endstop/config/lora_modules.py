"""The value of --lora-modules, in each of its spellings."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator

from endstop.config.named_paths import Name, PathText, distinct, split_pairs
from endstop.gateway.option_types import from_json

_USAGE = 'Give each as NAME=PATH, or as {"name": NAME, "path": PATH}'


class LoraModule(BaseModel, frozen=True, extra="forbid"):
    name: Name
    path: PathText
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


LoraModules = Annotated[
    tuple[Annotated[LoraModule, BeforeValidator(_one)], ...],
    BeforeValidator(split_pairs),
    AfterValidator(distinct("adapters")),
]
