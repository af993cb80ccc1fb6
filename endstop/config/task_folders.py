"""The value of a server's --task, in each of its spellings."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator

from endstop.config.named_paths import Name, PathText, distinct, split_pairs
from endstop.config.vllm_flags import asks_for_nothing

_USAGE = "Give each task as NAME=FOLDER"


class TaskFolder(BaseModel, frozen=True, extra="forbid"):
    name: Name
    path: PathText


def _one(value: Any) -> Any:
    if isinstance(value, Mapping | TaskFolder):
        return value
    if not isinstance(value, str) or "=" not in value:
        raise ValueError(_USAGE)
    return dict(zip(("name", "path"), value.split("=", 1), strict=True))


def _several(value: Any) -> Any:
    values = split_pairs(value)
    if not isinstance(values, list | tuple):
        raise ValueError(_USAGE)
    return [each for each in values if not asks_for_nothing("task", each)]


TaskFolders = Annotated[
    tuple[Annotated[TaskFolder, BeforeValidator(_one)], ...],
    BeforeValidator(_several),
    AfterValidator(distinct("tasks")),
]
