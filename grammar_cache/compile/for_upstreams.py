"""Grammars for a sidecar, which sees text and no tokens. Another server computes the masks."""

from dataclasses import replace

from endstop.contract.constraint import Constraint, GrammarText, JsonSchema, Plan, StructuralTag
from endstop.contract.errors import BadRequest
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.compile.compiler import (
    MEMORY_PER_STORED_BYTE,
    Compiler,
    as_bad_requests,
    grammar_of,
)
from endstop.grammar_cache.compile.translation import is_lark, translate
from endstop.grammar_cache.decode.guides import Grammar
from endstop.grammar_cache.decode.masking import Masks
from endstop.grammar_cache.decode.tracking import Tracker
from endstop.grammar_cache.gbnf.writer import Portable
from endstop.grammar_cache.language import stored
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
            grammar = Portable(root, rules, keep_counts=isinstance(shape, GrammarText))
        loosened = ("large bounds",) * grammar.loosened + ("properties",) * bool(relaxed)
        checked = isinstance(shape, JsonSchema) or (
            isinstance(shape, StructuralTag) and shape.checked
        )
        if grammar.loosened and not checked:
            raise BadRequest(
                "The constraint is too large for an upstream's grammar: it has a count over "
                "1,000, or lookaheads that need over 2,000 states."
            )
        if translation.quotes and not checked:
            raise BadRequest(f"A sidecar enforces {QUOTE} by the final check, and a tag has none.")
        if translation.left_to_masks and not checked:
            keyword = translation.left_to_masks[0]
            raise BadRequest(
                f"A sidecar enforces {keyword} by the final check, and a tag has none."
            )
        if relaxed and not checked:
            # With no final check, only the schema's own order keeps a key from coming twice.
            [plan] = self.plans(replace(constraint, strict_property_order=True))
            return [
                replace(plan, key=plan_key(constraint, BYTES, "upstream"), constraint=constraint)
            ]
        key = plan_key(constraint, BYTES, "upstream")
        loosened += translation.left_to_masks + (QUOTE,) * translation.quotes
        known = (translation.loosened + loosened, translation.value_types, translation.quotes)
        return [Plan(key, constraint, "upstream", grammar.text, *known)]

    def compile(self, plan: Plan) -> bytes:
        if plan.backend != "upstream":
            return super().compile(plan)
        return stored.to_bytes(translate(plan.constraint, False).language)

    def load(self, plan: Plan, compiled: bytes) -> Grammar:
        if plan.backend != "upstream":
            return super().load(plan, compiled)
        with as_bad_requests():
            masks = Masks(self.tokens, Tracker(language := stored.from_bytes(compiled)))
            return grammar_of(masks, None, MEMORY_PER_STORED_BYTE * len(compiled), language)
