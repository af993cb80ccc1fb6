"""From bytes to a typed request body, with errors that name the field."""

import json
import re
from typing import Any, NoReturn, TypeVar

import numpy as np
from pydantic import ValidationError

from endstop.contract.errors import BadRequest
from endstop.gateway.protocol.field_types import Body
from endstop.gateway.protocol.surrogates import Content, LoneSurrogateError, replace_surrogates
from endstop.gateway.protocol.unknown_fields import refuse_lost_constraints
from endstop.gateway.protocol.unsupported import refuse_unsupported

B = TypeVar("B", bound=Body)

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_MAX_PARAM_LENGTH = 200
MAX_CONTAINERS = 125_000
MAX_VALUES = 2_000_000
_NOT_MARKS = bytes(set(range(256)) - set(b'"[{,'))
_YIELDING: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
    "object_hook": lambda fields: fields,
}
"""These hooks change no value. They let the parser release the GIL, by calling into Python."""


def parse_json(source: str | bytes, param: str | None = None, holds: Content = "constraint") -> Any:
    """Read strict JSON. The standard parser keeps integers beyond 64 bits, as schemas need.

    `holds` decides where a lone surrogate is replaced, and where it is refused.
    """
    subject = param or "The request body"
    try:
        text = source if isinstance(source, str) else source.decode()
        hooks = _YIELDING if len(text) > MAX_CONTAINERS else {}
        if hooks:
            _check_counts(text, subject, param)
        value = json.loads(text.removeprefix("\ufeff"), parse_constant=_refuse_constant, **hooks)
        if _SURROGATE_ESCAPE.search(text) and not _is_unicode(value):
            text.encode()  # A surrogate that isn't an escape stands for a byte that wasn't UTF-8.
            value = replace_surrogates(value, holds)
    except LoneSurrogateError as error:
        path = error.path.removeprefix(".")[:_MAX_PARAM_LENGTH]
        raise BadRequest(
            f"{subject} holds a lone surrogate (half a character) at {path or 'its root'}. "
            "Remove it, since replacing it there would change what is asked for.",
            param or path or None,
        ) from None
    except UnicodeEncodeError:
        raise BadRequest(f"{subject} holds a lone surrogate, which is not text.", param) from None
    except RecursionError:
        raise BadRequest(f"{subject} is nested too deeply.", param) from None
    except ValueError as error:
        raise BadRequest(f"{subject} is not valid JSON: {error}.", param) from None
    return value


def _is_unicode(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return False
    return True


def _check_counts(text: str, subject: str, param: str | None) -> None:
    """Counts brackets and commas outside strings, since parsing can make one byte into fifty."""
    data = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _NOT_MARKS), np.uint8)
    outside = marks[~np.logical_xor.accumulate(marks == ord('"'))].tobytes()
    if outside.count(b"[") + outside.count(b"{") > MAX_CONTAINERS:
        raise BadRequest(f"{subject} has over {MAX_CONTAINERS} lists and objects.", param)
    if outside.count(b",") >= MAX_VALUES:
        raise BadRequest(f"{subject} has over {MAX_VALUES} values.", param)


def compact_json(value: Any, param: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise BadRequest(f"{param} is nested too deeply.", param) from None
    except ValueError:
        raise BadRequest(f"{param} holds a number that is too large.", param) from None


def parse_body(kind: type[B], fields: Any) -> B:
    if not isinstance(fields, dict):
        raise BadRequest("The request body must be a JSON object.")
    refuse_unsupported(fields, kind.model_fields)
    refuse_lost_constraints(kind, fields)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        param = "".join(steps)[1:_MAX_PARAM_LENGTH]
        cause = first["msg"].removeprefix("Value error, ")
        raise BadRequest(f"{param}: {cause}.", param) from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
