"""Real grammars over real vocabularies, for tests."""

import json
from functools import cache
from itertools import permutations, product

from transformers import AutoTokenizer

from endstop.contract.constraint import Constraint, JsonSchema, Shape
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.grammar_cache.compile.translation import translate
from endstop.grammar_cache.decode.guides import without_repeats
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from endstop.grammar_cache.decode.tracking import Tracker
from endstop.grammar_cache.language.automaton import Automaton
from loadtest.replay import follow
from tests.conftest import SMOL
from tests.tokenizers import sentencepiece_like

BACKENDS = ["xgrammar", "llguidance", "outlines"]


class Bench:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.vocabulary = read_vocabulary(tokenizer, frozenset({tokenizer.eos_token_id}))
        self.compiler = Compiler(self.vocabulary)

    def plan(self, shape, **options):
        """`shape` may be a schema as Python data."""
        shape = shape if isinstance(shape, Shape) else JsonSchema(json.dumps(shape))
        return self.compiler.plans(Constraint(shape, **options))[0]

    def load(self, plan):
        return self.compiler.load(plan, self.compiler.compile(plan))

    def grammar(self, shape, **options):
        return self.load(self.plan(shape, **options))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def accepts(self, grammar, text):
        """Whether the masks allow the tokenizer's own spelling of the text."""
        return follow(grammar.guide(None), self.encode(text), [])


@cache
def small():
    return Bench(sentencepiece_like())


@cache
def smol():
    return Bench(AutoTokenizer.from_pretrained(SMOL))


class Reader:
    """A constraint's language, read directly, with no backend or vocabulary."""

    def __init__(self, shape, **options):
        shape = shape if isinstance(shape, Shape) else JsonSchema(json.dumps(shape))
        translation = translate(Constraint(shape, **options), False)
        self.language, self.loosened = translation.language, translation.loosened
        self._automaton = Automaton(self.language.rules)
        self._tracker = without_repeats(Tracker(self.language))

    def reads(self, text):
        matches, tracker = self._automaton.matches(self.language.root, text), self._tracker
        if matches and tracker.openings:
            return tracker.after(tracker.start, text.encode()).complete
        return matches

    def allows(self, value):
        return self.reads(json.dumps(value, ensure_ascii=False))


def orderings(value):
    if isinstance(value, list):
        yield from map(list, product(*map(orderings, value)))
    elif isinstance(value, dict):
        for keys in permutations(value):
            for items in product(*(orderings(value[key]) for key in keys)):
                yield dict(zip(keys, items, strict=True))
    else:
        yield value


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}
