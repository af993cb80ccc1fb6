"""Grammars for a sidecar, which sees text and no tokens. Another server computes the masks."""

from dataclasses import replace

from endstop.contract.constraint import Constraint, GrammarText, JsonSchema, Plan, StructuralTag
from endstop.contract.errors import BadRequest
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.compile.compiler import Compiler, as_bad_requests
from endstop.grammar_cache.compile.translation import is_lark, translate
from endstop.grammar_cache.gbnf.writer import PortableGbnf
from endstop.grammar_cache.language.any_order import free_items
from endstop.grammar_cache.language.expansion import expanded
from endstop.grammar_cache.language.expressions import AnyOrder
from endstop.grammar_cache.schema.dialect import QUOTE
from endstop.grammar_cache.store.keys import plan_key

BYTES = Vocabulary(
    (*(bytes([byte]) for byte in range(256)), b"</s>"), frozenset({256}), frozenset({256})
)
_MAX_FREE_KEYS = 7
"""GBNF needs a rule for each subset of an object's optional keys."""


class TextCompiler(Compiler):
    """A plan's source is the GBNF to send upstream.

    A Lark grammar is compiled by a backend instead, so that replies can be checked by it.
    """

    def plans(self, constraint: Constraint) -> list[Plan]:
        if is_lark(constraint):
            return super().plans(constraint)
        shape, relaxed = constraint.shape, list[AnyOrder]()

        def tracks(items: AnyOrder) -> bool:
            fits = free_items(items) <= _MAX_FREE_KEYS
            relaxed.extend([] if fits else [items])
            return fits

        with as_bad_requests():
            translation = translate(constraint, False)
            root, rules = expanded(translation.language.root, translation.language.rules, tracks)
            grammar = PortableGbnf(root, rules, keep_counts=isinstance(shape, GrammarText))
        loosened = ("large bounds",) * grammar.loosened + ("properties",) * bool(relaxed)
        checked = isinstance(shape, JsonSchema) or (
            isinstance(shape, StructuralTag) and shape.checked
        )
        if grammar.loosened and not checked:
            raise BadRequest(
                "The constraint is too large for an upstream's grammar: it has a count over "
                "1,000, or lookaheads that need over 2,000 states."
            )
        left_to_check = (QUOTE,) * translation.quotes + translation.left_to_masks
        if left_to_check and not checked:
            raise BadRequest(
                f"A sidecar can't enforce {left_to_check[0]} in a structural tag, because a tag "
                "has no final check. Remove the keyword, or send the schema by itself."
            )
        key = plan_key(constraint, BYTES, "upstream")
        if relaxed and not checked:
            # With no final check, only the schema's own order keeps a key from coming twice.
            [plan] = self.plans(replace(constraint, strict_property_order=True))
            return [replace(plan, key=key, constraint=constraint)]
        loosened += translation.left_to_masks + (QUOTE,) * translation.quotes
        known = (translation.loosened + loosened, translation.value_types, translation.quotes)
        return [Plan(key, constraint, "upstream", grammar.text, *known)]
