"""Reads --limit-mm-per-prompt, in each of the syntaxes that vLLM has had."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from endstop.gateway.option_types import from_json, none_if_unset

UNSUPPORTED = "unsupported"
"""The type of a validation error whose message names a feature that Endstop lacks."""
_MEDIA = ("image", "audio", "video")
_SIZE_HINTS = {"width", "height", "length", "num_frames"}
"""vLLM reserves memory by these, and limits no request by them."""
_FORMS = 'The value must be like {"image": 2}, {"image": {"count": 2}} or image=2'


def read_limits(value: Any) -> dict[str, int]:
    if none_if_unset(value) is None:
        return {}
    if isinstance(value := from_json(value), str):
        pairs = (each.partition("=") for each in value.split(","))
        value = {name.strip().lower(): from_json(count) for name, _, count in pairs}
    if not isinstance(value, Mapping):
        raise ValueError(_FORMS)
    limits = {}
    for medium, limit in value.items():
        has_options = isinstance(limit, Mapping) and limit.keys() <= {"count", *_SIZE_HINTS}
        count = limit.get("count", 999) if has_options else limit
        if medium not in _MEDIA or type(count) is not int or count < 0:
            raise ValueError(_FORMS)
        if count and medium != "image":
            raise PydanticCustomError(UNSUPPORTED, "audio or video")
        limits[medium] = count
    return limits


MediaLimits = Annotated[dict[str, int] | None, BeforeValidator(read_limits)]
