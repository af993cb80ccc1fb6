"""A schema as a union of cases. Each case has a form: a set of values of one JSON type.

The schemas of items and properties are kept as unevaluated nodes, which allows recursion.
docs/architecture.md has a worked example.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from enum import IntEnum
from fractions import Fraction
from functools import cached_property
from typing import Any

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.derivatives import Derivatives
from endstop.grammar_cache.language.expressions import ANY_TEXT, Expr
from endstop.grammar_cache.schema.dialect import parse_json
from endstop.grammar_cache.schema.document import Origin, Subschema


@dataclass(frozen=True)
class Excluding:
    """The values that `node` doesn't allow."""

    node: "Node"
    origin: Origin


@dataclass(frozen=True, eq=False)
class Exactly:
    value: Any


@dataclass(frozen=True)
class Shallow:
    """Any value with at most `depth` levels of arrays and objects."""

    depth: int


Term = Subschema | Excluding | Exactly | Shallow
Node = tuple[Term, ...]
"""An intersection: the values that every term allows."""

ANYTHING: Node = ()
NEVER: Node = (Excluding(ANYTHING, Origin("", "not")),)


def all_of(*nodes: Node) -> Node:
    return NEVER if NEVER in nodes else tuple(dict.fromkeys(t for node in nodes for t in node))


@dataclass(frozen=True)
class Values:
    texts: frozenset[str]
    """The scalars, each as `canonical_json` writes it."""
    integer: bool = True
    """If true, whole numbers are written with no point or exponent."""
    quote: Origin | None = None


@dataclass(frozen=True)
class Count:
    """An inclusive range of lengths, which is false if it is empty."""

    least: int = 0
    most: int | None = None

    def __and__(self, other: "Count") -> "Count":
        limits = [most for most in (self.most, other.most) if most is not None]
        return Count(max(self.least, other.least), min(limits, default=None))

    def __contains__(self, count: int) -> bool:
        return self.least <= count and self.reaches(count)

    def __bool__(self) -> bool:
        return self.reaches(self.least)

    def reaches(self, count: int) -> bool:
        return self.most is None or count <= self.most

    def outside(self) -> list["Count"]:
        below = [Count(0, self.least - 1)] if self.least else []
        return below if self.most is None else [*below, Count(self.most + 1)]

    def after(self, count: int) -> "Count":
        return Count(max(self.least - count, 0), None if self.most is None else self.most - count)


@dataclass(frozen=True)
class Strings:
    language: Expr = ANY_TEXT
    count: Count = Count()
    quote: Origin | None = None
    """The `x-quote` that applies, if any. `not` and `oneOf` treat it as an annotation."""

    @property
    def whole(self) -> Expr:
        language, count = self.language, self.count
        if isinstance(language, ex.Repeat) and isinstance(language.item, ex.Chars):
            count &= Count(language.least, language.most)
            return ex.repeat(language.item, count.least, count.most)
        return ex.both(language, ex.repeat(ex.ANY_CHAR, count.least, count.most))


Bound = tuple[Fraction, int]
"""(x, 0) includes x. An exclusive lower bound is (x, 1), and an exclusive upper one (x, -1)."""


@dataclass(frozen=True)
class Numbers:
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    integer: bool = False
    """If true, numbers are written with no point, and `step` is whole."""
    holes: frozenset[Fraction] = frozenset()
    avoided_steps: frozenset[tuple[Fraction, Origin]] = frozenset()
    """No value is a multiple of any of these."""
    step_origin: Origin | None = field(default=None, compare=False)
    quote: Origin | None = None

    def __contains__(self, value: Fraction) -> bool:
        return (
            (self.low or (value, 0)) <= (value, 0) <= (self.high or (value, 0))
            and not (self.step and value % self.step)
            and value not in self.holes
            and all(value % step for step, _ in self.avoided_steps)
        )


@dataclass(frozen=True)
class Contains:
    node: Node
    count: Count
    origin: Origin


@dataclass(frozen=True)
class Arrays:
    prefix: tuple[Node, ...] = ()
    rest: Node | None = None
    """None if no keyword constrains the items after the prefix."""
    count: Count = Count()
    unique: Origin | None = None
    contains: tuple[Contains, ...] = ()

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.rest or ANYTHING


@dataclass(frozen=True, eq=False)
class Clause:
    """One schema's `properties`, `patternProperties` and `additionalProperties`."""

    properties: dict[str, Node]
    patterns: tuple[tuple[Expr, Node], ...] = ()
    other: Node | None = None

    def value(self, name: str | None, matched: frozenset[Expr]) -> Node:
        nodes = [node for pattern, node in self.patterns if pattern in matched]
        if name in self.properties:
            nodes.append(self.properties[name])
        return all_of(*nodes) if nodes else self.other or ANYTHING


@dataclass(frozen=True)
class Objects:
    clauses: tuple[Clause, ...] = ()
    required: tuple[str, ...] = ()
    keys: Node = ANYTHING
    count: Count = Count()
    lists_properties: bool = False
    gates: frozenset[str] = frozenset()
    """A gate is a required key that must be written before any key that is listed after it."""
    count_origin: Origin | None = field(default=None, compare=False)

    @property
    def names(self) -> list[str]:
        """The keys in the order of a `properties` that lists them all, or else as first seen."""
        names = list(dict.fromkeys((*self.listed, *self.required)))
        whole = (list(c.properties) for c in self.clauses if len(c.properties) == len(names))
        return next(whole, names)

    @property
    def listed(self) -> list[str]:
        return [name for clause in self.clauses for name in clause.properties]

    @cached_property
    def patterns(self) -> list[Expr]:
        return list(dict.fromkeys(p for clause in self.clauses for p, _ in clause.patterns))

    @property
    def constrains_other_keys(self) -> bool:
        return any(clause.other is not None for clause in self.clauses)

    def value(self, name: str) -> Node:
        return self.value_matching(
            frozenset(p for p in self.patterns if Derivatives().matches(p, name)), name
        )

    def value_matching(self, matched: frozenset[Expr], name: str | None = None) -> Node:
        return all_of(*(clause.value(name, matched) for clause in self.clauses))

    def with_others(self, other: Node, names: list[str]) -> "Objects":
        """A copy in which `other` applies to keys that aren't in `names` and match no pattern."""
        covered = tuple((pattern, ANYTHING) for pattern in self.patterns)
        clause = Clause(dict.fromkeys(names, ANYTHING), covered, other)
        return replace(self, clauses=(*self.clauses, clause))

    def with_member(self, name: str, node: Node) -> "Objects":
        """A copy that requires the property to match `node`, or forbids it if that is `NEVER`."""
        required = self.required if node is NEVER else (*self.required, name)
        return replace(self, clauses=(*self.clauses, Clause({name: node})), required=required)


Scalars = Values | Strings | Numbers
Form = Scalars | Arrays | Objects


class Intent(IntEnum):
    """How explicitly the schema asks for a case. An intersection takes the greater of two."""

    NONE = 0
    INCIDENTAL = 1
    """Allowed only because `type` is missing, as strings are by `{"properties": ...}`."""
    NAMED = 2


@dataclass(frozen=True)
class Case:
    form: Form
    intent: Intent = Intent.NONE
    excluded: tuple[Excluding, ...] = ()
    """Values to subtract. Subtraction comes last, when the form is at its narrowest."""
    loosened: frozenset[Origin] = frozenset()

    def loosening(self, *origins: Origin) -> "Case":
        return replace(self, loosened=self.loosened.union(origins))

    def intersect(self, other: "Case") -> "Case | None":
        if (form := intersect(self.form, other.form)) is None:
            return None
        return Case(
            form,
            max(self.intent, other.intent),
            tuple(dict.fromkeys(self.excluded + other.excluded)),
            self.loosened | other.loosened,
        )


NULL, BOOLEANS = Values(frozenset({"null"})), Values(frozenset({"true", "false"}))
EVERY_FORM: tuple[Form, ...] = (NULL, BOOLEANS, Strings(), Numbers(), Arrays(), Objects())


def canonical_json(scalar: Any) -> str:
    if isinstance(scalar, Decimal):
        return str(int(scalar)) if scalar == int(scalar) else f"{scalar:f}".rstrip("0")
    return json.dumps(scalar, ensure_ascii=False)


def quote_of(form: Form) -> Origin | None:
    return form.quote if isinstance(form, Scalars) else None


def required_nodes(form: Form) -> Iterator[Node]:
    """The nodes of the items or properties that every value of the form has."""
    if isinstance(form, Objects):
        yield from map(form.value, form.required)
    elif isinstance(form, Arrays):
        yield from map(form.item, range(min(form.count.least, len(form.prefix) + 1)))


def is_number(text: str) -> bool:
    return text[0] in "-0123456789"


def allowed(values: Values, form: Form) -> frozenset[str]:
    """The texts of `values` that the form allows."""
    match form:
        case Values():
            return values.texts & form.texts
        case Strings():
            automaton, whole = Derivatives(), form.whole
            strings = (text for text in values.texts if text[0] == '"')
            return frozenset(
                t for t in strings if whole is ANY_TEXT or automaton.matches(whole, json.loads(t))
            )
        case Numbers():
            numbers = filter(is_number, values.texts)
            return frozenset(text for text in numbers if Fraction(parse_json(text)) in form)
    return frozenset()


def intersect(a: Form, b: Form) -> Form | None:
    """The intersection of two forms, or None if it is obviously empty."""
    match a, b:
        case (Values() as values, other) | (other, Values() as values):
            texts = allowed(values, other)
            integer = values.integer or (isinstance(other, Numbers) and other.integer)
            return Values(texts, integer, values.quote or quote_of(other)) if texts else None
        case Strings(), Strings():
            return Strings(ex.both(a.language, b.language), a.count & b.count, a.quote or b.quote)
        case Numbers(), Numbers():
            return Numbers(
                max(filter(None, (a.low, b.low)), default=None),
                min(filter(None, (a.high, b.high)), default=None),
                _common_multiple(a.step, b.step) if a.step and b.step else a.step or b.step,
                a.integer or b.integer,
                a.holes | b.holes,
                a.avoided_steps | b.avoided_steps,
                a.step_origin or b.step_origin,
                a.quote or b.quote,
            )
        case Arrays(), Arrays():
            width = max(len(a.prefix), len(b.prefix))
            return Arrays(
                tuple(all_of(a.item(index), b.item(index)) for index in range(width)),
                None if a.rest is b.rest is None else all_of(a.item(width), b.item(width)),
                a.count & b.count,
                a.unique or b.unique,
                a.contains + b.contains,
            )
        case Objects(), Objects():
            return Objects(
                tuple(dict.fromkeys(a.clauses + b.clauses)),
                tuple(dict.fromkeys(a.required + b.required)),
                all_of(a.keys, b.keys),
                a.count & b.count,
                a.lists_properties or b.lists_properties,
                a.gates | b.gates,
                a.count_origin or b.count_origin,
            )
    return None


def _common_multiple(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))
