"""Sends a long row's parts to the model, and splits again each part that lacks room."""

import asyncio
from dataclasses import replace
from typing import Any

from endstop.batch import exact_numbers
from endstop.batch.answers import CHAT, Answer, Send
from endstop.batch.parts.layout import RowPart, RowText
from endstop.batch.parts.merging import MergedReply, NotInAnyPart, merge
from endstop.batch.parts.room import (
    BUDGETS,
    MIN_PART,
    Room,
    cut_off,
    is_too_long,
    needs_shorter_text,
    reply_budget,
)
from endstop.batch.parts.schemas import Outline, for_no_text, for_part
from endstop.batch.parts.splitting import split
from endstop.batch.parts.validating import validate
from endstop.batch.parts.values import read_reply
from endstop.batch.prompts import Cells, RowPrompt
from endstop.contract.errors import BadRequest, EndstopError
from endstop.gateway.prepare.long_texts import TOO_LONG

PARTS_AT_ONCE = 16
MAX_HALVINGS = 5
"""How often a text is halved because its reply was cut off. The halves are read in turn, and the
first to fail ends the row, so a model that loops wastes only this many replies on each part."""
_MAX_HALVINGS_IF_CLOSED = 2
"""A reply that was closed never fails its row, so every half is read."""
LONG_CELL = 1000
"""If the context is unknown, a cell of more characters is read in parts."""
_SCHEMA_FIELDS = ("response_format", "guided_json", "json_schema", "format", "json", "json_object")


class RowFailed(Exception):
    def __init__(self, answer: Answer) -> None:
        self.answer = answer


class LongRow:
    def __init__(self, prompt: RowPrompt, cells: Cells, send: Send) -> None:
        self._prompt, self._send = prompt, send
        self._row = RowText(prompt, cells)
        self._budget = reply_budget(prompt.fields)
        self._columns = sorted(self._row.cells, key=lambda name: -len(self._row.cells[name]))
        self._overhead = 0
        """The tokens of a part's prompt without its stretch of text."""
        self._is_lenient = True
        self.replies: list[tuple[RowPart, dict[str, Any]]] = []

    async def read(self, whole: Answer | None) -> tuple[str, MergedReply]:
        """Returns the merged reply's text and the reply, or raises `RowFailed`.

        `whole` is the refusal or the cut reply that the whole row got, if it was sent.
        """
        is_halved = bool(whole and whole.status == 200)
        parts = await self._first_parts(whole)
        schema = self._prompt.schema
        while True:
            await self._read_all(parts, int(is_halved))
            try:
                merged = await asyncio.to_thread(self._merge)
                break
            except NotInAnyPart as lack:
                if for_part(schema, (), self._is_lenient) == for_part(schema):
                    raise RowFailed(Answer.of(lack)) from None
                # The model may have written a null that the user's schema would not have allowed.
                self._is_lenient = False
        if schema is None:
            return merged.value, merged
        text = exact_numbers.dumps(merged.value)
        try:
            await validate(exact_numbers.dumps(schema), text)
        except EndstopError as error:
            raise RowFailed(Answer.of(error)) from None
        return text, merged

    async def _first_parts(self, whole: Answer | None) -> list[RowPart]:
        if whole and whole.status == 200:
            return self._parts(self._columns[:1], len(self._row.cells[self._columns[0]]) // 2)
        return await self._plan(whole)

    async def _plan(self, refusal: Answer | None) -> list[RowPart]:
        """Cuts the longest cell, and then the next, until the cells that are left are short."""
        room = Room.stated_in(refusal) if refusal else Room()
        lengths = [len(self._row.cells[name]) for name in self._columns]
        for count in range(1, sum(length > MIN_PART for length in lengths) + 1):
            following = lengths[count] if count < len(lengths) else 0
            if room.context is None and following > LONG_CELL:
                continue
            empty = await self._ask_with_no_text(self._columns[:count])
            if is_too_long(empty):
                refusal = empty
                continue
            self._overhead = empty.body.get("usage", {}).get("prompt_tokens", 0)
            size = room.part_size(sum(lengths[:count]), self._overhead, self._budget)
            if size >= MIN_PART and following <= 2 * size:
                return self._parts(self._columns[:count], size)
        cause = refusal.body["error"].get("message") if refusal else ""
        what = "The prompt and --max-tokens leave" if self._budget else "The prompt leaves"
        message = f"{what} no room for the row's text, even in parts. {cause}".strip()
        raise RowFailed(Answer.of(BadRequest(message, code=TOO_LONG)))

    async def _ask_with_no_text(self, columns: list[str]) -> Answer:
        """Only the server can count the tokens of its chat template and its notes on the schema."""
        part, schema = self._empty_part(columns), self._prompt.schema
        body = self._body(part, schema if self._row.source is None else for_no_text(schema))
        body = {name: value for name, value in body.items() if name not in (*BUDGETS, "min_tokens")}
        no_report = {"field_report": False, "max_enum_options": 0}
        body["structured_outputs"] |= {"on_length": "truncate", **no_report}
        return await self._send(CHAT, body | {"max_tokens": 1})

    def _parts(self, columns: list[str], size: int) -> list[RowPart]:
        wholes = (RowPart(self._row, columns, name, self._row.spans[name][0]) for name in columns)
        parts = [part for whole in wholes for part in split_part(whole, size)]
        return parts or [self._empty_part(columns)]

    def _empty_part(self, columns: list[str]) -> RowPart:
        start, _ = self._row.spans[columns[0]][0]
        return RowPart(self._row, columns, columns[0], (start, start))

    async def _read_all(self, parts: list[RowPart], halvings: int) -> None:
        self.replies = []
        waiting = asyncio.Queue[RowPart]()
        for part in parts:
            waiting.put_nowait(part)

        async def work() -> None:
            while True:
                await self._read(await waiting.get(), halvings, waiting)
                waiting.task_done()

        try:
            async with asyncio.TaskGroup() as group:
                count = 1 if halvings else PARTS_AT_ONCE
                workers = [group.create_task(work()) for _ in range(count)]
                await waiting.join()
                for worker in workers:
                    worker.cancel()
        except ExceptionGroup as errors:
            # An error that stops the job matters more than one that fails this row.
            raise min(errors.exceptions, key=lambda each: isinstance(each, RowFailed)) from None

    async def _read(self, part: RowPart, halvings: int, waiting: asyncio.Queue[RowPart]) -> None:
        answer = await self._ask(part)
        if is_too_long(answer) and part.length > MIN_PART:
            size = Room.stated_in(answer).part_size(part.length, self._overhead, self._budget)
            if size >= MIN_PART // 2:
                for each in split_part(part, size):
                    # Pieces of a half keep their count of halvings, so that the bound holds.
                    if halvings:
                        await self._read(each, halvings, waiting)
                    else:
                        waiting.put_nowait(each)
                return
        if self._may_halve(answer, part.length, halvings):
            for each in split_part(part, part.length // 2):
                await self._read(each, halvings + 1, waiting)
        else:
            self._keep(part, answer)

    def _may_halve(self, answer: Answer, characters: int, halvings: int) -> bool:
        if answer.status != 200:
            return False
        choice = answer.body["choices"][0]
        most = _MAX_HALVINGS_IF_CLOSED if choice.get("closed_early") else MAX_HALVINGS
        return halvings < most and needs_shorter_text(choice, characters, self._budget)

    def _keep(self, part: RowPart, answer: Answer) -> None:
        if answer.status != 200:
            raise _failure(part, answer)
        choice = answer.body["choices"][0]
        if choice["finish_reason"] == "length" and not choice.get("closed_early"):
            raise _failure(part, cut_off(self._budget))
        self.replies.append((part, choice))

    async def _ask(self, part: RowPart) -> Answer:
        """Asks again for as long as an error names another quote that the part lacks."""
        refusals, schema = list[str](), for_part(self._prompt.schema, (), self._is_lenient)
        while True:
            answer = await self._send(CHAT, self._body(part, schema))
            if answer.status == 200 or answer.body["error"].get("code") != "nothing_to_quote":
                return answer
            refusals.append(answer.body["error"]["message"])
            before, schema = schema, for_part(self._prompt.schema, refusals, self._is_lenient)
            if schema == before:
                return answer

    def _body(self, part: RowPart, schema: Any) -> dict[str, Any]:
        body = self._prompt.chat(part.cells)
        options = (body.get("structured_outputs") or {}) | {"field_report": True}
        if self._row.source is not None:
            options["source"] = part.shown(len(self._row.source)).text
        if schema != self._prompt.schema:
            for name in _SCHEMA_FIELDS:
                body.pop(name, None)
                options.pop(name, None)
            options["json"] = exact_numbers.dumps(schema)
        return body | {"structured_outputs": options}

    def _merge(self) -> MergedReply:
        schema = self._prompt.schema
        outline = Outline(schema, [{"enum": []} if self._prompt.is_choice else schema])
        trees = []
        for part, choice in sorted(self.replies, key=lambda reply: reply[0].order):
            text = choice["message"]["content"] or ""
            value = text if schema is None else exact_numbers.loads(text)
            trees.append(read_reply(part, value, choice, outline))
        return merge(trees)


def split_part(part: RowPart, size: int) -> list[RowPart]:
    text = part.row.text
    spans = split(text, part.span, size)
    return [replace(part, span=span) for span in spans if text[slice(*span)].strip()]


def _failure(part: RowPart, answer: Answer) -> RowFailed:
    error = answer.body["error"]
    message = f"In {part.name}: {error.get('message')}"
    return RowFailed(Answer(answer.status, {"error": error | {"message": message}}))
