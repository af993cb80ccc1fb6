"""Makes a task's reply whole: fills in the nulls that the model left out, and calibrates."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from endstop.contract.events import Delta, Event, Finished
from endstop.contract.request import Request
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.generate.answer_tokens import AnswerTokens
from endstop.gateway.generate.field_reports import Reported
from endstop.gateway.generate.json_values import located_values
from endstop.gateway.generate.key_confidence import Member, key_confidences
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.reply_bodies import FieldReport
from endstop.gateway.tasks.calibration import calibrated
from endstop.gateway.tasks.nulls import null_members
from endstop.gateway.tasks.task import Task
from endstop.grammar_cache.schema.dialect import pointer_step

_WORK_FOR_A_CHARACTER = 64
"""Reading a reply's logprobs costs about as much as parsing this many times its length."""


@dataclass(frozen=True)
class TaskReplies:
    """Wraps the events of replies that have passed the final check."""

    checked: Callable[[Request[Any]], AsyncGenerator[Event, None]]
    task: Task
    omissible: Sequence[str]
    is_json: bool
    vocabulary: Vocabulary

    async def generate(self, request: Request[Any]) -> AsyncGenerator[Event, None]:
        texts, held = defaultdict[int, str](str), dict[int, Delta]()
        async with aclosing(self.checked(request)) as events:
            async for event in events:
                if isinstance(event, Finished):
                    text = texts.pop(event.choice, "")
                    finish = partial(self._finish, text, event)
                    nulls, end = await offload(finish, _WORK_FOR_A_CHARACTER * len(text))
                    if last := held.pop(event.choice, None):
                        yield replace(last, text=f"{last.text[:-1]}{nulls}}}")
                    yield end
                elif isinstance(event, Delta) and not event.reasoning:
                    texts[event.choice] += event.text
                    if event.choice in held:
                        yield held.pop(event.choice)
                    # A brace may be the document's last, which the nulls must come before.
                    if self.omissible and event.text.endswith("}"):
                        held[event.choice] = event
                    else:
                        yield event
                else:
                    yield event

    def _finish(self, text: str, end: Finished) -> tuple[str, Finished]:
        """Returns the text of the nulls, and `end` with its reports revised."""
        data = text.encode()
        places = {at: (a, b) for at, a, b in located_values(data)} if self.is_json else {}
        is_whole = bool(self.omissible) and "" in places and text.endswith("}")
        written = list(json.loads(text, parse_int=str)) if is_whole else []
        omitted = [key for key in self.omissible if key not in written] if is_whole else []
        nulls = null_members(omitted, is_empty=not written)
        if not isinstance(end, Reported):
            return nulls, end
        reports, filled = end.reports.copy(), list(map(_pointer, omitted))
        if end.closed_early and filled:
            # The model ran out of tokens, so it didn't choose to leave these keys out.
            reports["closed_fields"] = [*reports.get("closed_fields", ()), *filled]
        if "fields" in reports:
            fields = [*reports["fields"], *(FieldReport(pointer=p, confidence=1) for p in filled)]
            if is_whole:
                members = [(key, *places[_pointer(key)]) for key in written]
                fields = self._with_keys_counted(fields, members, end)
            null_at = {at for at, (first, last) in places.items() if data[first:last] == b"null"}
            null_at.update(filled)
            closed = set(reports.get("closed_fields", ()))
            reports["fields"] = [
                calibrated(
                    each,
                    self.task.nulls if each["pointer"] in null_at else self.task.values,
                    each["pointer"] in closed,
                )
                for each in fields
            ]
        return nulls, replace(end, reports=reports)

    def _with_keys_counted(
        self, fields: list[FieldReport], members: list[Member], end: Finished
    ) -> list[FieldReport]:
        """Multiplies each value's confidence by that of writing its key, or of leaving it out."""
        tokens = AnswerTokens(end.constrained_logprobs, self.vocabulary)
        by_key = key_confidences(tokens, members, self.omissible)
        factors = {pointer_step(key): factor for key, factor in by_key.items()}
        counted = [each.copy() for each in fields]
        for each in counted:
            factor = factors.get(each["pointer"].split("/")[1], 1)
            each["confidence"] = factor * (each["confidence"] or 0)
        return counted


def _pointer(key: str) -> str:
    return f"/{pointer_step(key)}"
