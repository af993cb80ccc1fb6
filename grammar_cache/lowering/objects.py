"""The grammar between an object's braces."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, replace

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import Automaton
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, Expr
from endstop.grammar_cache.lowering.lists import MAX_STATES, Lists
from endstop.grammar_cache.schema import forms
from endstop.grammar_cache.schema.document import Origin
from endstop.grammar_cache.schema.forms import Count, Objects
from endstop.grammar_cache.schema.walk import pointer_of

MAX_KEY_KINDS = 64

MemberGrammar = Callable[[str | Expr, forms.Node], tuple[Expr, Expr]]
"""Takes a listed key, or a language of other keys. Gives the grammar of the key and of the rest."""
_State = tuple[int, int, bool]
"""In an ordered object: the next name's index, the member count, and if a name was just skipped."""


class Members:
    def __init__(self, form: Objects, keys: Expr, lists: Lists, member: MemberGrammar) -> None:
        """`keys` is the language of the keys that `propertyNames` allows."""
        self._form = form
        self._lists = lists
        self._member = member
        self._automaton = Automaton()
        names, required = form.names, set(form.required)
        self._named = [
            ex.cat(*member(name, form.value(name)))
            if keys is ex.ANY_TEXT or self._automaton.matches(keys, name)
            else NOTHING
            for name in names
        ]
        self._required = frozenset(index for index, name in enumerate(names) if name in required)
        self._gates = frozenset(index for index, name in enumerate(names) if name in form.gates)
        self._others = self._other_kinds(ex.both(keys, ex.negate(ex.words(names))))
        self._other = ex.alt(*(ex.cat(key, rest) for key, rest in self._others))

    def grammar(self, gated: bool, ordered: bool, narrow: bool, flat: bool) -> Expr:
        """The grammar between the braces. The flags are those of `values.Style`."""
        inside = ex.cat(self._lists.gap, self._members(gated, ordered, narrow, flat))
        if not self._others:
            return inside
        if self._form.count.least > len(self._required) + 1:
            self._lists.left_to_masks.add("minProperties")
        return self._lists.without_repeats(inside, demanding=self._form.count.least > 1)

    def _members(self, gated: bool, ordered: bool, narrow: bool, flat: bool) -> Expr:
        count, gates = self._binding_count(), self._gates if gated else frozenset()
        if not ordered and len(gates) < len(self._named):
            order = ex.Order(_bits(self._required), _bits(gates), not narrow, *astuple(count))
            return self._lists.any_order(self._named, self._other, order)
        horizon = min(max(count.least, count.most or 0), len(self._named))
        if horizon > 2 and horizon * len(self._named) > 10 * MAX_STATES:
            self._lists.loosened.add(self._form.count_origin or Origin("", "minProperties"))
            count = Count()
        if count == Count() and flat:
            return self._flat()
        return self._ordered(count, others_anywhere=count == Count() and not narrow)

    def _binding_count(self) -> Count:
        """The bounds on the number of members, without those that hold anyway."""
        count = self._form.count
        if count.least <= len(self._required):
            count = replace(count, least=0)
        if not self._others and count.reaches(len(self._named)):
            count = replace(count, most=None)
        return count

    def _ordered(self, count: Count, others_anywhere: bool) -> Expr:
        horizon, last_required = max(count.least, count.most or 0), max(self._required, default=-1)

        def moves(state: _State) -> Iterator[tuple[Expr, _State | None]]:
            index, written, skipping = state
            if others_anywhere and self._others and not skipping:
                yield self._other, state
            if index < len(self._named) and count.reaches(written + 1):
                yield self._named[index], (index + 1, min(written + 1, horizon), False)
                if index not in self._required:
                    yield EMPTY, (index + 1, written, others_anywhere)
            elif index == len(self._named) and not others_anywhere:
                yield self._other_series(count.after(written)), None

        return self._lists.machine(
            (0, 0, False), moves, lambda state: state[0] > last_required and state[1] in count
        )

    def _other_series(self, count: Count) -> Expr:
        if len(self._others) == 1:
            return self._lists.distinct_series(*self._others[0], count)
        return self._lists.series(self._other, count)

    def _flat(self) -> Expr:
        """The members as one regex. Inlining `_ordered` would double its size per optional key."""
        comma = self._lists.comma
        first = ex.optional(self._other_series(Count()))
        rest = ex.repeat(ex.cat(comma, self._other))
        for index, member in reversed(list(enumerate(self._named))):
            required = index in self._required
            first = ex.alt(ex.cat(member, rest), NOTHING if required else first)
            rest = ex.cat(ex.repeat(ex.cat(comma, member), int(required), 1), rest)
        return first

    def _other_kinds(self, keys: Expr) -> list[tuple[Expr, Expr]]:
        """A `MemberGrammar` pair for each set of patterns that an unlisted key can match."""
        kinds = {frozenset[Expr](): keys}
        for pattern in self._form.patterns:
            split = {m | {pattern}: ex.both(k, pattern) for m, k in kinds.items()}
            split |= {m: ex.both(k, ex.negate(pattern)) for m, k in kinds.items()}
            kinds = {m: k for m, k in split.items() if self._automaton.shortest(k) is not None}
            if len(kinds) > MAX_KEY_KINDS:
                terms = tuple(t for c in self._form.clauses for _, n in c.patterns for t in n)
                raise BadRequest(
                    f"The schema is too complex: the patternProperties around {pointer_of(terms)} "
                    f"overlap in over {MAX_KEY_KINDS} ways. Use fewer patterns, or anchor them."
                )
        members = (
            self._member(language, node)
            for matched, language in kinds.items()
            if (node := self._form.value_matching(matched)) != forms.NEVER
        )
        return [(key, ex.cat(ex.FRESH, rest)) for key, rest in members]


def _bits(indices: frozenset[int]) -> int:
    return sum(1 << index for index in indices)
