"""Writes the grammar of a schema's documents, from its cases."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import Automaton
from endstop.grammar_cache.language.builder import RuleBuilder
from endstop.grammar_cache.language.expressions import NOTHING, Expr
from endstop.grammar_cache.language.notation import Inexpressible, with_fewer_intersections
from endstop.grammar_cache.lowering.arrays import items
from endstop.grammar_cache.lowering.key_order import discriminators_first
from endstop.grammar_cache.lowering.lists import Lists
from endstop.grammar_cache.lowering.numerals import loosened_numerals, numerals
from endstop.grammar_cache.lowering.objects import MemberGrammar, Members
from endstop.grammar_cache.lowering.quotes import by_type
from endstop.grammar_cache.lowering.spellings import JsonSpelling
from endstop.grammar_cache.schema.document import Origin, Subschema
from endstop.grammar_cache.schema.forms import (
    Arrays,
    Form,
    Node,
    Numbers,
    Objects,
    Scalars,
    Shallow,
    Strings,
    Values,
    allowed,
    quote_of,
    required_nodes,
)
from endstop.grammar_cache.schema.walk import Walk, pointer_of

FLAT_DEPTH = 1
MAX_UNORDERED = 5


@dataclass(frozen=True)
class Style:
    gap: Expr | None
    """What may lie between two JSON tokens. None is one line, with `", "` and `": "`."""
    narrow: bool
    """Allow only the properties and types that the schema names."""
    ordered: bool
    """Keep even optional keys in the schema's order."""
    flat: bool
    """Limit the nesting of unconstrained values, so that the grammar fits in one regex."""
    gated: bool = True
    """Keep required keys in the schema's order."""
    spelling: JsonSpelling = field(default_factory=JsonSpelling)
    quoting: bool = False
    """Constrain `x-quote` values to a source. Otherwise they are like any other value."""


class Lowering:
    def __init__(self, walk: Walk, style: Style, rules: RuleBuilder) -> None:
        self.style = style
        self.lists = Lists(style.gap, rules)
        self.loosened = self.lists.loosened
        self._walk = walk
        self.rules = rules
        self.lexes_greedily = True
        """Whether a greedy lexer reads every document correctly."""
        self.has_quotes = False
        self.value_types = defaultdict[str | None, set[str]](set)
        """Each tagged argument's types, which its text doesn't show. None is any unlisted key."""
        self._automaton = Automaton()
        self.scalar, self.forms = cache(self._scalar), cache(self._forms)

    def root(self, node: Node) -> Expr:
        return self.value(node)

    def value(self, node: Node) -> Expr:
        forms = self.forms((Shallow(FLAT_DEPTH),) if self.style.flat and not node else node)
        scalars = (self.scalar(form) for form in forms if not isinstance(form, Arrays | Objects))
        value = ex.alt(ex.lexeme(ex.alt(*scalars)), *self.containers(forms))
        return with_null_filler(value, forms)

    def containers(self, forms: list[Form]) -> list[Expr]:
        several = sum(isinstance(form, Objects) for form in forms) > 1
        return [self._container(f, several) for f in forms if isinstance(f, Arrays | Objects)]

    def members(self, form: Objects, in_union: bool, lists: Lists, member: MemberGrammar) -> Expr:
        style = self.style
        # In a union of small objects, a model may want to write the discriminating key first.
        any_order = in_union and not style.narrow and len(form.names) <= MAX_UNORDERED
        gated = style.gated and not any_order
        members = Members(form, _key_language(self.forms(form.keys)), lists, member)
        return members.grammar(gated, style.ordered, style.narrow, style.flat)

    def _json_member(self, key: str | Expr, node: Node) -> tuple[Expr, Expr]:
        rest = ex.cat(self.lists.colon, self.value(node), self.lists.gap)
        return self.style.spelling.key(key), rest

    def _forms(self, node: Node) -> list[Form]:
        cases = self._walk.cases(node, self.style.narrow)
        self.loosened.update(*(case.loosened for case in cases))
        forms = [case.form for case in cases]
        self.has_quotes |= any(map(quote_of, forms))
        if self.style.quoting:
            forms = [part for form in forms for part in by_type(form)]
        elif self.has_quotes:
            forms = [replace(f, quote=None) if isinstance(f, Scalars) else f for f in forms]
        return forms if self.style.ordered else discriminators_first(forms, self._walk.cases)

    def locate_unsatisfiable(self, node: Node, automaton: Automaton) -> str:
        """The pointer and keywords of the innermost required value that is unsatisfiable."""
        seen = set()
        while node not in seen:
            seen.add(node)
            needed = (child for form in self.forms(node) for child in required_nodes(form))
            dead = (child for child in needed if automaton.shortest(self.value(child)) is None)
            node = next((child for child in dead if pointer_of(child) != "#"), node)
        keywords = dict.fromkeys(
            k for term in node if isinstance(term, Subschema) for k in term.keywords
        )
        return f"{pointer_of(node)} ({', '.join(keywords)})"

    def _scalar(self, form: Scalars) -> Expr:
        if form.quote and not isinstance(form, Strings):
            rule = ex.QuoteRule(form.quote.pointer, "number", follower=",", least=1, most=None)
            return ex.source_run(self._scalar(replace(form, quote=None)), rule)
        if isinstance(form, Values):
            return self.style.spelling.values(form)
        if isinstance(form, Strings):
            if isinstance(form.whole, ex.And) and len(form.whole.parts) > 2 and not form.quote:
                # With several lookaheads, llguidance hits its work limit in the middle of a reply.
                form = Strings(with_fewer_intersections(form.whole))
            is_empty = self._automaton.shortest(form.whole) is None
            return NOTHING if is_empty else self.style.spelling.string(form)
        return self._numbers(form)

    def _numbers(self, form: Numbers) -> Expr:
        try:
            spelled = numerals(form)
        except Inexpressible:
            self.loosened.add(form.step_origin or Origin("", "multipleOf"))
            spelled = loosened_numerals(form)
        for step, origin in sorted(form.avoided_steps):
            multiples = Numbers(step=Fraction(step.numerator) if form.integer else step)
            try:
                unwanted = numerals(replace(multiples, integer=form.integer, low=form.low))
                spelled = ex.both(spelled, ex.negate(unwanted))
            except Inexpressible:
                self.loosened.add(origin)
            # Only an integer has so few spellings that all of a multiple's are known.
            if not form.integer:
                self.loosened.add(origin)
        return NOTHING if self._automaton.shortest(spelled) is None else spelled

    def _container(self, form: Arrays | Objects, in_union: bool) -> Expr:
        def build() -> Expr:
            if isinstance(form, Arrays):
                brackets, inside = "[]", items(form, self.lists, self.value, self.style.quoting)
            else:
                brackets, inside = "{}", self.members(form, in_union, self.lists, self._json_member)
            return ex.cat(ex.text(brackets[0]), inside, ex.text(brackets[1]))

        return self.rules.rule((self, form, in_union), build)


def with_null_filler(value: Expr, forms: list[Form], end: str = "") -> Expr:
    """Make a closing write null if it can, since any other filler could pass for an answer."""
    nullable = any(isinstance(form, Values) and "null" in form.texts for form in forms)
    return ex.filled(value, "null" + end) if nullable else value


def _key_language(forms: list[Form]) -> Expr:
    found = []
    for form in forms:
        if quote := quote_of(form):
            raise BadRequest(f"A key can't be quoted, so remove {quote} from `propertyNames`.")
        if isinstance(form, Strings):
            found.append(form.whole)
        elif isinstance(form, Values):
            found.append(ex.words(map(json.loads, allowed(form, Strings()))))
    return ex.alt(*found)
