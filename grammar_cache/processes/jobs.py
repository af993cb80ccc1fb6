"""The jobs that child processes run. Each takes the fork server's compiler as its first argument.

The fork server imports this module, so a new child has every job's imports done.
"""

from collections.abc import Callable

from endstop.contract.constraint import Constraint, JsonSchema, Plan
from endstop.contract.errors import BadRequest
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.grammar_cache.compile.continuing import find_begun
from endstop.grammar_cache.compile.explaining import explain
from endstop.grammar_cache.compile.limits import check_compiled_size, check_depth
from endstop.grammar_cache.schema import enums
from endstop.grammar_cache.validate import checking
from endstop.grammar_cache.validate.checking import CharSpans, Violation

__all__ = ["check", "compile_first", "explain", "find_begun", "find_enums", "find_quotes"]

_SAMPLE = JsonSchema('{"type":"object","properties":{"a":{"type":"boolean"}},"required":["a"]}')
WARM_UP = Constraint(_SAMPLE)


def warm_compiler(make: Callable[[Vocabulary], Compiler], vocabulary: Vocabulary) -> Compiler:
    """Runs in the fork server. The first compile indexes the vocabulary for all children."""
    compiler = make(vocabulary)
    compiler.compile(compiler.plans(WARM_UP)[0])
    checking.find_violation(_SAMPLE.text, "{}")
    return compiler


def compile_first(compiler: Compiler, wanted: Constraint | Plan, depth: int) -> tuple[Plan, bytes]:
    """Compile a plan, or the first of a constraint's plans that its backend accepts."""
    if isinstance(wanted, Constraint):
        check_depth(wanted, depth)
    refusals = []
    for plan in [wanted] if isinstance(wanted, Plan) else compiler.plans(wanted):
        try:
            check_compiled_size(plan, compiled := compiler.compile(plan))
            return plan, compiled
        except BadRequest as error:
            refusals.append(error)
    raise refusals[0]


def check(_: Compiler, schema: str, document: str) -> Violation | None:
    return checking.find_violation(schema, document)


def find_enums(
    _: Compiler, schema: str, document: str, narrow: bool, most: int
) -> dict[str, enums.Members]:
    return enums.find_enums(schema, document, narrow, most)


def find_quotes(_: Compiler, schema: str, document: str, source: str) -> Violation | CharSpans:
    return checking.find_quotes(schema, document, source)
