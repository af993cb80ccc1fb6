"""The chat that is sent for a row's cells."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

from endstop.batch import exact_numbers
from endstop.batch.inputs.scans import ScannedPage, scans_in
from endstop.contract import placeholders
from endstop.contract.errors import BadRequest
from endstop.contract.request import SOURCE_BREAK
from endstop.gateway.prepare.quote_sources import QuoteSource

Cells = Mapping[str, Any]
DEFAULT_PROMPT = "{text}"
"""The schema's keys and notes say what to extract. On receipts, added instructions did worse."""
NO_SOURCE = "`x-quote` can't quote from an image. Take it out of the schema, or run OCR first."


def as_text(cell: Any) -> str:
    if isinstance(cell, bool | list | dict | Decimal):
        return exact_numbers.dumps(cell)
    return "" if cell is None else str(cell)


@dataclass(frozen=True)
class RowTemplate:
    text: str

    @property
    def columns(self) -> list[str]:
        return placeholders.columns_in(self.text)

    def render(self, cells: Cells) -> str:
        return placeholders.render(self.text, lambda name: as_text(cells[name]))

    def spans(self, cells: Cells) -> dict[str, list[tuple[int, int]]]:
        """Where each column's cell is in the rendered text."""
        spans, growth = dict[str, list[tuple[int, int]]](), 0
        for found in placeholders.PLACEHOLDER.finditer(self.text):
            start, length = found.start() + growth, len(as_text(cells[found[1]])) if found[1] else 1
            if found[1]:
                spans.setdefault(found[1], []).append((start, start + length))
            growth += length - len(found[0])
        return spans

    def scans(self, cells: Cells) -> list[ScannedPage]:
        return [scan for name in self.columns for scan in scans_in(cells[name])]

    def content(self, cells: Cells) -> str | list[Any]:
        """A message's content, with each `ScannedPage` where its column is first named."""
        text = self.render(cells)
        if not self.scans(cells):
            return text
        parts, start = list[str | ScannedPage](), 0
        for name, ((cell_start, _), *_) in self.spans(cells).items():
            for scan in scans_in(cells[name]):
                parts += text[start : (start := cell_start + scan.offset)].strip(), scan
        parts.append(text[start:].strip())
        return [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts if p]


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
    schema: Any
    """The constraint's JSON Schema, or None if replies are plain text."""

    @property
    def is_choice(self) -> bool:
        options = self.fields.get("structured_outputs") or {}
        return "guided_choice" in self.fields or "choice" in options

    def without_enum_options(self) -> Self:
        """For replies whose reports are read only for their confidences."""
        options = self.fields["structured_outputs"] | {"max_enum_options": 0}
        return replace(self, fields=self.fields | {"structured_outputs": options})

    def body(self, cells: Cells) -> dict[str, Any]:
        has_scans = bool(self.prompt.scans(cells))
        if not (has_scans or any(as_text(cells[name]).strip() for name in self.prompt.columns)):
            raise BadRequest("The prompt's cells are empty.", code="empty_row")
        if has_scans and self.lacks_source(cells):
            raise BadRequest(
                f"The row has images and no text. {NO_SOURCE}", code="nothing_to_quote"
            )
        body = self.chat(cells)
        if (source := self.source_text(cells)) is not None:
            body["structured_outputs"] = body["structured_outputs"] | {"source": source}
        return body

    def chat(self, cells: Cells) -> dict[str, Any]:
        """The request without the row's source of quotes."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*system, {"role": "user", "content": self.prompt.content(cells)}]
        return self.fields | {"messages": messages}

    def source_text(self, cells: Cells) -> str | None:
        if self.source:
            return self.source.render(cells)
        if self.quotes:
            return self._joined(cells).text
        given: str | None = (self.fields.get("structured_outputs") or {}).get("source")
        return given

    def lacks_source(self, cells: Cells) -> bool:
        return self.quotes and not (self.source_text(cells) or "").replace(SOURCE_BREAK, "").strip()

    def located(self, fields: list[dict[str, Any]], cells: Cells) -> list[dict[str, Any]]:
        """Returns the reports with each span made relative to the cell that was quoted."""
        if self.source or not self.quotes:
            return fields
        joined, columns = self._joined(cells), self.prompt.columns

        def in_cell(field: dict[str, Any]) -> dict[str, Any]:
            cell, span = joined.locate(field["span"])
            return field | {"span": span, "message": cell, "column": columns[cell or 0]}

        return [in_cell(field) if "span" in field else field for field in fields]

    def _joined(self, cells: Cells) -> QuoteSource:
        texts = (as_text(cells[name]) for name in self.prompt.columns)
        return QuoteSource.of(list(enumerate(texts)))
