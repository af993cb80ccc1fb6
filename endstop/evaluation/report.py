"""From a job's lines and their rows' labels to everything that an evaluation reports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from endstop.batch.extraction import Extraction
from endstop.batch.operations import Line
from endstop.batch.prompts import as_text
from endstop.evaluation.comparing import Comparison, compare, is_value, unanswered
from endstop.evaluation.equality import RULES
from endstop.evaluation.labelled_rows import LabelledRow, LabelledRows
from endstop.evaluation.review import Review, is_listed, review_of
from endstop.evaluation.scores import Scores, score

THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_EXCERPT = 200


@dataclass(frozen=True)
class NamedRow:
    row: int
    id: Any
    """The cell of --id, or None."""
    cause: str | None


@dataclass(frozen=True)
class Mistake:
    row: int
    id: Any
    field: str
    pointer: str | None
    expected: Any
    answered: Any
    confidence: float | None
    in_review: bool
    text: str
    """The start of the row's cells."""


@dataclass(frozen=True)
class Threshold:
    review_below: float
    review: Review


@dataclass(frozen=True)
class Run:
    """Where the answers came from, and how fast."""

    model: str
    task: str | None
    is_endstop: bool
    earlier_rows: int
    """The rows whose answers were read from --output."""
    rows: int
    seconds: float
    rows_per_second: float | None
    includes_loading: bool
    """On Ray Data the models load after the rows have been submitted."""


@dataclass(frozen=True)
class Report:
    run: Run
    scores: Scores
    mistakes: list[Mistake]
    """The mistakes with the highest confidence come first."""
    review_below: float
    review: Review | None
    """For the `review` that this job's own lines have. None if the server isn't Endstop."""
    thresholds: list[Threshold]
    """Each takes the place of a task's own thresholds. Empty if the answers have no confidences."""
    failed: list[NamedRow]
    unlabelled: list[NamedRow]
    unreadable: list[NamedRow]
    invalid_labels: list[NamedRow]
    """Labels that break the schema. They are scored, though no reply can be wholly right."""
    fields_without_labels: list[str]
    comparison: tuple[str, ...] = RULES


def report_on(
    rows: LabelledRows,
    invalid: dict[int, str],
    line_of: Callable[[int], Line],
    extraction: Extraction,
    run: Run,
) -> Report:
    """`invalid` says, by a row's number, how its label breaks the schema."""

    def named(row: LabelledRow, cause: str | None) -> NamedRow:
        return NamedRow(row.number, row.cells.get(extraction.id_column or ""), cause)

    schema, labelled = extraction.output_schema, rows.labelled
    every, answered = list[list[Comparison]](), list[tuple[list[Comparison], Line]]()
    failed, mistakes = list[NamedRow](), list[Mistake]()
    for row in labelled:
        if (error := extraction.error_in(line := line_of(row.number))) is not None:
            every.append(unanswered(row.label, schema))
            failed.append(named(row, error))
            continue
        every.append(found := compare(row.label, rows.labels.labelled_part(line["output"]), schema))
        answered.append((found, line))
        mistakes += _mistakes(row, found, line, extraction)

    def review_at(threshold: float, lines: Sequence[tuple[list[Comparison], Line]]) -> Review:
        revised = replace(extraction, review_below=threshold).revised
        return review_of([(found, revised(line)["review"]) for found, line in lines])

    unmarked = [(found, _without_task_marks(line)) for found, line in answered]
    confidences = (each["confidence"] for _, line in answered for each in line["fields"])
    thresholds = THRESHOLDS if any(each is not None for each in confidences) else ()
    return Report(
        run,
        score(every),
        sorted(mistakes, key=lambda each: 1 if each.confidence is None else -each.confidence),
        extraction.review_below,
        review_at(extraction.review_below, answered) if run.is_endstop else None,
        [Threshold(each, review_at(each, unmarked)) for each in thresholds],
        failed,
        [named(row, None) for row in rows.unlabelled],
        [named(row, row.fault) for row in rows.unreadable],
        [named(row, invalid[row.number]) for row in labelled if row.number in invalid],
        rows.labels.fields_without_column,
    )


def _without_task_marks(line: Line) -> Line:
    return line | {"fields": [each | {"review": False} for each in line["fields"]]}


def _mistakes(
    row: LabelledRow, found: Sequence[Comparison], line: Line, extraction: Extraction
) -> list[Mistake]:
    confidences = {each["pointer"]: each["confidence"] for each in line["fields"]}
    cells = (as_text(row.cells[name])[:_EXCERPT] for name in extraction.request.prompt.columns)
    name, text = (row.number, line.get("id")), " | ".join(cells)[:_EXCERPT]
    return [
        Mistake(
            *name,
            each.field,
            each.pointer,
            each.expected,
            each.answered,
            confidences.get(each.pointer),
            each.pointer is not None and is_listed(each.pointer, line["review"]),
            text,
        )
        for each in found
        if not each.right and (each.pointer is not None or is_value(each.expected))
    ]
