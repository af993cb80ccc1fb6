"""Regular expressions with intersection and complement, and references that make them grammars.

Expressions are interned: equal ones are one object, so they are cheap to compare and to memoise.
Build them with the functions here, which keep them simplified.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from endstop.grammar_cache.language.ranges import UNICODE, Ranges, merged, overlap


@dataclass(eq=False, slots=True, weakref_slot=True)
class Expr:
    nullable: bool = field(kw_only=True, default=False)
    """Whether the expression matches the empty text."""
    regular: bool = field(kw_only=True, default=True)
    """Whether the expression holds no `Ref`, `AnyOrder`, `SourceRun` or `Marker`."""
    plain: bool = field(kw_only=True, default=True)
    """Whether the expression holds no `And` or `Not`."""


@dataclass(eq=False, slots=True)
class Text(Expr):
    value: str


@dataclass(eq=False, slots=True)
class Chars(Expr):
    ranges: Ranges


@dataclass(eq=False, slots=True)
class Cat(Expr):
    """A linked list: `head` is never a `Cat`."""

    head: Expr
    tail: Expr


@dataclass(eq=False, slots=True)
class Alt(Expr):
    options: tuple[Expr, ...]


@dataclass(eq=False, slots=True)
class Wrapper(Expr):
    """The base of the expressions that are built around one other."""

    item: Expr


@dataclass(eq=False, slots=True)
class Repeat(Wrapper):
    least: int
    most: int | None


@dataclass(eq=False, slots=True)
class And(Expr):
    parts: tuple[Expr, ...]


@dataclass(eq=False, slots=True)
class Not(Wrapper):
    """Every text that `item` doesn't match."""


@dataclass(eq=False, slots=True)
class Ref(Expr):
    """A rule, by its number. No rule matches the empty text or is left-recursive."""

    rule: int


@dataclass(eq=False, slots=True)
class Lexeme(Wrapper):
    """A regular, non-empty unit that a backend's lexer must read whole, such as a JSON string."""

    before: Expr
    """A lookahead hint for backends: the text after the lexeme starts with a match of this."""


@dataclass(eq=False, slots=True)
class Filled(Wrapper):
    """Matches what `item` does, but a closing writes `filler` for it."""

    filler: str


@dataclass(eq=False, slots=True)
class Escaped(Wrapper):
    """The matches of `item`, each as it is written between the quotes of a JSON string."""


@dataclass(eq=False, slots=True)
class Delimited(Wrapper):
    """A JSON document among other text. A greedy lexer can go wrong around it, but not within."""


class Order(NamedTuple):
    """The rules of an `AnyOrder`. Bit i of a set stands for item i."""

    required: int
    gates: int
    """The required items that no later item may come before."""
    others_early: bool
    """Whether unlisted items may come before the last gate."""
    least: int
    most: int | None


@dataclass(eq=False, slots=True)
class AnyOrder(Expr):
    """The rest of a list in which each of `items` comes at most once, and `other` may repeat."""

    items: tuple[Expr, ...]
    other: Expr
    separator: Expr
    order: Order
    used: int
    count: int
    """How many items have been written, capped at the highest count that matters to `order`."""


class QuoteRule(NamedTuple):
    pointer: str
    """The JSON pointer of the quote's schema."""
    spelling: str
    """One of "json" (escaped text), "raw" (unescaped text), "number" or a date or time format."""
    follower: str
    """The character that follows the quote."""
    least: int
    most: int | None


@dataclass(eq=False, slots=True)
class SourceRun(Wrapper):
    """A quote: a run of a source's text that matches `item`.

    Only an automaton that has the source can read it, and no backend is given one.
    """

    rule: QuoteRule
    text = escape = ""
    """What the reply has written of the quote, which is nothing except in a `BegunRun`."""


@dataclass(eq=False, slots=True)
class Marker(Expr):
    """Matches the empty text, and tells where repeats are forbidden. No backend is given one."""


@dataclass(eq=False, slots=True)
class Opens(Marker):
    """Follows the opening bracket of a set, or of an object whose keys the model may invent."""

    syntax: str
    """The name of the argument style that the document is in."""
    demanding: bool
    """Whether several items or keys are required, so that there may be too few distinct values."""
    coupled: bool
    """Whether an early item may use up a value that a later one needs, as in a tuple."""


@dataclass(eq=False, slots=True)
class Fresh(Marker):
    """Follows a key or an item that must differ from all those before it."""


Rules = dict[int, Expr]

_E = TypeVar("_E", bound=Expr)
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def make(kind: type[_E], fields: tuple[Any, ...], inside: Iterable[Expr], nullable: bool) -> _E:
    """Return the interned expression with these fields, without simplifying it."""
    key = (kind, frozenset(fields[0])) if kind is Alt or kind is And else (kind, *fields)
    made: _E | None = _interned.get(key)
    if made is None:
        regular = kind not in (Ref, AnyOrder, SourceRun, Opens, Fresh)
        plain = kind is not And and kind is not Not
        for part in inside:
            regular, plain = regular and part.regular, plain and part.plain
        made = _interned[key] = kind(*fields, nullable=nullable, regular=regular, plain=plain)
    return made


def text(value: str) -> Expr:
    return make(Text, (value,), (), not value)


EMPTY = text("")
NOTHING: Expr = make(Alt, ((),), (), False)
FRESH: Expr = make(Fresh, (), (), True)


def opens(syntax: str, demanding: bool, coupled: bool) -> Expr:
    return make(Opens, (syntax, demanding, coupled), (), True)


def chars(spans: Iterable[tuple[int, int]]) -> Expr:
    """Any one character in the spans. Surrogates aren't characters."""
    ranges = overlap(merged(spans), UNICODE)
    return make(Chars, (ranges,), (), False) if ranges else NOTHING


def one_of(characters: str) -> Expr:
    return chars((ord(char), ord(char)) for char in characters)


def cat(*parts: Expr) -> Expr:
    if NOTHING in parts:
        return NOTHING
    result = parts[-1] if parts else EMPTY
    for part in parts[-2::-1]:
        for head in reversed(links(part)):
            if result is EMPTY:
                result = head
            elif head is not EMPTY and not (head.nullable and _absorbs(result, head)):
                nullable = head.nullable and result.nullable
                result = make(Cat, (head, result), (head, result), nullable)
    return result


def _absorbs(rest: Expr, head: Expr) -> bool:
    """Detect `x* x*`, which is `x*`. Otherwise `e ::= e "+" e` would add an `x*` for each term."""
    first = rest.head if isinstance(rest, Cat) else rest
    return first is head and isinstance(head, Repeat) and head.most is None


def links(expr: Expr) -> list[Expr]:
    """The parts of a concatenation, in order."""
    found = []
    while isinstance(expr, Cat):
        found.append(expr.head)
        expr = expr.tail
    return [*found, expr]


def alt(*choices: Expr) -> Expr:
    flat = (o for c in choices for o in (c.options if isinstance(c, Alt) else (c,)))
    options = tuple(dict.fromkeys(flat))
    if len(options) == 1:
        return options[0]
    if ANY_TEXT in options:
        return ANY_TEXT
    return make(Alt, (options,), options, any(option.nullable for option in options))


def repeat(item: Expr, least: int = 0, most: int | None = None) -> Expr:
    if most is not None and most < least:
        return NOTHING
    if most == 0 or item is EMPTY:
        return EMPTY
    if item is NOTHING:
        return NOTHING if least else EMPTY
    if most == 1 and (least == 1 or item.nullable):
        return item
    least = 0 if item.nullable else least
    return make(Repeat, (item, least, most), (item,), least == 0)


def optional(item: Expr) -> Expr:
    return repeat(item, 0, 1)


ANY_CHAR = chars(UNICODE)
ANY_TEXT = repeat(ANY_CHAR)


def both(*exprs: Expr) -> Expr:
    flat = (p for e in exprs for p in (e.parts if isinstance(e, And) else (e,)))
    parts = tuple(part for part in dict.fromkeys(flat) if part is not ANY_TEXT)
    nullable = all(part.nullable for part in parts)
    if NOTHING in parts or EMPTY in parts:
        return EMPTY if nullable else NOTHING
    if len(parts) < 2:
        return parts[0] if parts else ANY_TEXT
    return make(And, (parts,), parts, nullable)


def negate(item: Expr) -> Expr:
    if isinstance(item, Not):
        return item.item
    if item is NOTHING or item is ANY_TEXT:
        return ANY_TEXT if item is NOTHING else NOTHING
    return make(Not, (item,), (item,), not item.nullable)


def ref(rule: int) -> Expr:
    return make(Ref, (rule,), (), False)


def lexeme(item: Expr, before: Expr = EMPTY) -> Expr:
    """Mark a regular expression as one unit."""
    if item is NOTHING or not item.regular or isinstance(item, Text | Lexeme):
        return item
    if item.nullable:
        return optional(lexeme(non_empty(item), before))
    return make(Lexeme, (item, before), (item,), False)


def non_empty(expr: Expr) -> Expr:
    match expr:
        case _ if not expr.nullable:
            return expr
        case Text():
            return NOTHING
        case Alt():
            return alt(*map(non_empty, expr.options))
        case Cat():
            return alt(cat(non_empty(expr.head), expr.tail), non_empty(expr.tail))
        case Repeat():
            return repeat(non_empty(expr.item), 1, expr.most)
    return both(expr, repeat(ANY_CHAR, 1))


def filled(item: Expr, filler: str) -> Expr:
    return make(Filled, (item, filler), (item,), item.nullable) if filler else item


def escaped(item: Expr) -> Expr:
    if item is NOTHING or item is EMPTY:
        return item
    return make(Escaped, (item,), (item,), item.nullable)


def delimited(item: Expr) -> Expr:
    if item is NOTHING or item is EMPTY:
        return item
    return make(Delimited, (item,), (item,), item.nullable)


def source_run(item: Expr, rule: QuoteRule) -> SourceRun:
    return make(SourceRun, (item, rule), (item,), False)


def any_order(items: Iterable[Expr], other: Expr, separator: Expr, order: Order) -> Expr:
    kept, required, gates = list[Expr](), 0, 0
    for index, item in enumerate(items):
        if item is not NOTHING:
            required |= (order.required >> index & 1) << len(kept)
            gates |= (order.gates >> index & 1) << len(kept)
            kept.append(item)
        elif order.required >> index & 1:
            return NOTHING
    needed = max(order.least, required.bit_count())
    has_too_few = other is NOTHING and needed > len(kept)
    if has_too_few or (order.most is not None and needed > order.most):
        return NOTHING
    order = order._replace(required=required, gates=gates)
    return make(AnyOrder, (tuple(kept), other, separator, order, 0, 0), (), not needed)


def fused(*parts: Expr) -> Expr:
    """A sequence in which adjacent regular parts are one lexeme."""
    runs = groupby(links(cat(*parts)), key=lambda part: part.regular)
    return cat(*(lexeme(cat(*run)) if regular else cat(*run) for regular, run in runs))


def words(values: Iterable[str]) -> Expr:
    """Any one of the texts, as a trie, so that no matcher has to try them one by one."""
    ordered = sorted(set(values))
    if len(ordered) < 2:
        return text(ordered[0]) if ordered else NOTHING
    pairs = enumerate(zip(ordered[0], ordered[-1], strict=False))
    shared = ordered[0][: next((index for index, (a, b) in pairs if a != b), None)]
    rests = groupby((value[len(shared) :] for value in ordered), key=lambda rest: rest[:1])
    return cat(text(shared), alt(*(words(group) for _, group in rests)))
