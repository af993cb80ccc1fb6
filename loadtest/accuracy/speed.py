"""Right documents a second: fitted tasks, against other servers with examples in their prompts.

Replies are scored here, with none of Endstop's code. A value is right if it equals its label,
apart from case and spacing, and a document is right if all its fields are.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loadtest.accuracy.data import Row, Split
from loadtest.client import drive
from loadtest.workloads import Body


@dataclass(frozen=True)
class Entrant:
    name: str
    url: str
    examples: int | None
    """None for the server of the fitted tasks, which are named after their splits."""

    def body(self, split: Split, row: Row) -> Body:
        asked = {"role": "user", "content": row["text"]}
        if self.examples is None:
            return {"messages": [asked]}
        # A peer's model may leave absent fields out too, which is both quicker and more accurate.
        fields = list(split.schema["properties"])
        system = f"Extract these fields as JSON: {', '.join(fields)}. Leave out absent ones."
        messages = [{"role": "system", "content": system}]
        for example in split.train[: self.examples]:
            answer = {key: example["answer"][key] for key in fields if key in example["answer"]}
            messages.append({"role": "user", "content": example["text"]})
            messages.append(
                {"role": "assistant", "content": json.dumps(answer, ensure_ascii=False)}
            )
        properties = {field: {"type": "string"} for field in fields}
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        return {
            "messages": [*messages, asked],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "slots", "schema": schema},
            },
            "temperature": 0,
            "max_tokens": 160,
        }


@dataclass
class Tally:
    name: str
    is_fitted: bool
    seconds: float = 0
    right_documents: int = 0
    right_values: int = 0
    values: int = 0
    """The labels' values and the replies' together."""

    @property
    def f1(self) -> float:
        return 2 * self.right_values / self.values

    @property
    def rate(self) -> float:
        return self.right_documents / self.seconds

    def add(self, reply: str, label: dict[str, Any]) -> None:
        try:
            found = _values(json.loads(reply))
        except ValueError:
            found = set()
        wanted = _values(label)
        self.right_documents += found == wanted
        self.right_values += len(found & wanted)
        self.values += len(found) + len(wanted)


def race(entrants: Sequence[Entrant], splits: Sequence[Split], clients: int) -> list[Tally]:
    """The entrants take turns at each task, after untimed requests that fill their caches."""
    tallies = [Tally(each.name, each.examples is None) for each in entrants]
    for split in splits:
        for entrant, tally in zip(entrants, tallies, strict=True):
            models = [split.name] if tally.is_fitted else []
            for rows in (split.train[-clients:], split.test):
                bodies = [entrant.body(split, row) for row in rows]
                run = drive(entrant.url, bodies, clients, stream=False, models=models)
            tally.seconds += run.seconds
            for reply, row in zip(run.replies, split.test, strict=True):
                tally.add(reply.text, row["answer"])
    return tallies


def _values(document: dict[str, Any]) -> set[tuple[str, str]]:
    return {(key, "".join(v.casefold().split())) for key, v in document.items() if v}
