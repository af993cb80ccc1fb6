"""Lets a union's discriminator come first, so that no other key commits the model to a branch."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from endstop.grammar_cache.schema.forms import ANYTHING, Case, Clause, Form, Node, Objects, Values


def discriminators_first(forms: list[Form], cases_of: Callable[[Node], list[Case]]) -> list[Form]:
    """A tag is a required key with literal values, which differ between the union's objects."""
    objects = [form for form in forms if isinstance(form, Objects)]
    if len(objects) < 2:
        return forms
    choices = defaultdict(set)
    for form in objects:
        for name in form.required:
            values = frozenset(case.form for case in cases_of(form.value(name)))
            if values and all(isinstance(each, Values) for each in values):
                choices[name].add(values)
    tags = {name for name, found in choices.items() if len(found) > 1}
    return [_leading(form, tags) if isinstance(form, Objects) else form for form in forms]


def _leading(form: Objects, tags: set[str]) -> Objects:
    """Move the tags first, but not as gates, so that the schema's own order is still allowed."""
    tags = tags.intersection(form.required)
    names = sorted(form.names, key=lambda name: name not in tags)
    if names == form.names:
        return form
    order = Clause(dict.fromkeys(names, ANYTHING))
    return replace(form, clauses=(order, *form.clauses), gates=form.gates - tags)
