"""`endstop fit`: read the labelled rows, have a teacher label the rest, and write the task."""

import logging
import signal
from functools import partial
from pathlib import Path
from typing import Any

from endstop.batch.extraction import Extraction
from endstop.batch.inputs.rows import require
from endstop.batch.prompts import as_text
from endstop.batch.running import interruptible
from endstop.batch.state.journal import RowSet
from endstop.commands.batch.job import finished_job
from endstop.commands.batch.plan import JobPlan, plan_job
from endstop.commands.eval.command import load_rows
from endstop.commands.eval.plain import plain_asker
from endstop.commands.fit.report import as_text as report_text
from endstop.commands.fit.report import name_rows
from endstop.config.fit_settings import FitSettings
from endstop.contract.errors import EndstopError, StartupError
from endstop.evaluation.labelled_rows import LabelledRow, LabelledRows
from endstop.fitting.labels.rows import FEWEST_TO_HOLD_OUT, Row
from endstop.fitting.output import check_output, publish, staging

log = logging.getLogger("endstop")

_TEACHER_FLAGS = {
    "--url": "--teacher",
    "--model": "--teacher-model",
    "--api-key": "--teacher-api-key",
}


def fit(name: str, settings: FitSettings, schema: str, labels: str | None, output: str) -> str:
    """Returns the report for the user."""
    folder = Path(output).expanduser().resolve()
    check_output(folder)
    job = settings.teacher_job if settings.teacher else settings.job
    # Only a teacher's job is run, but any plan reads the schema and the prompt as a job does.
    plan = plan_job(schema, folder.with_name(f"{folder.name}.teacher.jsonl"), job)
    plan = plan.without_enum_options()
    extraction = plan.operation
    assert isinstance(extraction, Extraction) and plan.constraint
    loaded = load_rows(name, labels, plan, extraction, needs_labels=not settings.teacher)
    if labels and not loaded.labelled:
        log.warning("No row has a label in the column %r, so the teacher labels them all.", labels)
    if missing := loaded.labels.fields_without_column:
        raise StartupError(
            f"{name} has no column for {', '.join(missing[:5])}, so a fit would learn that they "
            "are always null. Add the columns, or take those fields out of the schema."
        )
    if len(loaded.labelled) + len(loaded.unlabelled) * bool(settings.teacher) >= FEWEST_TO_HOLD_OUT:
        require("peft", "Training an adapter", extra="fit")
    name_rows(
        "Left out, since they can't be read", {r.number: r.fault or "" for r in loaded.unreadable}
    )
    columns = extraction.request.prompt.columns

    def texts(row: LabelledRow) -> tuple[str, ...]:
        return tuple(as_text(row.cells[column]) for column in columns)

    rows, teacher = [Row(row.number, texts(row), row.label) for row in loaded.labelled], None
    if settings.teacher and loaded.unlabelled:
        teacher, taught = _ask_teacher(name, plan, extraction, loaded)
        asked = (row for row in loaded.unlabelled if row.number in taught)
        rows += (Row(row.number, texts(row), taught[row.number], by_teacher=True) for row in asked)
    else:
        name_rows("Left out", dict.fromkeys((r.number for r in loaded.unlabelled), "No label."))
    empty = {row.number: "The prompt's cells are empty." for row in rows if not row.key}
    name_rows("Left out", empty)
    rows = [row for row in rows if row.key]

    from endstop.fitting.fit import fit_task

    prompt = extraction.request.prompt.text
    try:
        with interruptible(), staging(folder) as staged:
            task, report = fit_task(
                rows, plan.constraint, prompt, teacher, settings, staged, name_rows
            )
            publish(task, staged, folder)
    except KeyboardInterrupt:
        log.info("Stopped. No task was written.")
        raise SystemExit(128 + signal.SIGINT) from None
    return report_text(task, report, output)


def _ask_teacher(
    name: str, plan: JobPlan, extraction: Extraction, loaded: LabelledRows
) -> tuple[str, dict[int, Any]]:
    """Runs a bulk job on the unlabelled rows. Returns the model's name, and its labels by row."""
    only, labels, failed = RowSet(), {}, {}
    for row in loaded.unlabelled:
        only.add(row.number)
    plan.files.output.parent.mkdir(parents=True, exist_ok=True)
    rows = plan.rows_of(name, loaded.source, only)
    log.info("Asking the teacher to label %d rows", len(loaded.unlabelled))
    try:
        with (
            finished_job(plan, rows, partial(plain_asker, plan, extraction)) as run,
            run.job.journal.by_row() as line_of,
        ):
            for row in loaded.unlabelled:
                if (error := extraction.error_in(line := line_of(row.number))) is None:
                    labels[row.number] = line["output"]
                else:
                    failed[row.number] = error
    except EndstopError as error:
        raise StartupError(_in_own_flags(error.message)) from None
    name_rows("Left out, since the teacher failed", failed)
    return run.model, labels


def _in_own_flags(message: str) -> str:
    """The job's errors name the flags of `endstop batch`."""
    for theirs, ours in _TEACHER_FLAGS.items():
        message = message.replace(theirs, ours)
    return message
