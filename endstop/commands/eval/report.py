"""The report of `endstop eval`, for a person to read or as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from endstop.batch import exact_numbers
from endstop.commands.report_text import (
    count_of_rows,
    cut,
    percent,
    printable,
    table,
    with_interval,
)
from endstop.evaluation.report import Mistake, NamedRow, Report
from endstop.evaluation.review import Passed
from endstop.evaluation.scores import Score

_MOST_FIELDS, _MOST_MISTAKES, _MOST_ROWS, _MOST_CAUSES = 40, 8, 8, 3
_VALUE_WIDTH, _TEXT_WIDTH, _CAUSE_WIDTH = 32, 44, 200


def as_json_text(report: Report) -> str:
    return "\n".join(map(printable, exact_numbers.dumps(asdict(report), indent=2).split("\n")))


def as_text(report: Report) -> str:
    parts = (_summary, _fields, _baselines, _mistakes, _review, _thresholds, _left_out, _notes)
    sections = ("\n".join(map(printable, part(report))) for part in parts)
    return "\n\n".join(filter(None, sections))


def _summary(report: Report) -> Iterator[str]:
    run, scores = report.run, report.scores
    subject = f"The task {run.task}" if run.task else run.model
    failed = f", of which {len(report.failed)} failed" if report.failed else ""
    f1 = with_interval(scores.overall.f1)
    yield f"{subject} has an F1 of {f1} on {count_of_rows(scores.rows)}{failed}."
    yield f"Wholly right: {percent(scores.rows_right)} of rows. Brackets hold 95% intervals."
    if run.rows_per_second:
        loading = ", with the models' loading" * run.includes_loading
        yield f"Speed: {run.rows_per_second:,.2f} rows a second, in {run.seconds:.1f} s{loading}."
    if run.earlier_rows:
        yield f"--output already had the answers to {count_of_rows(run.earlier_rows)}."


def _fields(report: Report) -> Iterator[str]:
    def cells(name: str, score: Score) -> list[str]:
        return [
            cut(name, 2 * _VALUE_WIDTH),
            with_interval(score.precision) if score.answered else "-",
            with_interval(score.recall) if score.labelled else "-",
            with_interval(score.f1) if score.answered or score.labelled else "-",
            str(score.labelled),
        ]

    fields = list(report.scores.fields.items())
    rows = [cells(_field(name), score) for name, score in fields[:_MOST_FIELDS]]
    rows += [cells("All fields", report.scores.overall)] * (len(fields) != 1)
    yield from table(["Field", "Precision", "Recall", "F1", "Labels"], rows)
    if len(fields) > _MOST_FIELDS:
        yield f"--json has {len(fields) - _MOST_FIELDS} more fields."


def _baselines(report: Report) -> Iterator[str]:
    scores = report.scores
    own = scores.overall.f1.value, scores.fields_right.value, scores.rows_right.value
    named = {"Always null": scores.always_null, "The commonest label": scores.always_commonest}
    figures = {"These answers": own} | {
        name: (each.f1, each.fields_right, each.rows_right) for name, each in named.items()
    }
    rows = [[name, f"{f1:.2f}", f"{a:.0%}", f"{b:.0%}"] for name, (f1, a, b) in figures.items()]
    yield from table(["Baselines", "F1", "Fields right, with nulls", "Rows right"], rows)


def _mistakes(report: Report) -> Iterator[str]:
    def cells(each: Mistake) -> list[str]:
        return [
            _name(each),
            cut(_field(each.field), _VALUE_WIDTH),
            _value(each.expected),
            _value(each.answered),
            "-" if each.confidence is None else f"{each.confidence:.2f}",
            cut(" ".join(each.text.split()), _TEXT_WIDTH),
        ]

    if shown := report.mistakes[:_MOST_MISTAKES]:
        which = "most confident" if shown[0].confidence is not None else "first"
        yield f"Errors, the {which} {len(shown)} of {len(report.mistakes)}:"
        header = ["Row", "Field", "Label", "Answer", "Confidence", "Text"]
        yield from table(header, list(map(cells, shown)))


def _review(report: Report) -> Iterator[str]:
    if (review := report.review) and (report.run.task or report.review_below):
        kinds = {"Values": review.values, "Nulls": review.nulls, "Together": review.together}
        kinds = kinds if review.nulls.total else {"Values": review.values}
        rows = [[name, *_passed(each)] for name, each in (kinds | {"Rows": review.rows}).items()]
        yield from table(["Outside `review`", "Need no review", "Of those, wrong"], rows)


def _thresholds(report: Report) -> Iterator[str]:
    rows = [
        [f"{each.review_below:g}", *_passed(each.review.together), *_passed(each.review.rows)]
        for each in report.thresholds
    ]
    header = ["--review-below", "Values let through", "Of those, wrong", "Rows", "Of those, wrong"]
    if not rows:
        return
    yield from table(header, rows)
    yield "A value that was overruled or closed is held back at any threshold."
    if report.run.task:
        yield "This table omits any thresholds from the fit's --max-error, which a job adds."
    if report.review and (count := report.review.left_out):
        yield f"No review can list the values that an answer left out, of which there are {count}."


def _left_out(report: Report) -> Iterator[str]:
    yield from _named("Failed, and scored as having no values", report.failed)
    yield from _named("Scored, but the label breaks the schema", report.invalid_labels)
    yield from _named("Not scored, since the row or its label can't be read", report.unreadable)
    yield from _named("Not scored, since there is no label", report.unlabelled)
    if fields := report.fields_without_labels:
        yield f"Not scored, since no column labels them: {cut(', '.join(fields), _CAUSE_WIDTH)}"


def _notes(report: Report) -> Iterator[str]:
    if not report.run.is_endstop:
        yield "The server isn't Endstop, so it got a plain response_format, without `x-quote`."
        yield "There are no confidences, and a reply that breaks the schema counts as failed."
    elif not report.thresholds:
        yield "The server gave no confidences, so there are no review thresholds."
    yield "Precision, recall and F1 count the values that aren't null."
    yield from report.comparison


def _named(what: str, rows: Sequence[NamedRow]) -> Iterator[str]:
    if rows:
        yield f"{what}: {count_of_rows(len(rows))}"
    by_cause = defaultdict[str | None, list[str]](list)
    for row in rows:
        by_cause[row.cause].append(_name(row))
    for cause, names in list(by_cause.items())[:_MOST_CAUSES]:
        listed = ", ".join(names[:_MOST_ROWS] + ["..."] * (len(names) > _MOST_ROWS))
        because = f": {cut(cause, _CAUSE_WIDTH)}" if cause else ""
        yield f"  Row{'s' * (len(names) > 1)} {listed}{because}"
    if len(by_cause) > _MOST_CAUSES:
        yield "  --json has the others."


def _passed(passed: Passed) -> list[str]:
    errors = percent(passed.error_rate, digits=1) if passed.passed else "-"
    return [f"{passed.share:.0%} ({passed.passed} of {passed.total})", errors]


def _field(name: str) -> str:
    return name.removeprefix("/") or "The reply"


def _name(row: NamedRow | Mistake) -> str:
    return str(row.row) if row.id is None else f"{row.row} ({cut(str(row.id), _VALUE_WIDTH)})"


def _value(value: Any) -> str:
    return cut(exact_numbers.dumps(value), _VALUE_WIDTH)
