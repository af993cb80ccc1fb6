"""The operation that applies a prompt and a constraint to each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from endstop.batch.answers import Answer
from endstop.batch.asking import ask
from endstop.batch.inputs.rows import InputRow
from endstop.batch.operations import Asker, Line, Outcome
from endstop.batch.prompts import RowPrompt
from endstop.contract.errors import EndstopError


@dataclass(frozen=True)
class Extraction:
    request: RowPrompt
    id_column: str | None
    kept_columns: Sequence[str]
    """The columns to copy to each line's `keep`."""
    review_below: float
    read: Callable[[str], Any]
    """Converts a reply's text to the line's `output`, or raises the row's error."""
    output_schema: Any
    """The JSON Schema of `output`, or None if that is plain text."""

    @property
    def columns(self) -> list[str]:
        templates = filter(None, (self.request.prompt, self.request.source))
        names = (*(name for each in templates for name in each.columns), self.id_column)
        return list(dict.fromkeys(filter(None, names)))

    @property
    def ask(self) -> Asker:
        return partial(ask, self.request)

    def line(self, row: InputRow, outcome: Outcome) -> Line:
        line: Line = {"row": row.number}
        if self.id_column:
            line["id"] = row.cells.get(self.id_column)
        if self.kept_columns:
            line["keep"] = {name: row.cells.get(name) for name in self.kept_columns}
        if isinstance(outcome, EndstopError):
            return line | {"error": outcome.as_json()}
        if isinstance(outcome, Answer):
            return line | {"error": outcome.body["error"]}
        try:
            line |= {"output": self.read(outcome.text), "fields": outcome.fields}
        except EndstopError as error:
            return line | {"error": error.as_json()}
        if outcome.closed_fields:
            line["closed_fields"] = outcome.closed_fields
        if outcome.parts > 1:
            line["parts"] = outcome.parts
        if outcome.unseen_pages:
            line["unseen_pages"] = list(outcome.unseen_pages)
        return self.revised(line)

    def row_of(self, line: Line) -> int:
        return int(line["row"])

    def error_in(self, line: Line) -> str | None:
        return None if "output" in line else str(line["error"].get("message"))

    def revised(self, line: Line) -> Line:
        """Recomputes `review`, since an earlier run may have had another --review-below."""
        if "output" not in line:
            return line
        flagged = [each["pointer"] for each in line.get("fields", ()) if self._needs_review(each)]
        return line | {"review": list(dict.fromkeys([*line.get("closed_fields", ()), *flagged]))}

    def _needs_review(self, field: dict[str, Any]) -> bool:
        # A sidecar has no confidences.
        is_low = field["confidence"] is not None and field["confidence"] < self.review_below
        return is_low or any(field.get(mark) for mark in ("overruled", "conflict", "review"))
