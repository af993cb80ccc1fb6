"""Gives each character of a row one offset, and says which characters a part is shown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from endstop.batch.inputs.scans import DocumentContent, ScannedPage
from endstop.batch.prompts import Cells, RowPrompt, as_text
from endstop.contract.request import SOURCE_BREAK
from endstop.gateway.prepare.quote_sources import QuoteSource
from endstop.grammar_cache.source.index import CharSpan


def overlaps(one: CharSpan, other: CharSpan) -> bool:
    return one[0] < other[1] and other[0] < one[1]


class RowText:
    """The source of a row's quotes, followed by the prompt's cells that the source lacks."""

    def __init__(self, prompt: RowPrompt, cells: Cells) -> None:
        self.cells = {name: as_text(cells[name]) for name in prompt.prompt.columns}
        self.source = prompt.source_text(cells)
        """None if the request has no source."""
        self.spans = prompt.source.spans(cells) if prompt.source else {}
        """Where each cell is in `text`. A template may hold a cell twice."""
        are_joined = prompt.quotes and not prompt.source
        texts = [] if are_joined or self.source is None else [self.source]
        for name, cell in self.cells.items():
            if name not in self.spans:
                start = sum(len(each) + 1 for each in texts)
                self.spans[name] = [(start, start + len(cell))]
                texts.append(cell)
        self.text = SOURCE_BREAK.join(texts)


@dataclass(frozen=True)
class RowPart:
    """A stretch of one long cell, with the row's short cells. Other long cells are left empty."""

    row: RowText
    long_columns: Sequence[str]
    column: str
    span: CharSpan
    """Offsets in `row.text`, like every span in this package."""
    scans: tuple[ScannedPage, ...] = ()
    """The cell's scans that the part is shown. Their offsets are in `row.text` too."""

    @property
    def order(self) -> tuple[int, ...]:
        return *self.span, *(scan.page for scan in self.scans)

    @property
    def length(self) -> int:
        return self.span[1] - self.span[0]

    @property
    def cells(self) -> Cells:
        scans = tuple(replace(scan, offset=scan.offset - self.span[0]) for scan in self.scans)
        own = DocumentContent(self.column, self.row.text[slice(*self.span)], scans)
        return {**self.row.cells, **dict.fromkeys(self.long_columns, ""), self.column: own}

    @property
    def name(self) -> str:
        if self.scans:
            first, last = self.scans[0].page + 1, self.scans[-1].page + 1
            pages = f"page {first}" if first == last else f"pages {first} to {last}"
            return f"{pages} of {self.scans[0].name}"
        start, end = (each - self.row.spans[self.column][0][0] for each in self.span)
        return f"the part of `{self.column}` from character {start} to {end}"

    @property
    def hidden(self) -> list[CharSpan]:
        (start, end), *copies = self.row.spans[self.column]
        others = (self.row.spans[name] for name in self.long_columns if name != self.column)
        spans = [(start, self.span[0]), (self.span[1], end), *copies]
        spans += (span for each in others for span in each)
        return sorted(span for span in spans if span[0] < span[1])

    def sees(self, span: CharSpan) -> bool:
        return not any(overlaps(span, each) for each in self.hidden)

    def margin(self, span: CharSpan) -> int:
        """The distance from `span` to the nearest cut."""
        gaps = (max(start - span[1], span[0] - end) for start, end in self.hidden)
        return min(gaps, default=len(self.row.text))

    def shown(self, stop: int) -> QuoteSource:
        """The visible text before `stop`. Each piece is numbered with its offset in the row.

        The pieces are joined by a break, so that no quote runs across what is hidden.
        """
        edges = [0, *(min(at, stop) for span in self.hidden for at in span), stop]
        pieces = zip(edges[::2], edges[1::2], strict=True)
        return QuoteSource.of([(a, self.row.text[a:b]) for a, b in pieces if a < b])
