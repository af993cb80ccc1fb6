"""`disable_additional_properties`: allows only the types and keys that a schema names."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from endstop.grammar_cache.schema import forms
from endstop.grammar_cache.schema.forms import NEVER, Case, Form, Intent, Objects

_MAX_COMPARED = 32
"""In a union of more objects than this, no branch is given its siblings' keys."""


def narrowed(cases: list[Case], is_empty: Callable[[Form], bool]) -> list[Case]:
    meant = [case for case in cases if case.intent is not Intent.INCIDENTAL] or cases
    objects = [case for case in meant if isinstance(case.form, Objects)]
    others = objects if len(objects) <= _MAX_COMPARED else []

    def closed(case: Case) -> Case:
        form = case.form
        if not isinstance(form, Objects) or not form.lists_properties or form.constrains_other_keys:
            return case
        names = list(dict.fromkeys([*form.names, *_sibling_keys(case, form, others, is_empty)]))
        if form.count.least > len(names):
            return case
        return replace(case, form=form.with_others(NEVER, names))

    return list(map(closed, meant))


def _sibling_keys(
    case: Case, form: Objects, others: list[Case], is_empty: Callable[[Form], bool]
) -> Iterator[str]:
    """The keys of other branches that can hold at the same time, as in "an email or a phone"."""
    rivals = {each for each in case.excluded if each.origin.keyword == "oneOf"}
    known = set(form.names)
    for other in others:
        assert isinstance(other.form, Objects)
        names = [name for name in other.form.names if name not in known]
        if names and rivals.issubset(other.excluded):
            shared = forms.intersect(form, other.form)
            if shared and not is_empty(shared):
                known.update(names)
                yield from names
