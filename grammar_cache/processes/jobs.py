"""What a child process does for the cache."""

from collections.abc import Callable, Sequence
from typing import Any

from endstop.contract.constraint import Constraint, JsonSchema, Plan
from endstop.contract.errors import BadRequest
from endstop.contract.request import Begun
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.grammar_cache.compile.continuing import find_begun
from endstop.grammar_cache.compile.explaining import explain
from endstop.grammar_cache.compile.limits import check_compiled_size, check_depth
from endstop.grammar_cache.validate.checking import (
    CharSpans,
    Violation,
    find_quotes,
    find_violation,
)

_SAMPLE = JsonSchema('{"type":"object","properties":{"a":{"type":"boolean"}},"required":["a"]}')
WARM_UP = Constraint(_SAMPLE)
"""A first compile indexes the vocabulary."""


class Jobs:
    def __init__(self, make_compiler: Callable[[Vocabulary], Compiler], vocabulary: Vocabulary):
        self._compiler = make_compiler(vocabulary)
        self._compiler.compile(self._compiler.plans(WARM_UP)[0])
        find_violation(_SAMPLE.text, "{}")

    def compile(self, wanted: Constraint | Plan, max_depth: int) -> tuple[Plan, bytes]:
        """Compile a plan, or the first of a constraint's plans that its backend takes."""
        if isinstance(wanted, Constraint):
            check_depth(wanted, max_depth)
        refusals = []
        for plan in [wanted] if isinstance(wanted, Plan) else self._compiler.plans(wanted):
            try:
                check_compiled_size(plan, compiled := self._compiler.compile(plan))
                return plan, compiled
            except BadRequest as error:
                refusals.append(error)
        raise refusals[0]

    def explain(
        self, plan: Plan, examples: Sequence[str] | None, source: str | None
    ) -> dict[str, Any]:
        return explain(self._compiler, plan, examples, source)

    def find_begun(
        self, plan: Plan, source: str, message: str, starts: Sequence[int], required: bool
    ) -> Begun | None:
        return find_begun(self._compiler, plan, source, message, starts, required)

    def check(self, schema: str, document: str) -> Violation | None:
        return find_violation(schema, document)

    def find_quotes(self, schema: str, document: str, source: str) -> Violation | CharSpans:
        return find_quotes(schema, document, source)
