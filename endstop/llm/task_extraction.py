"""`extract` with `task=`, in which a fitted task gives the schema and the prompt."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from endstop.batch.answers import Answer
from endstop.batch.class_replies import ReplyClass
from endstop.batch.images.blindness import TASKS_ARE_BLIND
from endstop.batch.prompts import Cells
from endstop.batch.tasks import task_prompt
from endstop.contract.errors import BadRequest
from endstop.llm.arguments import Fields, plain
from endstop.llm.callers import Caller
from endstop.llm.calls import error_of, until_loaded
from endstop.llm.extraction import ClassExtraction, ExtractMethod, request_fields
from endstop.llm.items import describe
from endstop.llm.loaded_tasks import TaskLease
from endstop.llm.runtime import Runtime


class TaskExtraction(ExtractMethod):
    def __init__(
        self, lease: TaskLease, reply_class: ReplyClass | None, report: bool, fields: Fields
    ) -> None:
        self._lease = lease  # The task stays loaded until this call's last request has ended.
        prompt = task_prompt(lease.task, lease.name)
        options = prompt.fields["structured_outputs"] | fields["structured_outputs"]
        fields = prompt.fields | fields | {"structured_outputs": options}
        parse = partial(_parsed, reply_class, is_json=prompt.schema is not None)
        super().__init__(replace(prompt, fields=fields), parse, report, lambda: TASKS_ARE_BLIND)

    def read(self, item: Any, name: str) -> Cells:
        columns = self._lease.task.columns
        if not isinstance(item, Mapping):
            if len(columns) == 1:
                return super().read(item, name)
            message = f"{name} is {describe(item)}. Give a dict with {', '.join(columns)}."
            raise BadRequest(message, self.param, "unreadable_row")
        if missing := [column for column in columns if column not in item]:
            raise BadRequest(f"{name} has no {missing[0]}.", self.param, "unreadable_row")
        return plain({column: item[column] for column in columns})


def _parsed(reply_class: ReplyClass | None, reply: str, is_json: bool) -> Any:
    """A task with a choice, a regex or a grammar replies in plain text."""
    document = reply if is_json else json.dumps(reply)
    return reply_class.validate(document) if reply_class else json.loads(document)


async def extract_method(
    runtime: Runtime,
    caller: Caller,
    kind: Any,
    task: Any,
    prompt: str | None,
    system: str | None,
    report: bool,
    fields: Fields,
) -> ExtractMethod:
    """Checks the arguments of `extract`, and loads the task if they name one."""
    if task is None:
        if kind is None:
            raise BadRequest("extract needs a class as its schema, or a task.", "schema")
        return ClassExtraction(kind, prompt, system, report, fields, lambda: runtime.blindness)
    if not isinstance(task, str | PathLike):
        raise BadRequest(f"task is {describe(task)}. Give a folder from `endstop fit`.", "task")
    for name, value in {"prompt": prompt, "system": system, "model": fields.get("model")}.items():
        if value is not None:
            raise BadRequest(f"{name} can't be given with a task, which has its own.", name)
    if isinstance(kind, dict | str):
        message = "A task has its own schema. Give no schema, or a class to parse its replies with."
        raise BadRequest(message, "schema")
    reply_class = None if kind is None else ReplyClass(kind)
    fields = request_fields(fields, {}, report)
    await until_loaded(runtime, caller)
    caller.watch(leasing := runtime.lease_task(Path(task).expanduser().absolute()))
    await caller.next_done()
    if isinstance(lease := leasing.result(), Answer):
        raise error_of(lease)
    return TaskExtraction(lease, reply_class, report, fields)
