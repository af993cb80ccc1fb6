"""Checks each label, and writes it as the reply that a served task would give."""

import asyncio
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from endstop.batch import exact_numbers
from endstop.batch.parts.schemas import Outline
from endstop.contract.constraint import Constraint, JsonSchema
from endstop.contract.request import SOURCE_BREAK
from endstop.evaluation.comparing import compare
from endstop.evaluation.plain_server import broken_rule
from endstop.fitting.labels.nearest_quote import nearest_quote
from endstop.fitting.labels.rows import Row
from endstop.gateway.protocol.request_bodies import MAX_EXAMPLES
from endstop.grammar_cache.cache import GrammarCache
from endstop.grammar_cache.schema.dialect import QUOTE, pointer_step
from endstop.grammar_cache.validate.checking import CharSpans, Violation


@dataclass(frozen=True)
class Target:
    """A row that a model can learn from."""

    row: Row
    document: Any
    """The label, with its quotes as the text spells them."""
    spans: CharSpans
    """Where each quote is in the row's joined texts."""
    reply: str


@dataclass(frozen=True)
class CheckedLabels:
    targets: list[Target]
    invalid: dict[int, str]
    """Why a label can't be a reply, by its row's number. Such a row isn't used at all."""
    unquotable: dict[int, str]
    """Why no quote could give a label. Such a row is scored as it is, if it is held out."""


class Targets:
    def __init__(
        self, grammars: GrammarCache, whole: Constraint, written: Constraint, omissible: list[str]
    ) -> None:
        """`whole` is the user's constraint, and `written` the one that a fitted model is given."""
        self._grammars, self._written, self._omissible = grammars, written, set(omissible)
        self._shape = whole.shape if isinstance(whole.shape, JsonSchema) else None
        self._schema = self._shape and exact_numbers.loads(self._shape.text)
        shape = written.shape
        schema = exact_numbers.loads(shape.text) if isinstance(shape, JsonSchema) else None
        self._outline = Outline(schema, [schema])

    async def check(self, rows: Sequence[Row]) -> CheckedLabels:
        checked = CheckedLabels([], {}, {})
        for start in range(0, len(rows), MAX_EXAMPLES):
            some = rows[start : start + MAX_EXAMPLES]
            found = await asyncio.gather(*(self._target(row, checked) for row in some))
            targets = [each for each in found if each]
            report = await self._grammars.explain(self._written, [each.reply for each in targets])
            for target, example in zip(targets, report["examples"], strict=True):
                if example["writable"]:
                    checked.targets.append(target)
                else:
                    reason = example["reason"].replace("The example", "The label")
                    checked.invalid[target.row.number] = reason
        return checked

    async def _target(self, row: Row, checked: CheckedLabels) -> Target | None:
        if not self._shape:
            return Target(row, row.label, {}, str(row.label))
        document, source = copy.deepcopy([row.label]), SOURCE_BREAK.join(row.texts)
        if violation := await self._grammars.check(self._shape, exact_numbers.dumps(row.label)):
            checked.invalid[row.number] = f"The label {broken_rule(violation)}"
            return None
        found = first = await self._quotes_in(row.label, source)
        tried = set[str]()
        while isinstance(found, Violation) and found.pointer not in tried:
            tried.add(found.pointer)
            _respell(document, found.pointer, row.texts)
            violation = await self._grammars.check(self._shape, exact_numbers.dumps(document[0]))
            found = violation or await self._quotes_in(document[0], source)
        is_same = all(each.right for each in compare(row.label, document[0], self._schema))
        if isinstance(first, Violation) and (isinstance(found, Violation) or not is_same):
            used = "" if isinstance(found, Violation) else " The nearest quote stands in for it."
            where = first.pointer or "the root"
            checked.unquotable[row.number] = f"No quote gives the label at {where}.{used}"
        if isinstance(found, Violation):
            return None
        return Target(row, document[0], found, self._reply(document[0], found))

    async def _quotes_in(self, document: Any, source: str) -> Violation | CharSpans:
        if not (self._shape and QUOTE in self._shape.text):
            return {}
        return await self._grammars.find_quotes(self._shape, exact_numbers.dumps(document), source)

    def _reply(self, document: Any, spans: CharSpans) -> str:
        document = _in_schema_order(document, self._outline)
        if isinstance(document, dict):
            keys = [k for k, v in document.items() if v is not None or k not in self._omissible]
            if not self._written.strict_property_order:
                keys = list(_in_text_order(keys, self._outline.narrowed(document).required, spans))
            document = {key: document[key] for key in keys}
        return exact_numbers.dumps(document)


def strings_in(holder: Any, pointer: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each string inside a list or an object: its pointer, its own holder and its key there."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        inner = f"{pointer}/{pointer_step(str(key))}"
        if isinstance(value, str):
            yield inner, holder, key
        elif isinstance(value, dict | list):
            yield from strings_in(value, inner)


def _respell(document: list[Any], pointer: str, texts: Sequence[str]) -> None:
    """Changes the strings at or under `pointer` to their nearest quotes.

    The document is the list's one item, so that a root string can be replaced too.
    """
    for inner, holder, key in strings_in(document):
        if f"{inner}/".startswith(f"/0{pointer}/"):
            quotes = (nearest_quote(holder[key], text) for text in texts)
            holder[key] = next(filter(None, quotes), holder[key])


def _in_schema_order(value: Any, outline: Outline) -> Any:
    outline = outline.narrowed(value)
    if isinstance(value, list):
        return [_in_schema_order(each, outline.inside(at)) for at, each in enumerate(value)]
    if isinstance(value, dict):
        keys = dict.fromkeys((*(key for key in outline.field_names if key in value), *value))
        return {key: _in_schema_order(value[key], outline.inside(key)) for key in keys}
    return value


def _in_text_order(
    keys: list[str], required: set[str], spans: Mapping[str, tuple[int, int]]
) -> Iterator[str]:
    """A model learns sooner to copy from left to right. Only optional keys may change places."""

    def start(key: str) -> float:
        own = f"/{pointer_step(key)}/"
        starts = (span[0] for pointer, span in spans.items() if f"{pointer}/".startswith(own))
        return min(starts, default=float("inf"))

    for _, run in groupby(keys, required.__contains__):
        yield from sorted(run, key=lambda key: 0 if key in required else start(key))
