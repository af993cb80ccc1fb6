"""The chat that is sent for a row to a task that `endstop fit` wrote."""

import json
from dataclasses import dataclass
from typing import Any

from endstop.batch.prompts import Cells, RowPrompt, RowTemplate, as_text
from endstop.gateway.tasks.task import Task
from endstop.grammar_cache.schema.dialect import QUOTE


@dataclass(frozen=True)
class TaskPrompt(RowPrompt):
    """Sends each cell as a user message. The gateway adds the task's prompt and constraint."""

    choices: tuple[str, ...] = ()

    @property
    def is_choice(self) -> bool:
        return bool(self.choices)

    def chat(self, cells: Cells) -> dict[str, Any]:
        texts = (as_text(cells[name]) for name in self.prompt.columns)
        return self.fields | {"messages": [{"role": "user", "content": text} for text in texts]}


def task_prompt(task: Task, name: str) -> TaskPrompt:
    """`name` is the model's name under which the gateway serves the task."""
    given = task.structured_outputs
    schema = given.get("json", {"type": "object"} if given.get("json_object") else None)
    schema = json.loads(schema) if isinstance(schema, str) else schema
    # Reading a long row in parts depends on the source and on the reply's budget.
    source = {} if given.get("source") is None else {"source": given["source"]}
    limit = {"max_tokens": task.max_tokens} if task.max_tokens else {}
    fields = {"model": name, **limit, "structured_outputs": {"field_report": True, **source}}
    quotes = QUOTE in str(schema) and not source
    choices = tuple(given.get("choice") or ())
    return TaskPrompt(RowTemplate(task.prompt), None, None, fields, quotes, schema, choices)
