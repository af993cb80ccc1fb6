"""Builds the report of `POST /v1/grammars`: how a constraint is enforced, and what it allows."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from endstop.contract.constraint import Constraint, JsonSchema, Plan
from endstop.grammar_cache.compile.compiler import Compiler, as_bad_requests
from endstop.grammar_cache.compile.translation import is_lark, translate
from endstop.grammar_cache.decode.distinct.searching import DistinctTracker
from endstop.grammar_cache.decode.guides import without_repeats
from endstop.grammar_cache.decode.long_numbers import TOO_LONG, numeral_after
from endstop.grammar_cache.decode.tracking import UNTRACKED, Position, Tracker
from endstop.grammar_cache.lowering.unsatisfiable import unsatisfiable_parts
from endstop.grammar_cache.quotes.binding import QuotingGrammar
from endstop.grammar_cache.schema.advice import Advice, advice
from endstop.grammar_cache.validate.checking import Violation, find_quotes, find_violation

_STRING = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?', re.DOTALL)
_MAX_LISTED = 16
_OPTIONS: list[tuple[dict[str, Any], str]] = [
    ({"whitespace": r"[ \t\r\n]*"}, "`whitespace_pattern` doesn't allow this whitespace"),
    ({"strict_property_order": False}, "`strict_property_order` keeps keys in the schema's order"),
    (
        {"disable_additional_properties": False},
        "`disable_additional_properties` keeps to the keys and types that the schema names",
    ),
]


def explain(
    compiler: Compiler, plan: Plan, examples: Sequence[str] | None, source: str | None = None
) -> dict[str, Any]:
    """Without a `source`, an `x-quote` field is treated as an ordinary value."""
    translation = None if is_lark(plan.constraint) else translate(plan.constraint, False)
    tracker = without_repeats(Tracker(translation.language if translation else None))
    if plan.quotes and source is not None:
        grammar = compiler.load(plan, compiler.compile(plan))
        assert isinstance(grammar, QuotingGrammar)
        tracker = grammar.bind(source).replies.tracker
    shortest = tracker.shortest
    tokens = None if shortest is None else compiler.tokens.speller.tokens(shortest)
    shape, warnings = plan.constraint.shape, list[Advice]()
    if translation and isinstance(shape, JsonSchema):
        warnings += advice(shape.text, translation.keywords, unsatisfiable_parts(shape.text))
    report: dict[str, Any] = {
        "backend": plan.backend,
        "keywords": [
            {"pointer": str(origin)[1:], "keyword": origin.keyword, "enforced_by": how}
            for origin, how in (translation.keywords.items() if translation else ())
        ],
        "shortest_document": None if shortest is None else shortest.decode(),
        "shortest_tokens": None if tokens is None else len(tokens),
        "warnings": warnings,
    }
    if examples is not None:
        with as_bad_requests():
            report["examples"] = [
                _example_report(plan, tracker, text, source)
                if translation
                else _lark_example_report(compiler, plan, text)
                for text in examples
            ]
    return report


def _example_report(plan: Plan, tracker: Tracker, text: str, source: str | None) -> dict[str, Any]:
    offset, position = _follow(tracker, text)
    if offset == len(text) and (position.complete or position is UNTRACKED):
        return {"writable": True}
    if offset < len(text) and tracker.is_viable(tracker.after(position, _bytes(text[offset]))):
        return {"writable": False, "offset": offset, "reason": TOO_LONG}
    found = repr(text[offset : offset + 20]) if offset < len(text) else "the end"
    reason = f"The grammar expects {_expected(tracker, position)} here, not {found}."
    if isinstance(tracker, DistinctTracker) and _follow(tracker.inner, text)[0] > offset:
        reason = f"From here, {found} can only repeat an earlier key, or an item of the set."
    if isinstance(schema := plan.constraint.shape, JsonSchema):
        if plan.quotes and source is not None and not find_violation(schema.text, text):
            unquoted = find_quotes(schema.text, text, source)
            if isinstance(unquoted, Violation):
                reason = f"At {unquoted.pointer or 'the root'}, {unquoted.message}."
                return {"writable": False, "offset": offset, "reason": reason}
        reason = f"{_cause(plan.constraint, schema, text, offset)}. {reason}"
    return {"writable": False, "offset": offset, "reason": reason}


def _lark_example_report(compiler: Compiler, plan: Plan, text: str) -> dict[str, Any]:
    read = compiler.load(plan, compiler.compile(plan)).completeness()
    for offset, char in enumerate(text):
        if not read(char) and read.lost:
            reason = f"The grammar doesn't allow {text[offset : offset + 20]!r} here."
            return {"writable": False, "offset": offset, "reason": reason}
    if read(""):
        return {"writable": True}
    return {"writable": False, "offset": len(text), "reason": "The grammar expects more."}


def _follow(tracker: Tracker, text: str) -> tuple[int, Position]:
    """The length of the text's longest allowed prefix, and the position after that prefix."""
    position, numeral = tracker.start, b""
    for offset, char in enumerate(text):
        after = tracker.after(position, _bytes(char))
        longer = numeral_after(numeral, _bytes(char), tracker, position)
        tracker.start_task(math.inf)  # The child process has a time limit of its own.
        if longer is None or not tracker.is_viable(after):
            return offset, position
        position, numeral = after, longer
    return len(text), position


def _bytes(char: str) -> bytes:
    return char.encode(errors="surrogatepass")


def _expected(tracker: Tracker, position: Position) -> str:
    if forced := tracker.forced(position, 40):
        return repr(forced.decode())
    tracker.start_task(math.inf)
    spans = sorted(span for ranges in tracker.moves(position.state).values() for span in ranges)
    listed = [repr(chr(a)) if a == b else f"{chr(a)!r} to {chr(b)!r}" for a, b in spans]
    listed[_MAX_LISTED:] = ["others"] * (len(listed) > _MAX_LISTED)
    return " or ".join(listed + ["the end"] * position.complete)


def _cause(constraint: Constraint, schema: JsonSchema, text: str, offset: int) -> str:
    if violation := find_violation(schema.text, text):
        where = f" at {violation.pointer}" if violation.pointer else ""
        return f"The example isn't valid{where}: {violation.message}"
    keys = (match for match in _STRING.finditer(text) if match[2])
    key = next((match for match in keys if match.start() <= offset < match.end(1)), None)
    # Another key may share a prefix with this one, so an option must allow the whole key.
    fault = key.end(1) - 1 if key else offset
    for change, cause in _OPTIONS:
        other = replace(constraint, **change)
        if other != constraint:
            tracker = Tracker(translate(other, False).language)
            if _follow(tracker, text)[0] > fault:
                return f"The example is valid, but {cause}"
    if key and key[1] == json.dumps(json.loads(key[1]), ensure_ascii=False):
        return f"The example is valid, but {key[1]} is ahead of a required key that is listed first"
    return "The example is valid, but the grammar spells this value in another way"
