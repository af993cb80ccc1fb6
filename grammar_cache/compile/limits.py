"""The size and depth limits on a constraint."""

import re
from dataclasses import astuple

from endstop.contract.constraint import (
    Constraint,
    GrammarText,
    JsonSchema,
    Literals,
    Plan,
    Regex,
    Shape,
    StructuralTag,
)
from endstop.contract.errors import BadRequest
from endstop.grammar_cache.options import MIB

_MAX_COMPILED_BYTES = 16 * MIB

# The bracket patterns skip strings, classes and comments. Group 1 opens a level, and 2 closes one.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_CLASS = r"\\.|\[(?:[^\]\\]|\\.)*+\]?"
_JSON_BRACKETS = re.compile(rf"{_STRING}|([\[{{])|([\]}}])", re.DOTALL)
_REGEX_BRACKETS = re.compile(rf"{_CLASS}|(\()|(\))", re.DOTALL)
_GRAMMAR_BRACKETS = re.compile(rf"{_STRING}|{_CLASS}|(?:#|//)[^\n]*|(\()|(\))", re.DOTALL)


def check_size(constraint: Constraint, limit: int) -> None:
    texts = (*_texts(constraint.shape), constraint.whitespace or "")
    size = len("".join(texts).encode(errors="surrogatepass"))
    if size > limit:
        raise BadRequest(
            f"The {noun(constraint)} is too large: {size:,} bytes, and the limit is {limit:,} "
            "(--max-schema-bytes).",
            code="constraint_too_large",
        )


def check_depth(constraint: Constraint, limit: int) -> None:
    """A level is an object or array in JSON, and a group in a regex or grammar."""
    shape = constraint.shape
    if isinstance(shape, Literals):
        return
    brackets = {Regex: _REGEX_BRACKETS, GrammarText: _GRAMMAR_BRACKETS}
    depth = 0
    for match in brackets.get(type(shape), _JSON_BRACKETS).finditer(_texts(shape)[0]):
        depth += bool(match[1]) - bool(match[2])
        if depth > limit:
            raise BadRequest(
                f"The {noun(constraint)} is too deep: it nests more than {limit} levels "
                "(--max-schema-depth).",
                code="constraint_too_deep",
            )


def check_compiled_size(plan: Plan, compiled: bytes) -> None:
    if len(compiled) > _MAX_COMPILED_BYTES:
        raise BadRequest(
            f"The {noun(plan.constraint)} is too large: {plan.backend} compiles it to over "
            f"{_MAX_COMPILED_BYTES // MIB} MiB.",
            code="constraint_too_large",
        )


def noun(constraint: Constraint) -> str:
    """The word for the constraint in an error message."""
    if isinstance(constraint.shape, StructuralTag) and constraint.shape.checked:
        return "set of tools"
    nouns = {JsonSchema: "schema", Regex: "regex", Literals: "choice", GrammarText: "grammar"}
    return nouns.get(type(constraint.shape), "structural tag")


def _texts(shape: Shape) -> tuple[str, ...]:
    return shape.options if isinstance(shape, Literals) else astuple(shape)[:1]
