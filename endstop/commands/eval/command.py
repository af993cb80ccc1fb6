"""`endstop eval`: run a bulk job on rows that have labels, and score its answers."""

import asyncio
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from endstop.batch import exact_numbers
from endstop.batch.extraction import Extraction
from endstop.batch.parts.validating import Checker
from endstop.batch.state.journal import RowSet
from endstop.batch.tasks import TaskPrompt
from endstop.commands.batch.job import JobRun, finished_job
from endstop.commands.batch.plan import JobPlan, plan_job
from endstop.commands.eval.plain import plain_asker
from endstop.commands.report_text import printable
from endstop.commands.schema_file import naming_in_errors, read_class
from endstop.config.base import flag
from endstop.config.batch_settings import BatchSettings
from endstop.contract.constraint import Literals
from endstop.contract.errors import EndstopError, StartupError
from endstop.evaluation.labelled_rows import LabelledRow, LabelledRows, load_labelled
from endstop.evaluation.labels import UNLABELLED, Labels
from endstop.evaluation.plain_server import broken_rule
from endstop.evaluation.report import Report, Run, report_on


def evaluate(
    name: str, settings: BatchSettings, schema: str | None, labels: str | None, output: str | None
) -> Report:
    """With `output`, every row is answered, as in a bulk job. Without, only the labelled ones."""
    if schema is None and not settings.task:
        raise StartupError("Give --schema, or a fitted task as --task.")
    for setting in ("keep", "retry_failed") if not output else ():
        if getattr(settings, setting):
            raise StartupError(f"{flag(setting)} needs --output.")
    with TemporaryDirectory(prefix="endstop-eval-") as folder:
        plan = plan_job(schema, Path(output or Path(folder, "answers.jsonl")), settings)
        plan = plan if output else plan.without_enum_options()
        extraction = plan.operation
        assert isinstance(extraction, Extraction)
        rows = load_rows(name, labels, plan, extraction)
        with naming_in_errors(schema or "--task"):
            invalid = asyncio.run(_invalid_labels(rows))
        if schema and read_class(schema):
            rows = replace(rows, rows=[_as_instance(row, rows, extraction) for row in rows.rows])
        source = rows.source.with_columns(
            list(dict.fromkeys((*rows.source.columns, *plan.columns)))
        )
        only = RowSet()
        for row in rows.labelled:
            only.add(row.number)
        job_rows = plan.rows_of(name, source, None if output else only)
        plain = partial(plain_asker, plan, extraction)
        job = finished_job(plan, job_rows, plain, is_kept=bool(output))
        with job as run, run.job.journal.by_row() as line_of:
            report = report_on(rows, invalid, line_of, extraction, _described(run, settings))
    if len(report.failed) == report.scores.rows:
        first = printable(report.failed[0].cause or "")
        raise EndstopError(f"Every labelled row failed, so there is no score. The first: {first}")
    return report


def load_rows(
    name: str, column: str | None, plan: JobPlan, extraction: Extraction, needs_labels: bool = True
) -> LabelledRows:
    request, shape = extraction.request, plan.constraint and plan.constraint.shape
    choices = request.choices if isinstance(request, TaskPrompt) else ()
    choices = shape.options if isinstance(shape, Literals) else choices
    labels = Labels(column, {"enum": list(choices)} if choices else request.schema)
    with plan.advising_on_columns():
        rows = load_labelled(
            name,
            replace(extraction, id_column=None).columns,
            labels,
            encoding=plan.settings.encoding,
            sheet=plan.settings.sheet,
            ignored=plan.files.all,
            id_column=extraction.id_column,
            needs_labels=needs_labels,
        )
    if needs_labels and not rows.labelled:
        faults = (f" Row {row.number}: {printable(row.fault or '')}" for row in rows.unreadable)
        raise StartupError(f"{name} has no row with a label that can be read.{next(faults, '')}")
    return rows


async def _invalid_labels(rows: LabelledRows) -> dict[int, str]:
    """A label that lacks some of the fields' columns can't be held to the schema's `required`."""
    if (schema := rows.labels.schema) is None:
        return {}
    invalid, is_partial = {}, bool(rows.labels.fields_without_column)
    with closing(Checker(exact_numbers.dumps(schema))) as checker:
        for row in rows.labelled:
            found = await checker.violation(exact_numbers.dumps(row.label))
            if found and not (is_partial and found.keyword in ("required", "anyOf", "oneOf")):
                advice = ". Write it in its standard form." * (found.keyword == "format")
                invalid[row.number] = f"The label {broken_rule(found)}{advice}"
    return invalid


def _as_instance(row: LabelledRow, rows: LabelledRows, extraction: Extraction) -> LabelledRow:
    """An answer has its class's defaults and what its validators made, so a label gets them too."""
    if row.label is not UNLABELLED:
        with suppress(EndstopError):
            instance = extraction.read(exact_numbers.dumps(row.label))
            return replace(row, label=rows.labels.labelled_part(instance))
    return row


def _described(run: JobRun, settings: BatchSettings) -> Run:
    rows = len(run.job.rows.numbers) - run.earlier_rows
    rate = rows / run.seconds if rows else None
    speed = rows, run.seconds, rate, settings.on_ray
    return Run(run.model, settings.task, not run.is_plain, run.earlier_rows, *speed)
