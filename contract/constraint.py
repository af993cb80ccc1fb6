"""A structured output constraint, whichever API field it came from, and the plan to enforce it."""

from dataclasses import dataclass
from typing import Literal

from endstop.contract.arguments import ValueTypes

Backend = Literal["xgrammar", "llguidance", "outlines"]
Enforcer = Backend | Literal["upstream"]

DEFAULT_WHITESPACE = r"( |\n[ \t]{0,24})?"


@dataclass(frozen=True)
class JsonSchema:
    text: str
    """The schema as compact JSON, with its properties in the caller's order."""


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Literals:
    """The API's `choice`: the reply is one of these texts."""

    options: tuple[str, ...]


@dataclass(frozen=True)
class GrammarText:
    source: str
    """The grammar, in GBNF or Lark."""


@dataclass(frozen=True)
class StructuralTag:
    """A sequence or choice of parts: free text, literals, schemas and regexes."""

    text: str
    """The tag as compact JSON, in xgrammar's current form or its `structures` form."""
    checked: bool = False
    """True for the gateway's own tags for tools. It validates calls, so schemas may be loose."""


Shape = JsonSchema | Regex | Literals | GrammarText | StructuralTag


@dataclass(frozen=True)
class Constraint:
    """A shape, and the options that apply to every schema inside it."""

    shape: Shape
    whitespace: str | None = DEFAULT_WHITESPACE
    """A regex for each gap between JSON tokens. None gives one line, with `", "` and `": "`."""
    disable_additional_properties: bool = True
    backend: Backend | Literal["auto"] = "auto"
    strict_property_order: bool = False
    tenant: str = ""
    """Tenants share no grammars, since a cache hit would reveal another tenant's schema."""


@dataclass(frozen=True)
class Plan:
    """One way to enforce a constraint. Any worker can rebuild the grammar from it."""

    key: str
    """The compiled grammar's cache key."""
    constraint: Constraint
    backend: Enforcer
    source: str
    """The grammar that the backend compiles, in the backend's own syntax."""
    loosened: tuple[str, ...] = ()
    """Keywords that only the final check enforces. If there are any, a stream waits for it."""
    value_types: tuple[tuple[str, ValueTypes], ...] = ()
    """The argument types of each schema that is written in `TaggedStyle`, by the schema's title."""
    quotes: bool = False
    """True if the schema uses `x-quote`, so a request needs a `source`."""
