"""The request that a job makes for each row, and the output line that it makes of the answer."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from endstop.batch.rows import InputRow, as_text
from endstop.contract.errors import BadRequest, EndstopError, Unsatisfied
from endstop.gateway.prepare.quote_sources import QuoteSource

Line = dict[str, Any]
RequestMaker = Callable[[InputRow], tuple[str, dict[str, Any]]]
"""Returns a row's route and request body, or raises `BadRequest`. Ray must be able to pickle it."""
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
BATCH_ROUTES = (CHAT, COMPLETIONS, "/v1/responses")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_BATCH_ID = "batch_req_"


class Answer(NamedTuple):
    status: int
    body: dict[str, Any]

    @classmethod
    def of(cls, error: EndstopError) -> "Answer":
        return cls(error.status, {"error": error.as_json()})


@dataclass(frozen=True)
class RowTemplate:
    text: str

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(self.text))))

    def render(self, cells: Mapping[str, Any]) -> str:
        """Substitutes all cells at once, so that braces inside a cell stay as they are."""
        return _PLACEHOLDER.sub(lambda m: as_text(cells[m[1]]) if m[1] else m[0][0], self.text)


@dataclass(frozen=True)
class RowPrompt:
    prompt: RowTemplate
    source: RowTemplate | None
    """The text that quotes come from. None means the prompt's cells."""
    system: str | None
    fields: dict[str, Any]
    """The fields that every request has besides its messages, including the constraint."""
    quotes: bool
    """Whether the constraint has quotes, and `fields` gives no source for them."""

    def __call__(self, row: InputRow) -> tuple[str, dict[str, Any]]:
        if not any(as_text(row.cells[name]).strip() for name in self.prompt.columns):
            raise BadRequest("The prompt's cells are empty.", code="empty_row")
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*system, {"role": "user", "content": self.prompt.render(row.cells)}]
        body: dict[str, Any] = self.fields | {"messages": messages}
        if self.source or self.quotes:
            source = self.source.render(row.cells) if self.source else self._cells(row).text
            body["structured_outputs"] = body["structured_outputs"] | {"source": source}
        return CHAT, body

    def located(self, field: dict[str, Any], row: InputRow) -> dict[str, Any]:
        """Returns a field's report with its span made relative to the cell that was quoted."""
        if self.source or not self.quotes or "span" not in field:
            return field
        cell, span = self._cells(row).locate(field["span"])
        return field | {"span": span, "message": cell, "column": self.prompt.columns[cell or 0]}

    def _cells(self, row: InputRow) -> QuoteSource:
        cells = (as_text(row.cells[name]) for name in self.prompt.columns)
        return QuoteSource.of(list(enumerate(cells)))


@dataclass(frozen=True)
class Extraction:
    """A prompt and a constraint, applied to each row."""

    request: RowPrompt
    id_column: str | None
    review_below: float
    read: Callable[[str], Any]
    """Converts a reply's text to the line's `output`, or raises `ValueError`."""

    @property
    def columns(self) -> list[str]:
        templates = filter(None, (self.request.prompt, self.request.source))
        names = (*(name for each in templates for name in each.columns), self.id_column)
        return list(dict.fromkeys(filter(None, names)))

    def line(self, row: InputRow, answer: Answer) -> Line:
        line: Line = {"row": row.number}
        if self.id_column:
            line["id"] = row.cells.get(self.id_column)
        if answer.status != 200:
            return line | {"error": answer.body["error"]}
        choice = answer.body["choices"][0]
        if choice["finish_reason"] == "length" and not choice.get("closed_early"):
            error = Unsatisfied("The reply was cut off. Raise --max-tokens.", code="cut_off")
            return line | {"error": error.as_json()}
        try:
            line["output"] = self.read(choice["message"]["content"] or "")
        except ValueError as invalid:
            error = Unsatisfied(str(invalid), code="schema_unsatisfied")
            return line | {"error": error.as_json()}
        reports = {name: choice[name] for name in ("fields", "closed_fields") if name in choice}
        if "fields" in reports:
            reports["fields"] = [self.request.located(each, row) for each in reports["fields"]]
        return self.revised(line | reports)

    def row_of(self, line: Line) -> int:
        return int(line["row"])

    def revised(self, line: Line) -> Line:
        """Recomputes `review`, since an earlier run may have had another --review-below."""
        if "output" not in line:
            return line
        flagged = [each["pointer"] for each in line.get("fields", ()) if self._needs_review(each)]
        return line | {"review": list(dict.fromkeys([*line.get("closed_fields", ()), *flagged]))}

    def _needs_review(self, field: dict[str, Any]) -> bool:
        # A sidecar has no confidences.
        is_low = field["confidence"] is not None and field["confidence"] < self.review_below
        return is_low or "overruled" in field


class OpenAIBatch:
    """A task in which each row is a whole request, in the format of OpenAI's Batch API."""

    columns = ("custom_id", "url", "body")

    def request(self, row: InputRow) -> tuple[str, dict[str, Any]]:
        route, body = row.cells["url"], row.cells["body"]
        if route not in BATCH_ROUTES or row.cells.get("method", "POST") != "POST":
            raise BadRequest(f"A request must be a POST to {' or '.join(BATCH_ROUTES)}.", "url")
        if not isinstance(body, dict) or body.get("stream"):
            raise BadRequest("The request body must be an object, and can't set `stream`.", "body")
        return route, body

    def line(self, row: InputRow, answer: Answer) -> Line:
        name = f"{_BATCH_ID}{row.number}"
        return {
            "id": name,
            "custom_id": row.cells.get("custom_id"),
            "response": {"status_code": answer.status, "request_id": name, "body": answer.body},
            "error": answer.body["error"] if answer.status != 200 else None,
        }

    def row_of(self, line: Line) -> int:
        return int(line["id"].removeprefix(_BATCH_ID))

    def revised(self, line: Line) -> Line:
        return line


Task = Extraction | OpenAIBatch
