"""Finds the parts of a schema that no value satisfies, so that a reply can never have them."""

from collections import defaultdict
from collections.abc import Iterator

from endstop.grammar_cache.language.automaton import Automaton
from endstop.grammar_cache.language.builder import RuleBuilder
from endstop.grammar_cache.language.expressions import Expr
from endstop.grammar_cache.lowering.values import Lowering, Style
from endstop.grammar_cache.schema.document import Document, Subschema
from endstop.grammar_cache.schema.forms import Arrays, Form, Node, Objects
from endstop.grammar_cache.schema.walk import Walk


def unsatisfiable_parts(schema: str) -> list[str]:
    """The pointers of the properties and items that have no value in any case of their parent."""
    walk, rules = Walk(document := Document(schema)), RuleBuilder()
    lowering = Lowering(walk, Style(None, narrow=False, ordered=True, flat=False), rules)
    values: dict[Node, Expr] = {}
    uses: dict[Subschema, set[Node]] = defaultdict(set)
    pending = [walk.root()]
    while pending:
        if (node := pending.pop()) not in values:
            values[node] = lowering.value(node)
            for own, whole in (pair for form in lowering.forms(node) for pair in _inside(form)):
                pending.append(whole)
                for term in own:
                    if isinstance(term, Subschema):
                        uses[term].add(whole)
    automaton, written = Automaton(rules.finish()), set(document.subschemas)
    return sorted(
        part.pointer
        for part, nodes in uses.items()
        if part in written and all(automaton.shortest(values[each]) is None for each in nodes)
    )


def _inside(form: Form) -> Iterator[tuple[Node, Node]]:
    """Each schema for an item or property, paired with all the schemas that apply to it."""
    if isinstance(form, Arrays):
        yield from ((node, node) for node in (*form.prefix, form.rest or ()))
    elif isinstance(form, Objects):
        for clause in form.clauses:
            yield from ((own, form.value(name)) for name, own in clause.properties.items())
            others = (clause.other or (), *(node for _, node in clause.patterns))
            yield from ((node, node) for node in others)
