"""What `endstop fit` prints: the rows that it can't use, and the scores before and after."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from endstop.commands.report_text import (
    count_of_rows,
    cut,
    percent,
    printable,
    table,
    with_interval,
)
from endstop.evaluation.scores import Scores
from endstop.gateway.tasks.task import Method, Task

if TYPE_CHECKING:
    from endstop.fitting.calibration.review import Bound
    from endstop.fitting.fit import FitReport

log = logging.getLogger("endstop")

_MOST_CAUSES, _MOST_ROWS, _MOST_FIELDS = 20, 200, 40
_CAUSE_WIDTH, _FIELD_WIDTH = 240, 64
_METHODS: dict[Method, str] = {
    "unfitted": "No fitting",
    "examples": "Examples in the prompt",
    "adapter": "A LoRA adapter",
}


def name_rows(what: str, causes: dict[int, str]) -> None:
    by_cause = defaultdict[str, list[int]](list)
    for at, (row, cause) in enumerate(sorted(causes.items())):
        is_shown = cause in by_cause or len(by_cause) < _MOST_CAUSES
        if at < _MOST_ROWS:
            by_cause[cause if is_shown else "Other causes."].append(row)
    lines = [
        f"  Row{'s' * (len(rows) > 1)} {', '.join(map(str, rows))}: {cut(cause, _CAUSE_WIDTH)}"
        for cause, rows in by_cause.items()
    ]
    if lines:
        heading = f"{what}: {count_of_rows(len(causes))}, numbered from 0 under any header."
        log.warning("%s", "\n".join(map(printable, (heading, *lines))))


def as_text(task: Task, report: "FitReport", folder: str) -> str:
    parts = (_methods(task, report), _fields(task, report), _review(report), _ending(task, folder))
    sections = ("\n".join(map(printable, part)) for part in parts)
    return "\n\n".join(filter(None, sections))


def _methods(task: Task, report: "FitReport") -> Iterator[str]:
    if report.is_cross_validated:
        yield f"{report.held_out} rows were each held out in turn. Brackets hold 95% intervals."
    else:
        yield f"{report.held_out} of {report.rows} rows were held out. Brackets hold 95% intervals."
    if report.teacher_rows:
        yield f"{report.teacher_rows} of the labels are a model's, from {report.teacher}."
        if report.is_scored_by_teacher:
            yield "So the scores and error rates show agreement with that model, and not the truth."
        else:
            yield "The held-out labels are all yours."
    yield ""
    rows = []
    for method, scores in report.scores.items():
        failed = report.failed[method]
        rows.append([_METHODS[method], *_cells(scores), f"{failed} failed" if failed else ""])
        if method == task.method:
            if report.without_guesses:
                rows.append(["  with guesses as null", *_cells(report.without_guesses), ""])
            rows[-1][-1] = "Kept"
    yield from table(["Method", "F1", "Rows wholly right", ""], rows)
    if failed := report.failed[task.method]:
        yield f"The task failed on {count_of_rows(failed)}. `endstop eval` gives the causes."
    if report.no_adapter:
        yield f"No adapter was trained, since {report.no_adapter}."
    if report.without_guesses:
        yield "A guess is a quote that the model took because what it wanted wasn't in the text."
    if report.learnt_held_out:
        yield "After it was scored, the adapter learnt the held-out rows too."


def _cells(scores: Scores) -> list[str]:
    return [with_interval(scores.overall.f1), percent(scores.rows_right)]


def _fields(task: Task, report: "FitReport") -> Iterator[str]:
    before = report.scores["unfitted"].fields
    after = (report.without_guesses or report.scores[task.method]).fields
    rows = [
        [
            cut(name.removeprefix("/"), _FIELD_WIDTH),
            f"{before[name].f1.value if name in before else 0:.2f}",
            f"{score.f1.value:.2f}",
            str(score.labelled),
        ]
        for name, score in after.items()
        if score.labelled
    ]
    if len(after) > 1 and after is not before:
        yield from table(["Field", "F1 before", "F1 after", "Labels"], rows[:_MOST_FIELDS])


def _review(report: "FitReport") -> Iterator[str]:
    if report.max_error is None or not (report.values and report.nulls):
        return
    rate = f"{100 * report.max_error:g}%"
    if report.is_cross_validated:
        yield f"There are too few rows to bound the error rate at {rate}. Every value needs review."
        return
    yield from _bounded("values", report.values, report.rows, rate)
    if report.nulls.held_out:
        yield from _bounded("nulls", report.nulls, report.rows, rate)
    if report.values.passed or report.nulls.passed:
        yield (
            f"With {report.confidence:.0%} confidence for each, at most {rate} of the values and "
            f"{rate} of the nulls outside `review` are wrong, on rows like the held-out ones."
        )


def _bounded(kind: str, bound: "Bound", rows: int, rate: str) -> Iterator[str]:
    if bound.passed:
        yield (
            f"{bound.passed / bound.held_out:.0%} of the {bound.held_out} held-out {kind} need no "
            f"review, and {bound.wrong} of those were wrong."
        )
    elif bound.held_out < bound.needed:
        more = (
            f" That takes at least {rows * bound.needed // bound.held_out} rows."
            if bound.held_out
            else ""
        )
        yield (
            f"There are too few rows to bound the error rate of {kind} at {rate}, so all {kind} "
            f"need review: {bound.held_out} were held out, of {bound.needed} needed.{more}"
        )
    else:
        yield (
            f"All {kind} need review: with so few rows, even the surest of the {bound.held_out} "
            f"held out can't show an error rate under {rate}. Label more, or raise --max-error."
        )


def _ending(task: Task, folder: str) -> Iterator[str]:
    held = f"holds {count_of_rows(len(task.examples))}" if task.examples else "holds no rows"
    yield f"{folder} is a task for {task.model.name}, and {held} of your data."
    yield f"To serve it, run: endstop serve --task {shlex.quote(f'NAME={folder}')}"
