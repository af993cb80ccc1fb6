"""Asks a model for one row's values. A bulk job and `LLM.extract` both do that here."""

from dataclasses import dataclass
from typing import Any

from endstop.batch.answers import CHAT, Answer, Send
from endstop.batch.parts.reading import LongRow, RowFailed
from endstop.batch.parts.room import (
    MIN_PART,
    closed_fields,
    cut_off,
    is_too_long,
    needs_shorter_text,
    reply_budget,
)
from endstop.batch.parts.scanned import PAGE_CHARACTERS, ScannedRow
from endstop.batch.prompts import Cells, RowPrompt, as_text
from endstop.contract.errors import BadRequest
from endstop.gateway.options import GatewayOptions
from endstop.gateway.protocol.request_bodies import MAX_SOURCE


@dataclass(frozen=True)
class Extracted:
    text: str
    """The reply, which obeys the constraint."""
    fields: list[dict[str, Any]]
    """Each value's report, as in a chat's reply, with its span in the row's own text.

    A report has `conflict` if the row was read in parts, and they disagree on the value.
    """
    closed_fields: list[str]
    parts: int = 1
    """The number of parts that the row was read in."""
    unseen_pages: tuple[int, ...] = ()
    """The pages, from 1, that have a picture which the model couldn't be shown."""


async def ask(prompt: RowPrompt, cells: Cells, send: Send) -> Extracted | Answer:
    """Returns the row's values, or an `Answer` with the row's error."""
    try:
        body = prompt.body(cells)
    except BadRequest as error:
        return Answer.of(error)
    longest = max(len(as_text(cells[name])) for name in prompt.prompt.columns)
    source = (body.get("structured_outputs") or {}).get("source") or ""
    # A server would refuse these for their size, and not say what its context is.
    if longest > GatewayOptions.max_body_bytes or (len(source) > MAX_SOURCE and longest > MIN_PART):
        return await _ask_in_parts(prompt, cells, send, None)
    answer = await send(CHAT, body)
    if is_too_long(answer):
        return await _ask_in_parts(prompt, cells, send, answer)
    if answer.status != 200:
        return answer
    choice, budget = answer.body["choices"][0], reply_budget(prompt.fields)
    pages = len(prompt.prompt.scans(cells))
    if needs_shorter_text(choice, longest + PAGE_CHARACTERS * pages * (pages > 1), budget):
        return await _ask_in_parts(prompt, cells, send, answer)
    if choice["finish_reason"] == "length" and not choice.get("closed_early"):
        return cut_off(budget)
    fields = prompt.located(choice.get("fields", []), cells)
    return Extracted(choice["message"]["content"] or "", fields, closed_fields(choice))


async def _ask_in_parts(
    prompt: RowPrompt, cells: Cells, send: Send, whole: Answer | None
) -> Extracted | Answer:
    row = (ScannedRow if prompt.prompt.scans(cells) else LongRow)(prompt, cells, send)
    try:
        text, merged = await row.read(whole)
    except RowFailed as failure:
        return failure.answer
    fields = prompt.located(merged.fields, cells)
    return Extracted(text, fields, merged.closed_fields, len(row.replies))
