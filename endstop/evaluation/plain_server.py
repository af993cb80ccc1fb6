"""Asks a server that isn't Endstop for a row's values, with only the fields of OpenAI's API."""

import copy
import json
from dataclasses import dataclass
from typing import Any

from endstop.batch import exact_numbers
from endstop.batch.answers import CHAT, Answer, Send
from endstop.batch.asking import Extracted
from endstop.batch.operations import Outcome
from endstop.batch.parts.validating import Checker
from endstop.batch.prompts import Cells, RowPrompt
from endstop.contract.constraint import JsonSchema, Literals, Regex, Shape
from endstop.contract.errors import EndstopError, StartupError, Unsatisfied
from endstop.grammar_cache.schema.dialect import QUOTE, subschemas
from endstop.grammar_cache.schema.implied import properties_of
from endstop.grammar_cache.validate.checking import Violation

_ANSWER = "answer"


def reply_schema(shape: Shape) -> Any:
    """OpenAI's API has no choice or regex, so such a reply is the one field of an object."""
    match shape:
        case JsonSchema(text):
            return json.loads(text)
        case Literals(options):
            answer: dict[str, Any] = {"type": "string", "enum": list(options)}
        case Regex(pattern):
            answer = {"type": "string", "pattern": f"^({pattern})$"}
        case _:
            raise StartupError("--url is not Endstop, so it takes only a schema, choice or regex.")
    fields = {"properties": {_ANSWER: answer}, "required": [_ANSWER]}
    return {"type": "object", **fields, "additionalProperties": False}


def response_format(schema: Any) -> dict[str, Any]:
    """The schema goes without `x-quote`, and is strict if OpenAI allows it to be."""
    sent = {} if schema is True else copy.deepcopy(schema)
    parts = [part for _, part in subschemas(sent)]
    for part in parts:
        part.pop(QUOTE, None)
    is_strict = isinstance(sent, dict) and "properties" in sent and all(map(_is_closed, parts))
    named = {"name": "reply", "schema": sent, "strict": is_strict}
    return {"type": "json_schema", "json_schema": named}


def broken_rule(found: Violation) -> str:
    if found.keyword == "json":
        return f"is {found.message}"
    where = found.pointer or "the root"
    return f"breaks the schema's `{found.keyword}` at {where}: {found.message}"


@dataclass(frozen=True)
class PlainAsker:
    prompt: RowPrompt
    checker: Checker
    """Checks replies against the schema that `reply_schema` gave."""

    async def __call__(self, cells: Cells, send: Send) -> Outcome:
        try:
            body = self.prompt.body(cells)
        except EndstopError as error:
            return error
        if (answer := await send(CHAT, body)).status != 200:
            return answer
        try:
            return await self._read(answer)
        except EndstopError as error:
            return error

    async def _read(self, answer: Answer) -> Extracted:
        match answer.body:
            case {"choices": [{"message": {"content": str(text)}} as choice, *_]} if text:
                found = await self.checker.violation(text)
            case {"choices": [{"finish_reason": "length"} as choice, *_]}:
                text, found = "", Violation("json", "", "empty")
            case _:
                shown = exact_numbers.dumps(answer.body.get("choices", answer.body))[:200]
                raise Unsatisfied(f"The reply has no content: {shown}", code="no_content")
        if found and choice.get("finish_reason") == "length":
            raise Unsatisfied("The reply was cut off. Raise --max-tokens.", code="cut_off")
        if found:
            raise Unsatisfied(f"The reply {broken_rule(found)}", code="schema_unsatisfied")
        try:
            document = exact_numbers.loads(text)
        except ValueError as error:
            raise Unsatisfied(str(error), code="schema_unsatisfied") from None
        return Extracted(document[_ANSWER] if self.prompt.schema is None else text, [], [])


def _is_closed(part: dict[str, Any]) -> bool:
    if "properties" not in part and "object" not in str(part.get("type")):
        return True
    is_whole = all(name in (part.get("required") or ()) for name in properties_of(part))
    return is_whole and part.get("additionalProperties") is False
