"""Finishes a task's reply: fills in the nulls that were left out, drops guesses, and calibrates."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from endstop.contract.events import Delta, Event, Finished
from endstop.contract.request import Request
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.generate.json_values import located_values
from endstop.gateway.generate.reports.answer_tokens import AnswerTokens
from endstop.gateway.generate.reports.field_reports import Reported
from endstop.gateway.generate.reports.key_confidence import Member, key_confidences
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.reply_bodies import FieldReport
from endstop.gateway.tasks.calibration import calibrated
from endstop.gateway.tasks.guesses import guessed_pointers, with_nulls_at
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
    """The keys that the model leaves out when they are null."""
    droppable: Sequence[str]
    """The keys that become null if their values are guesses."""
    is_json: bool
    shows_fields: bool
    vocabulary: Vocabulary

    async def generate(self, request: Request[Any]) -> AsyncGenerator[Event, None]:
        sent, held = defaultdict[int, str](str), defaultdict[int, list[Delta]](list)
        async with aclosing(self.checked(request)) as events:
            async for event in events:
                if isinstance(event, Finished):
                    start, rest = sent.pop(event.choice, ""), held.pop(event.choice, [])
                    text = start + "".join(each.text for each in rest)
                    finish = partial(self._finish, text, event)
                    text, end = await offload(finish, _WORK_FOR_A_CHARACTER * len(text))
                    if rest:
                        tokens = tuple(chain.from_iterable(each.tokens for each in rest))
                        yield Delta(event.choice, text[len(start) :], tokens)
                    yield end
                elif isinstance(event, Delta) and not event.reasoning:
                    (waiting := held[event.choice]).append(event)
                    while len(waiting) > self._deltas_to_hold(waiting):
                        sent[event.choice] += waiting[0].text
                        yield waiting.pop(0)
                else:
                    yield event

    def _deltas_to_hold(self, waiting: Sequence[Delta]) -> int:
        # A guess is known only at the end, when the logprobs come.
        if self.droppable or not waiting:
            return len(waiting)
        # A brace may be the document's last, which the nulls must come before.
        return int(bool(self.omissible) and waiting[-1].text.endswith("}"))

    def _finish(self, text: str, end: Finished) -> tuple[str, Finished]:
        """Returns the whole reply, and `end` with its reports revised."""
        data = text.encode()
        places = {at: (a, b) for at, a, b in located_values(data)} if self.is_json else {}
        is_whole = "" in places and text.endswith("}")
        has_gaps = is_whole and bool(self.omissible)
        written = list(json.loads(text, parse_int=str)) if has_gaps else []
        omitted = [key for key in self.omissible if key not in written] if has_gaps else []
        if omitted:
            text = f"{text[:-1]}{null_members(omitted, is_empty=not written)}}}"
        if not isinstance(end, Reported):
            return text, end
        reports, filled = end.reports.copy(), list(map(_pointer, omitted))
        if end.closed_early and filled:
            # The model ran out of tokens, so it didn't choose to leave these keys out.
            reports["closed_fields"] = [*reports.get("closed_fields", ()), *filled]
        fields, closed = reports.pop("fields", None), set(reports.get("closed_fields", ()))
        guesses = guessed_pointers(fields or (), closed, self.droppable if is_whole else ())
        if fields is not None and self.shows_fields:
            fields = [*fields, *(FieldReport(pointer=p, confidence=1) for p in filled)]
            if has_gaps:
                members = [(key, *places[_pointer(key)]) for key in written]
                fields = self._with_keys_counted(fields, members, end)
            null_at = {at for at, (first, last) in places.items() if data[first:last] == b"null"}
            null_at.update(filled)
            reports["fields"] = [self._final(each, null_at, closed, guesses) for each in fields]
        return with_nulls_at(text, map(places.__getitem__, guesses)), replace(end, reports=reports)

    def _final(
        self, report: FieldReport, null_at: set[str], closed: set[str], guesses: set[str]
    ) -> FieldReport:
        if (pointer := report["pointer"]) in guesses:
            # The model didn't choose this null, so it has no confidence.
            return FieldReport(pointer=pointer, confidence=None, overruled=True, review=True)
        calibration = self.task.nulls if pointer in null_at else self.task.values
        return calibrated(report, calibration, pointer in closed)

    def _with_keys_counted(
        self, fields: list[FieldReport], members: list[Member], end: Finished
    ) -> list[FieldReport]:
        """Multiplies each value's confidence by that of writing its key, or of leaving it out."""
        tokens = AnswerTokens(end.constrained_logprobs, self.vocabulary)
        by_key = key_confidences(tokens, members, self.omissible)
        factors = {pointer_step(key): factor for key, factor in by_key.items()}
        counted = [each.copy() for each in fields]
        for each in counted:
            _, key, *deeper = each["pointer"].split("/")
            factor = factors.get(key, 1)
            each["confidence"] = factor * (each["confidence"] or 0)
            if "null" in each.get("options", ()) and not deeper:
                # Leaving the key out is how this model says null.
                each["options"] = {name: factor * p for name, p in each["options"].items()}
                each["options"]["null"] += 1 - factor
        return counted


def _pointer(key: str) -> str:
    return f"/{pointer_step(key)}"
