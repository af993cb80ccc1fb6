"""Makes a constraint's plans, compiles a plan to bytes, and loads those bytes as a grammar."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module

from endstop.contract.arguments import ARGUMENT_STYLES
from endstop.contract.constraint import (
    Backend,
    Constraint,
    Enforcer,
    GrammarText,
    Plan,
    Shape,
    StructuralTag,
)
from endstop.contract.errors import BadRequest
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.backends.interface import LARK_MARK, GrammarBackend
from endstop.grammar_cache.compile.translation import is_lark, translate
from endstop.grammar_cache.decode.guides import Grammar
from endstop.grammar_cache.decode.mask_plan import MaskPlan
from endstop.grammar_cache.decode.masking import Masks, TokenTables
from endstop.grammar_cache.decode.tracking import Tracker
from endstop.grammar_cache.language import stored
from endstop.grammar_cache.language.notation import Inexpressible
from endstop.grammar_cache.quotes.binding import QuotingGrammar
from endstop.grammar_cache.store.keys import plan_key

_LIBRARIES = {"xgrammar": "XGrammar", "llguidance": "LLGuidance", "outlines": "Outlines"}
_LARK_RULE = re.compile(r"^[ \t]*[?!]?([a-z_][\w-]*)[^\n:]{0,80}:", re.MULTILINE)
_MEMORY_PER_STORED_BYTE = 20
"""About how much memory a language takes, for each byte of its stored form."""


class Compiler:
    """Plans, compiles and loads in the calling thread, with no cache and no time limit."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._libraries: dict[Backend, GrammarBackend] = {}

    def plans(self, constraint: Constraint) -> list[Plan]:
        """The plans, best first. A later plan is the fallback if the earlier backends refuse."""
        if constraint.backend != "auto":
            return [self._plan(constraint, constraint.backend)]
        # llguidance and xgrammar support different subsets of Lark.
        plan = self._plan(constraint, "llguidance")
        return [plan, self._plan(constraint, "xgrammar")] if is_lark(constraint) else [plan]

    def compile(self, plan: Plan) -> bytes:
        """The slow step. Returns the language on one line, then the backend's compiled form."""
        table = compiled = b""
        with as_bad_requests(plan.backend):
            if plan.backend != "upstream":
                compiled = self._library(plan.backend).compile(plan.source)
            if not is_lark(plan.constraint):
                table = stored.to_bytes(translate(plan.constraint, False).language)
        return table + b"\n" + compiled

    def load(self, plan: Plan, compiled: bytes) -> Grammar:
        """Loading runs in the server, so it does no search: `compile` has done them all."""
        table, _, compiled = compiled.partition(b"\n")
        language = stored.from_bytes(table) if table else None
        matcher, size, mask_plan = None, 0, None
        with as_bad_requests(plan.backend):
            if plan.backend != "upstream":
                library = self._library(plan.backend)
                matcher, size = library.load(plan.source, compiled)
                mask_plan = MaskPlan(library, language) if language else None
            markers = self._markers(plan.constraint.shape)
            masks = Masks(self.tokens, Tracker(language), mask_plan, markers)
            size += _MEMORY_PER_STORED_BYTE * len(table)
            if language and language.quoting:
                return QuotingGrammar(masks, matcher, size, language.quoting)
            return Grammar(masks, matcher, size)

    @cached_property
    def tokens(self) -> TokenTables:
        return TokenTables(self._vocabulary)

    def _plan(self, constraint: Constraint, backend: Backend) -> Plan:
        key = plan_key(constraint, self._vocabulary, backend)
        if isinstance(constraint.shape, GrammarText) and is_lark(constraint):
            return Plan(key, constraint, backend, _lark(constraint.shape.source))
        with as_bad_requests(backend):
            library, translation = self._library(backend), translate(constraint, False)
            language = translate(constraint, not library.recurses).language
            source = library.write(language.root, language.rules)
        known = (translation.loosened, translation.value_types, translation.quotes)
        return Plan(key, constraint, backend, source, *known)

    def _markers(self, shape: Shape) -> list[int]:
        """The special tokens that a structural tag names, such as Mistral's [TOOL_CALLS]."""
        if not isinstance(shape, StructuralTag):
            return []
        # A marker may also be escaped in one of the tag's regexes, or come from an argument style.
        spelled = shape.text + shape.text.replace("\\", "") + str(ARGUMENT_STYLES) * shape.checked
        vocabulary, text = self._vocabulary, spelled.encode()
        named = (t for t in vocabulary.special - vocabulary.eos if vocabulary.tokens[t] in text)
        return [token for token in named if vocabulary.tokens[token]]

    def _library(self, backend: Backend) -> GrammarBackend:
        if backend not in self._libraries:
            module = import_module(f"endstop.grammar_cache.backends.{backend}")
            self._libraries[backend] = getattr(module, _LIBRARIES[backend])(self._vocabulary)
        return self._libraries[backend]


def _lark(source: str) -> str:
    rules = _LARK_RULE.findall(source)
    if rules and "start" not in rules:
        source += f"\nstart: {rules[0]}"  # As in vLLM, the first rule is then the start.
    return source + LARK_MARK


@contextmanager
def as_bad_requests(backend: Enforcer | None = None) -> Iterator[None]:
    try:
        yield
    except Inexpressible as error:
        raise BadRequest(f"The backend {backend} can't enforce this constraint: {error}") from None
    except RecursionError:
        raise BadRequest(
            "The constraint is too deep: a chain of `$ref`s or rules may have about 600 links.",
            code="constraint_too_deep",
        ) from None
    except UnicodeError:
        raise BadRequest("The constraint holds a lone surrogate, which isn't valid text.") from None
