"""Finds the fields that a route doesn't know, and refuses any that was meant as a constraint."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import islice
from typing import Any
from urllib.parse import quote

from endstop.contract.errors import BadRequest
from endstop.gateway.protocol.field_types import Body
from endstop.gateway.protocol.request_bodies import LLAMA_CPP_NAMES, ConstraintBody, ResponseFormat
from endstop.gateway.protocol.unsupported import REQUEST_FIELDS

_CONSTRAINTS = (ConstraintBody.model_fields.keys() - {"model"}) | {"tools", "tool_choice"}
# Maps other APIs' names for a constraint, as `_plain` spells them, to our own.
_SYNONYMS = {
    **dict.fromkeys(["schema", "json", "responseschema", "responsejsonschema"], "json_schema"),
    **dict.fromkeys(["outputschema", "outputformat", "responsemodel"], "response_format"),
    **dict.fromkeys(["choice", "choices"], "guided_choice"),
    **dict.fromkeys(["gbnf", "lark"], "grammar"),
}
# The objects in which clients nest a request's fields. Others, such as `metadata`, hold data.
_WRAPPERS = {
    *("extrabody", "nvext", "extraparams", "modelkwargs", "options", "parameters"),
    *("samplingparams", "generationconfig", "outputconfig", "text"),
}
_FORMAT_LABELS = {"name", "description", "strict"}
_LONGEST_NAME = 64
MOST_NAMES = 32
_MOST_COMPARED = 256


def refuse_lost_constraints(kind: type[Body], fields: Mapping[str, Any]) -> None:
    if not issubclass(kind, ConstraintBody):
        return
    for name in islice(_unknown(fields, _known(kind)), _MOST_COMPARED):
        inner = fields[name]
        if inner in ("", [], {}) or inner is False:
            continue
        if meant := _meant(name):
            raise _refusal(name, f"Did you mean {meant}?")
        if isinstance(inner, dict) and _plain(name) in _WRAPPERS:
            for key in islice(_unknown(inner, ()), _MOST_COMPARED):
                if meant := "response_format" if key == "format" else _meant(key):
                    raise _refusal(name, f"Give {meant} at the top level of the request.")
    for path, name in islice(_unknown_in_formats(kind, fields), _MOST_COMPARED):
        if _meant(name) or difflib.get_close_matches(_plain(name), ["properties", "value"], 1, 0.8):
            raise _refusal(f"{path}.{name}", f"Give a schema as {path}.schema.")


def ignored_header(body: Body, fields: Mapping[str, Any]) -> str:
    """The value of `x-endstop-ignored`: the names of the fields that had no effect, if any.

    If the body keeps unknown fields, as a sidecar's does, its encoder names them.
    """
    kind = type(body)
    forwards = kind.model_config.get("extra") == "allow"
    names = [] if forwards else list(islice(_unknown(fields, _known(kind)), MOST_NAMES))
    nested = islice(_unknown_in_formats(kind, fields), MOST_NAMES)
    names += [f"{path}.{name}" for path, name in nested]
    names += body.without_effect[:MOST_NAMES]
    for theirs, ours in LLAMA_CPP_NAMES.items():
        given = [fields[name] for name in (*ours, theirs) if fields.get(name) is not None]
        if theirs in kind.model_fields and fields.get(theirs) is not None and given[0] != given[-1]:
            names.append(theirs)
    return header_of(names)


def header_of(names: Iterable[str]) -> str:
    return ", ".join(quote(name[:_LONGEST_NAME], safe="")[:_LONGEST_NAME] for name in names)


@cache
def _known(kind: type[Body]) -> frozenset[str]:
    names = (field.alias or name for name, field in kind.model_fields.items())
    return frozenset(names) | (REQUEST_FIELDS.keys() if kind is not ResponseFormat else set())


def _unknown(fields: Mapping[str, Any], known: Collection[str]) -> Iterator[str]:
    return (name for name, value in fields.items() if name not in known and value is not None)


def _unknown_in_formats(kind: type[Body], fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    text = fields.get("text") if "text" in kind.model_fields else None
    for path, given, known in (
        ("response_format", fields.get("response_format"), _known(ResponseFormat)),
        ("text.format", text.get("format") if isinstance(text, dict) else None, {"type", "schema"}),
    ):
        if isinstance(given, dict):
            yield from ((path, name) for name in _unknown(given, _FORMAT_LABELS | known))


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name[:_LONGEST_NAME].lower()))


def _meant(name: str) -> str | None:
    """The constraint's field that this name stands for, if any."""
    return _nearest(_plain(name))


@lru_cache(maxsize=1024)
def _nearest(plain: str) -> str | None:
    ours = {_plain(name): name for name in _CONSTRAINTS} | _SYNONYMS
    cutoff = 0 if plain.startswith("guided") else 0.8
    return next((ours[near] for near in difflib.get_close_matches(plain, ours, 1, cutoff)), None)


def _refusal(param: str, advice: str) -> BadRequest:
    param = param[: 2 * _LONGEST_NAME]
    return BadRequest(
        f"{param} is not a field here, so its constraint would be lost. {advice}",
        param,
        "unknown_parameter",
    )
