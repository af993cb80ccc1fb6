"""Subtracts one form from another. `not`, `else` and `oneOf` are built on this."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.schema import forms
from endstop.grammar_cache.schema.document import Origin
from endstop.grammar_cache.schema.forms import (
    NEVER,
    Arrays,
    Count,
    Excluding,
    Form,
    Node,
    Numbers,
    Objects,
    Strings,
    Values,
    all_of,
)


@dataclass(frozen=True)
class Subtraction:
    origin: Origin
    is_empty: Callable[[Node], bool]

    def __call__(self, a: Form, b: Form) -> list[Form] | None:
        """The values of `a` that aren't in `b`, as pieces that may overlap or be empty.

        Returns None if forms can't describe the whole difference.
        """
        match a, b:
            case Values(), _:
                texts = a.texts - forms.allowed(a, b)
                return [replace(a, texts=texts)] if texts else []
            case Strings(), Values():
                unwanted = ex.words(map(json.loads, forms.allowed(b, a)))
                return [replace(a, language=ex.both(a.language, ex.negate(unwanted)))]
            case Strings(), Strings():
                mismatched = replace(a, language=ex.both(a.language, ex.negate(b.language)))
                return [mismatched, *(replace(a, count=a.count & c) for c in b.count.outside())]
            case Numbers(), Values():
                return [replace(a, holes=a.holes.union(map(Fraction, forms.allowed(b, a))))]
            case Numbers(), Numbers():
                return self._numbers(a, b)
            case Arrays(), Arrays():
                return self._arrays(a, b)
            case Objects(), Objects():
                return self._objects(a, b)
        return [a]

    def _only_in(self, mine: Node, theirs: Node) -> Node | None:
        """The values that `mine` allows and `theirs` refuses, or None if there are none."""
        if set(theirs) <= set(mine):
            return None
        node = all_of(mine, (Excluding(theirs, self.origin),))
        return None if self.is_empty(node) else node

    def _numbers(self, a: Numbers, b: Numbers) -> list[Form]:
        outside = []
        if b.low:
            outside.append(Numbers(high=(b.low[0], b.low[1] - 1)))
        if b.high:
            outside.append(Numbers(low=(b.high[0], b.high[1] + 1)))
        if b.step and not (a.step and a.step % b.step == 0):
            outside.append(Numbers(avoided_steps=frozenset({(b.step, self.origin)})))
        outside += (Numbers(step=step, step_origin=origin) for step, origin in b.avoided_steps)
        outside += (Numbers((hole, 0), (hole, 0)) for hole in sorted(b.holes))
        return [piece for other in outside if (piece := forms.intersect(a, other))]

    def _arrays(self, a: Arrays, b: Arrays) -> list[Form] | None:
        def containing(node: Node, count: Count) -> Arrays:
            return replace(a, contains=(*a.contains, forms.Contains(node, count, self.origin)))

        pieces: list[Form] = [replace(a, count=a.count & count) for count in b.count.outside()]
        width = max(len(a.prefix), len(b.prefix))
        items = tuple(map(a.item, range(width)))
        for index in range(width):
            if node := self._only_in(items[index], b.item(index)):
                prefix = (*items[:index], node, *items[index + 1 :])
                pieces.append(replace(a, prefix=prefix, count=a.count & Count(index + 1)))
        for wanted in b.contains:
            pieces += (containing(wanted.node, count) for count in wanted.count.outside())
        whole = bool(a.unique or not b.unique)
        if node := self._only_in(a.item(width), b.item(width)):
            if width or self.is_empty(all_of(a.item(width), b.item(width))):
                whole = whole and self.is_empty(all_of(a.item(width), b.item(width)))
                pieces.append(replace(a, prefix=(*items, node), count=a.count & Count(width + 1)))
            else:
                pieces.append(containing(node, Count(1)))
        return pieces if whole else None

    def _objects(self, a: Objects, b: Objects) -> list[Form] | None:
        pieces: list[Form] = [
            a.with_member(name, NEVER) for name in b.required if name not in a.required
        ]
        for name in dict.fromkeys(a.names + b.names):
            if node := self._only_in(a.value(name), b.value(name)):
                pieces.append(a.with_member(name, node))
        pieces += [
            replace(a, count=a.count & count, count_origin=self.origin)
            for count in b.count.outside()
        ]
        closed = not a.patterns and a.value_matching(frozenset()) == NEVER
        restricts_others = b.patterns or b.value_matching(frozenset())
        return pieces if not b.keys and (closed or not restricts_others) else None
