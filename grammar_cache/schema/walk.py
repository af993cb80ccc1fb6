"""Computes a node's cases: follows references, and applies `allOf`, `anyOf`, `not` and the like."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.language.automaton import Automaton
from endstop.grammar_cache.schema import forms
from endstop.grammar_cache.schema.dialect import QUOTE
from endstop.grammar_cache.schema.document import REFERENCES, Document, Origin, Subschema
from endstop.grammar_cache.schema.forms import (
    NEVER,
    Arrays,
    Case,
    Excluding,
    Form,
    Intent,
    Node,
    Numbers,
    Objects,
    Strings,
    Term,
)
from endstop.grammar_cache.schema.keywords import literal_cases, own_cases
from endstop.grammar_cache.schema.narrowing import narrowed
from endstop.grammar_cache.schema.subtraction import Subtraction

MAX_CASES = 128
"""A keyword that would give a value more cases than this is left to the final check."""
MAX_PIECES = 32
MAX_SUBTRACTIONS = 20_000
_MAX_PROOF_DEPTH = 4
"""How many levels down a proof of emptiness may go."""

_ORDERING = {"properties", "allOf", "anyOf", *REFERENCES}
_EVERYTHING = [Case(form) for form in forms.EVERY_FORM]


class _Cycle(BadRequest):
    pass


class Walk:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[Hashable, list[Case]] = {}
        self._open: set[Hashable] = set()
        self._empty: dict[Node, bool] = {}
        self._depth = 0
        self._subtractions = 0
        self._automaton = Automaton()

    def root(self) -> Node:
        return (self._document.root(),)

    def cases(self, node: Node, narrow: bool = False) -> list[Case]:
        """The node's cases, with all exclusions subtracted.

        `narrow` keeps only the types and properties that the schema names.
        """
        return self._memoised((node, narrow), node, lambda: self._resolve(node, narrow))

    def is_empty(self, node: Node) -> bool:
        """Whether the node provably allows no value. False if that can't be proved."""
        if node not in self._empty and self._depth < _MAX_PROOF_DEPTH:
            self._depth += 1
            try:
                self._empty[node] = all(self._is_empty_form(case.form) for case in self.cases(node))
            except _Cycle:
                return False
            finally:
                self._depth -= 1
        return self._empty.get(node, node == NEVER)

    def _is_empty_form(self, form: Form) -> bool:
        match form:
            case Strings():
                return self._automaton.shortest(form.whole) is None
            case Numbers():
                return bool(form.low and form.high and form.low > form.high) or any(
                    form.step and form.step % step == 0 for step, _ in form.avoided_steps
                )
            case Arrays() | Objects():
                return not form.count or any(map(self.is_empty, forms.required_nodes(form)))
        return False

    def _memoised(self, key: Hashable, node: Node, work: Callable[[], list[Case]]) -> list[Case]:
        if key not in self._known:
            if key in self._open:
                raise _Cycle(
                    f"The schema at {pointer_of(node)} refers to itself without describing a "
                    "value. A recursive `$ref` must be inside a property or an item."
                )
            self._open.add(key)
            try:
                self._known[key] = work()
            finally:
                self._open.remove(key)
        return self._known[key]

    def _resolve(self, node: Node, narrow: bool) -> list[Case]:
        cases = _EVERYTHING
        for term in node:
            where = term.origin("allOf") if isinstance(term, Subschema) else Origin("", "enum")
            cases = self._intersect(cases, self._term(term), where)
        if narrow:
            cases = narrowed(cases, self._is_empty_form)
        resolved = []
        for case in cases:
            pieces = [replace(case, excluded=())]
            for excluding in case.excluded:
                pieces = self._exclude(pieces, excluding)
            resolved += pieces
        return list(dict.fromkeys(resolved))

    def _exclude(self, cases: list[Case], excluding: Excluding) -> list[Case]:
        if not excluding.node:
            return []
        origin = excluding.origin
        for unwanted in self.cases(excluding.node):
            pieces = [piece for case in cases for piece in self._subtract(case, unwanted, origin)]
            pieces = list(dict.fromkeys(pieces))
            cases = pieces if len(pieces) <= MAX_PIECES else [c.loosening(origin) for c in cases]
        return cases

    def _subtract(self, case: Case, unwanted: Case, origin: Origin) -> list[Case]:
        self._subtractions += 1
        if (shared := forms.intersect(case.form, unwanted.form)) is None:
            return [case]
        if self._subtractions > MAX_SUBTRACTIONS:
            return [case.loosening(origin)]
        if self._is_empty_form(shared):
            return [case]
        pieces = Subtraction(origin, self.is_empty)(case.form, unwanted.form)
        if unwanted.loosened or pieces is None:
            return [case.loosening(origin)]
        return [replace(case, form=form) for form in pieces if not self._is_empty_form(form)]

    def _term(self, term: Term) -> list[Case]:
        match term:
            case Excluding():
                return [Case(form, excluded=(term,)) for form in forms.EVERY_FORM]
            case forms.Exactly():
                return literal_cases([term.value])
            case forms.Shallow(depth=0):
                return [case for case in _EVERYTHING if not isinstance(case.form, Arrays | Objects)]
            case forms.Shallow():
                inner = (forms.Shallow(term.depth - 1),)
                return [
                    *self._term(*inner),
                    Case(Arrays(rest=inner)),
                    Case(Objects().with_others(inner, [])),
                ]
        return self._memoised(term, (term,), lambda: self._subschema_cases(term))

    def _node(self, parent: Subschema, schema: Any) -> Node:
        if schema is False:
            return NEVER
        subschema = self._document.inside(parent, schema)
        return (subschema,) if subschema.keywords or subschema.implied else ()

    def _subschema_cases(self, subschema: Subschema) -> list[Case]:
        own = own_cases(subschema, partial(self._node, subschema))
        # Properties keep the order in which the author wrote them, even across `allOf`.
        # A `oneOf` or a condition only chooses among those properties, so it is applied last.
        order = {key: (key not in _ORDERING, index) for index, key in enumerate(subschema.keywords)}
        factors = sorted(
            [("properties", own), *self._applicators(subschema)],
            key=lambda f: order.get(f[0], (False, -1)),
        )
        cases = _EVERYTHING
        for keyword, factor in factors:
            origin = subschema.origin(keyword)
            cases = self._intersect(cases, factor, origin, essential=factor is own)
        cases = [replace(case, form=self._unevaluated(subschema, case.form)) for case in cases]
        for keyword, implied in subschema.implied.items():
            factor = _as_test(self._inside(subschema, implied))
            cases = self._intersect(cases, factor, subschema.origin(keyword))
        if QUOTE in order and cases and not any(forms.quote_of(case.form) for case in cases):
            raise BadRequest(
                f"{subschema.origin(QUOTE)} applies only to a string or a number. "
                "To quote a list's items, put it in `items`."
            )
        return [*cases, Case(forms.NULL, Intent.NAMED)] if "nullable" in order else cases

    def _applicators(self, subschema: Subschema) -> Iterator[tuple[str, list[Case]]]:
        """For each keyword that brings in other schemas, the cases that it allows."""
        for keyword, value in subschema.keywords.items():
            origin = subschema.origin(keyword)
            if keyword in REFERENCES:
                cases = self._term(self._document.follow(subschema, keyword))
                # What a dynamic reference means depends on the path that led to it.
                yield keyword, cases if keyword == "$ref" else [c.loosening(origin) for c in cases]
            elif keyword in ("enum", "const"):
                members = value if keyword == "enum" else [value]
                yield keyword, literal_cases(members, subschema.keywords.get("type", ()))
            elif keyword == "allOf":
                yield from ((keyword, self._inside(subschema, schema)) for schema in value)
            elif keyword == "anyOf":
                yield keyword, self._any_of([self._branch(subschema, s) for s in value], origin)
            elif keyword == "oneOf":
                yield keyword, list(self._one_of(subschema, value))
            elif keyword == "not":
                yield keyword, self._term(Excluding(self._node(subschema, value), origin))
            elif keyword == "if" and (
                self._document.has_unevaluated or subschema.keywords.keys() & {"then", "else"}
            ):
                yield keyword, _without_gates(self._conditional(subschema))
            elif keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
                for name, needs in value.items():
                    yield keyword, self._dependent(subschema, origin, name, needs)

    def _inside(self, parent: Subschema, schema: Any) -> list[Case]:
        return self._term(self._document.inside(parent, schema))

    def _branch(self, parent: Subschema, schema: Any) -> list[Case]:
        """A branch of a union fixes the order only of the keys that it lists itself."""
        cases = self._inside(parent, schema)
        return _map_objects(cases, lambda f: replace(f, gates=f.gates.intersection(f.listed)))

    def _any_of(self, branches: list[list[Case]], origin: Origin) -> list[Case]:
        cases = [case for branch in branches for case in branch]
        if not self._document.has_unevaluated:
            return cases
        # `unevaluated*` depends on all the branches that match, so each combination is a case.
        so_far: list[Case] = []
        for branch in branches:
            own = [case for case in branch if isinstance(case.form, Arrays | Objects)]
            shared = filter(None, (a.intersect(b) for a in so_far for b in own))
            so_far += [*own, *(case for case in shared if not self._is_empty_form(case.form))]
            if len(so_far) > max(MAX_PIECES, len(cases)):
                return [_listing_keys(case, cases).loosening(origin) for case in cases]
        return list(dict.fromkeys(cases + so_far))

    def _one_of(self, subschema: Subschema, schemas: list[Any]) -> Iterator[Case]:
        branches = [
            Excluding(self._node(subschema, schema), subschema.origin("oneOf"))
            for schema in schemas
        ]
        for index, schema in enumerate(schemas):
            others = (*branches[:index], *branches[index + 1 :])
            for case in self._branch(subschema, schema):
                yield replace(case, excluded=case.excluded + others)

    def _conditional(self, subschema: Subschema) -> list[Case]:
        keywords, origin = subschema.keywords, subschema.origin("if")
        holds = _as_test(self._inside(subschema, keywords["if"]))
        fails = self._term(Excluding(self._node(subschema, keywords["if"]), origin))
        return [
            *self._intersect(holds, self._inside(subschema, keywords.get("then", True)), origin),
            *self._intersect(fails, self._inside(subschema, keywords.get("else", True)), origin),
        ]

    def _dependent(self, subschema: Subschema, origin: Origin, name: str, needs: Any) -> list[Case]:
        if isinstance(needs, list):
            present = [Case(Objects(required=(name, *needs)))]
        else:
            needed = _without_gates(self._inside(subschema, needs))
            present = self._intersect([Case(Objects(required=(name,)))], needed, origin)
        other_types = (case for case in _EVERYTHING if not isinstance(case.form, Objects))
        return [*other_types, Case(Objects().with_member(name, NEVER)), *present]

    def _unevaluated(self, subschema: Subschema, form: Form) -> Form:
        keywords = subschema.keywords
        if isinstance(form, Objects) and "unevaluatedProperties" in keywords:
            if form.constrains_other_keys:
                return form
            other = self._node(subschema, keywords["unevaluatedProperties"])
            return form.with_others(other, form.listed)
        if isinstance(form, Arrays) and "unevaluatedItems" in keywords and form.rest is None:
            rest = self._node(subschema, keywords["unevaluatedItems"])
            if form.contains:
                # An item that a `contains` matches is allowed too. De Morgan's law gives the union.
                origin = subschema.origin("unevaluatedItems")
                options = (rest, *(wanted.node for wanted in form.contains))
                rest = (Excluding(tuple(Excluding(node, origin) for node in options), origin),)
            return replace(form, rest=rest)
        return form

    def _intersect(
        self, left: list[Case], right: list[Case], origin: Origin, essential: bool = False
    ) -> list[Case]:
        if left is _EVERYTHING:
            return right
        limit = max(MAX_CASES, len(left), len(right))
        met: dict[Case, None] = {}
        prune = len(left) > 4 and len(right) > 1
        for a in left:
            for case in filter(None, map(a.intersect, right)):
                if not (prune and self._is_empty_form(case.form)):
                    met[case] = None
            if len(met) > limit and not essential:
                return [_listing_keys(case, right).loosening(origin) for case in left]
        return list(met)


def _map_objects(cases: list[Case], change: Callable[[Objects], Objects]) -> list[Case]:
    return [replace(c, form=change(c.form)) if isinstance(c.form, Objects) else c for c in cases]


def _as_test(cases: list[Case]) -> list[Case]:
    """Mark the cases as a mere condition, whose types and properties narrowing must ignore."""
    cases = _map_objects(cases, lambda form: replace(form, lists_properties=False))
    return [replace(case, intent=Intent.NONE) for case in cases]


def _without_gates(cases: list[Case]) -> list[Case]:
    """A conditionally required key may come anywhere, like an optional one."""
    return _map_objects(cases, lambda form: replace(form, gates=frozenset()))


def _listing_keys(case: Case, others: list[Case]) -> Case:
    """The case with the others' keys listed too, so that narrowing doesn't forbid them."""
    objects = [other.form for other in others if isinstance(other.form, Objects)]
    names = {name: forms.ANYTHING for form in objects for name in form.names}
    patterns = {pattern: forms.ANYTHING for form in objects for pattern in form.patterns}
    listing = Case(Objects((forms.Clause(names, tuple(patterns.items())),)))
    return case.intersect(listing) or case


def pointer_of(node: Node) -> str:
    return "#" + next((term.pointer for term in node if isinstance(term, Subschema)), "")
