"""Writes the grammar of a schema's documents, from its cases."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import product
from math import comb, prod
from typing import TypeVar

from contract.errors import BadRequest
from grammar_cache.language import expressions as ex
from grammar_cache.language.automaton import Automaton
from grammar_cache.language.builder import RuleBuilder
from grammar_cache.language.expressions import EMPTY, NOTHING, Expr
from grammar_cache.language.notation import Inexpressible
from grammar_cache.schema import forms
from grammar_cache.schema.document import Origin
from grammar_cache.schema.forms import Arrays, Count, Form, Node, Numbers, Objects, Strings, Values
from grammar_cache.schema.numerals import numerals
from grammar_cache.schema.quoting import quoted
from grammar_cache.schema.walk import Walk, pointer_of

MAX_STATES = 600
"""A keyword that needs more states than this to count or remember items is loosened."""
MAX_KEY_KINDS = 64
FLAT_DEPTH = 1

_State = TypeVar("_State", bound=Hashable)


@dataclass(frozen=True)
class Style:
    gap: Expr | None
    """What may lie between two JSON tokens. None is one line, with `", "` and `": "`."""
    narrow: bool
    """Keep to the properties and types that the schema names."""
    flat: bool
    """Suit a single regular expression: values of any type are shallow."""


class Lowering:
    def __init__(self, walk: Walk, style: Style, rules: RuleBuilder) -> None:
        self.loosened: set[Origin] = set()
        """Complete once the rules are finished."""
        self._walk = walk
        self._style = style
        self._rules = rules
        self._automaton = Automaton()
        self._gap = EMPTY if style.gap is None else ex.lexeme(style.gap)
        space = ex.text(" ") if style.gap is None else self._gap
        self._comma = ex.cat(ex.text(","), space)
        self._colon = ex.cat(self._gap, ex.text(":"), space)

    def value(self, node: Node) -> Expr:
        if self._style.flat and not node:
            node = (forms.Shallow(FLAT_DEPTH),)
        scalars, containers = [], []
        for form in self._forms(node):
            if isinstance(form, Arrays | Objects):
                containers.append(self._container(form))
            else:
                scalars.append(self._scalar(form))
        return ex.alt(ex.lexeme(ex.alt(*scalars)), *containers)

    def blame(self, node: Node, automaton: Automaton) -> str:
        """The pointer of the innermost needed value that nothing satisfies."""
        seen = set()
        while node not in seen:
            seen.add(node)
            needed = (child for form in self._forms(node) for child in _needed(form))
            dead = (c for c in needed if automaton.shortest(self.value(c)) is None)
            node = next((child for child in dead if pointer_of(child) != "#"), node)
        return pointer_of(node)

    def _forms(self, node: Node) -> list[Form]:
        cases = self._walk.cases(node, self._style.narrow)
        self.loosened.update(*(case.loosened for case in cases))
        return [case.form for case in cases]

    def _scalar(self, form: Values | Strings | Numbers) -> Expr:
        if isinstance(form, Values):
            return ex.words(form.texts)
        if isinstance(form, Strings):
            return NOTHING if self._automaton.shortest(form.whole) is None else quoted(form)
        try:
            return numerals(form)
        except Inexpressible:
            self.loosened.add(form.step_origin or Origin("", "multipleOf"))
            return numerals(replace(form, step=Fraction(1) if form.integer else None))

    def _container(self, form: Arrays | Objects) -> Expr:
        def build() -> Expr:
            opening, closing = "[]" if isinstance(form, Arrays) else "{}"
            inside = self._items(form) if isinstance(form, Arrays) else self._members(form)
            return ex.cat(ex.text(opening), self._gap, inside, ex.text(closing))

        return self._rules.rule((self, form), build)

    def _item(self, node: Node) -> Expr:
        return ex.cat(self.value(node), self._gap)

    def _series(self, element: Expr, count: Count) -> Expr:
        """One or more of an element, with commas."""
        rest = count.after(1)
        return (
            ex.cat(element, ex.repeat(ex.cat(self._comma, element), rest.least, rest.most))
            if rest
            else NOTHING
        )

    def _machine(
        self,
        start: _State,
        moves: Callable[[_State], Iterable[tuple[Expr, _State | None]]],
        may_end: Callable[[_State], bool],
    ) -> Expr:
        """Elements with commas. A move writes one, or skips if `EMPTY`; to None it ends the list."""

        def next_element(state: _State) -> Expr:
            return self._rules.rule(
                (moves, state), lambda: ex.alt(*(take(*move) for move in moves(state)))
            )

        def take(element: Expr, state: _State | None) -> Expr:
            if state is None:
                return element
            if element is EMPTY:
                return next_element(state)
            return ex.cat(element, onward(state, self._comma))

        def onward(state: _State, separator: Expr) -> Expr:
            more = ex.cat(separator, next_element(state))
            return ex.optional(more) if may_end(state) else more

        return onward(start, EMPTY)

    def _items(self, form: Arrays) -> Expr:
        if form.unique and form.count.reaches(2):
            if (distinct := self._distinct_items(form)) is not None:
                return distinct
            self.loosened.add(form.unique)
        tallies = [
            wanted.count.least + 1 if wanted.count.most is None else wanted.count.most + 1
            for wanted in form.contains
        ]
        horizon = max(len(form.prefix), form.count.least, form.count.most or 0)
        if form.contains and (horizon + 1) * prod(tallies) * 2 ** len(tallies) > MAX_STATES:
            self.loosened.update(wanted.origin for wanted in form.contains)
            form = replace(form, contains=())

        def moves(state: tuple[int, ...]) -> Iterator[tuple[Expr, tuple[int, ...] | None]]:
            index, *hits = state
            if not form.contains and index >= len(form.prefix):
                yield self._series(self._item(form.item(index)), form.count.after(index)), None
            elif form.count.reaches(index + 1):
                for choices in product(*map(_hit_or_miss, form.contains, hits)):
                    node = forms.joined(form.item(index), *(node for node, _ in choices))
                    yield self._item(node), (min(index + 1, horizon), *(n for _, n in choices))

        def may_end(state: tuple[int, ...]) -> bool:
            counts = (form.count, *(wanted.count for wanted in form.contains))
            return all(n in count for n, count in zip(state, counts, strict=True))

        return self._machine((0,) * (1 + len(form.contains)), moves, may_end)

    def _distinct_items(self, form: Arrays) -> Expr | None:
        """Exact where the items come from a small set: the state is those used so far."""
        options = [self._few_values(form.item(index)) for index in range(len(form.prefix) + 1)]
        if form.contains or None in options:
            return None
        size = len(frozenset().union(*filter(None, options)))
        if (
            sum(comb(size, n) for n in range(min(size, 12) + 1) if form.count.reaches(n))
            > MAX_STATES
        ):
            return None

        def moves(used: frozenset[str]) -> Iterator[tuple[Expr, frozenset[str]]]:
            if form.count.reaches(len(used) + 1):
                for text in sorted((options[min(len(used), len(form.prefix))] or used) - used):
                    yield ex.cat(ex.text(text), self._gap), used | {text}

        return self._machine(frozenset[str](), moves, lambda used: len(used) in form.count)

    def _few_values(self, node: Node) -> frozenset[str] | None:
        texts: set[str] = set()
        for form in self._forms(node):
            if isinstance(form, Values):
                texts |= form.texts
            elif (
                isinstance(form, Numbers)
                and form.integer
                and form.low
                and form.high
                and form.high[0] - form.low[0] < MAX_STATES
            ):
                span = range(int(form.low[0]), int(form.high[0]) + 1)
                texts.update(str(n) for n in span if Fraction(n) in form)
            else:
                return None
        return frozenset(texts)

    def _members(self, form: Objects) -> Expr:
        keys, required = self._key_language(form.keys), set(form.required)
        names = form.names
        members = [
            ex.cat(ex.text(forms.spelled(name)), self._colon, self._item(form.value(name)))
            if keys is ex.ANY_TEXT or self._automaton.matches(keys, name)
            else NOTHING
            for name in names
        ]
        other = self._other_member(form, ex.both(keys, ex.negate(ex.words(names))))
        count = form.count
        if count.least <= len(required):
            count = replace(count, least=0)
        if other is NOTHING and count.reaches(len(names)):
            count = replace(count, most=None)
        horizon = min(max(count.least, count.most or 0), len(names))
        too_many = horizon > 2 and horizon * len(names) > 10 * MAX_STATES
        # No grammar can keep two invented keys apart.
        if too_many or (other is not NOTHING and count.least > len(required) + 1):
            self.loosened.add(form.count_origin or Origin("", "minProperties"))
        if too_many:
            count, horizon = Count(), 0
        if self._style.flat and count == Count():
            return self._flat_members(
                [(m, n in required) for m, n in zip(members, names, strict=True)], other
            )
        last_required = max((i for i, name in enumerate(names) if name in required), default=-1)

        def moves(state: tuple[int, int]) -> Iterator[tuple[Expr, tuple[int, int] | None]]:
            index, written = state
            if index == len(names):
                yield self._series(other, count.after(written)), None
            elif count.reaches(written + 1):
                yield members[index], (index + 1, min(written + 1, horizon))
                if names[index] not in required:
                    yield EMPTY, (index + 1, written)

        return self._machine(
            (0, 0), moves, lambda state: state[0] > last_required and state[1] in count
        )

    def _flat_members(self, members: list[tuple[Expr, bool]], other: Expr) -> Expr:
        """Written out as a regular expression, the machine would double with each optional member."""
        first, rest = (
            ex.optional(self._series(other, Count())),
            ex.repeat(ex.cat(self._comma, other)),
        )
        for member, required in reversed(members):
            first = ex.alt(ex.cat(member, rest), NOTHING if required else first)
            rest = ex.cat(ex.repeat(ex.cat(self._comma, member), int(required), 1), rest)
        return first

    def _key_language(self, node: Node) -> Expr:
        found = []
        for form in self._forms(node) if node else [Strings()]:
            if isinstance(form, Strings):
                found.append(form.whole)
            elif isinstance(form, Values):
                found.append(ex.words(map(json.loads, forms.allowed(form, Strings()))))
        return ex.alt(*found)

    def _other_member(self, form: Objects, keys: Expr) -> Expr:
        """A member with none of the object's names. Its value depends on the patterns it matches."""
        kinds = {frozenset[Expr](): keys}
        for pattern in form.patterns:
            split = {m | {pattern}: ex.both(k, pattern) for m, k in kinds.items()}
            split |= {m: ex.both(k, ex.negate(pattern)) for m, k in kinds.items()}
            kinds = {m: k for m, k in split.items() if self._automaton.shortest(k) is not None}
            if len(kinds) > MAX_KEY_KINDS:
                raise BadRequest("The schema is too complex: too many patternProperties overlap.")
        return ex.alt(
            *(
                ex.cat(ex.lexeme(self._scalar(Strings(language))), self._colon, self._item(node))
                for matched, language in kinds.items()
                if (node := form.value_matching(matched)) != forms.NEVER
            )
        )


def _hit_or_miss(wanted: forms.Contains, hits: int) -> list[tuple[Node, int]]:
    """What the next item may be, each with the tally after it."""
    if wanted.count.most is None:
        return [(forms.ANYTHING, hits)] + [(wanted.node, hits + 1)] * (hits < wanted.count.least)
    miss = (forms.Excluding(wanted.node, wanted.origin),)
    return [(miss, hits), *[(wanted.node, hits + 1)] * (hits < wanted.count.most)]


def _needed(form: Form) -> Iterator[Node]:
    if isinstance(form, Objects):
        yield from map(form.value, form.required)
    elif isinstance(form, Arrays):
        yield from map(form.item, range(min(form.count.least, len(form.prefix) + 1)))
