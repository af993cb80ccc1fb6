"""What a job is to do, from its arguments and its earlier run, before any model is reached."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from endstop.batch.extraction import Extraction
from endstop.batch.files import JobFiles
from endstop.batch.inputs.documents.folders import Documents
from endstop.batch.inputs.tabular.input_file import InputFile
from endstop.batch.operations import Operation
from endstop.batch.state.job_inputs import DocumentRows, FileRows, JobInput
from endstop.batch.state.journal import RowSet
from endstop.batch.state.manifest import earlier_job
from endstop.batch.state.survey import refuse_paths, refuse_repeated_ids
from endstop.batch.tables.writing import TABLE_SUFFIXES
from endstop.checkpoint.task_folder import read_task
from endstop.commands.batch.manifest import (
    job_description,
    schema_text,
    settings_as_begun,
    source_as_begun,
    task_digest,
)
from endstop.commands.batch.operation import read_operation, task_operation
from endstop.config.batch_settings import BatchSettings
from endstop.contract.constraint import Constraint
from endstop.contract.errors import StartupError
from endstop.gateway.tasks.task import Task

log = logging.getLogger("endstop")

_OTHER_FORMATS = (*TABLE_SUFFIXES, ".tsv", ".xls", ".xlsm", ".ods", ".pq", ".gz", ".zip")
"""A file with one of these suffixes would mislead if it held JSON Lines."""


@dataclass(frozen=True)
class JobPlan:
    files: JobFiles
    earlier: dict[str, Any]
    """The manifest of the run to resume, which is empty if the job is new."""
    settings: BatchSettings
    operation: Operation
    schema: str | None = None
    """The name that --schema gave."""
    constraint: Constraint | None = None
    quote_source: str | list[str] | None = None
    task: Task | None = None

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys((*self.operation.columns, *self.settings.keep)))

    def without_enum_options(self) -> Self:
        """For a job whose lines are read only for their values and confidences."""
        operation = self.operation
        assert isinstance(operation, Extraction)
        request = operation.request.without_enum_options()
        return replace(self, operation=replace(operation, request=request))

    @contextmanager
    def advising_on_columns(self) -> Iterator[None]:
        """Says where a column's name came from, if the input lacks one that no flag named."""
        try:
            yield
        except StartupError as error:
            lacked = error.message.partition("has no column ")[2].partition(" It has ")[0]
            if not isinstance(self.operation, Extraction):
                names = self.operation.columns
                advice = "Give --schema, unless the input is in OpenAI's batch format."
            elif self.task:
                names = self.task.columns
                advice = "The task reads the columns that it was fitted on, so rename yours."
            else:
                columns = self.operation.request.prompt.columns
                names = [name for name in columns if name not in self.settings.image]
                advice = (
                    "The default prompt is {text}. Name your column, as in --prompt '{body}'. "
                    "For a column of images, give --image."
                )
            if self.settings.prompt is not None or not any(repr(each) in lacked for each in names):
                raise
            raise StartupError(f"{error.message} {advice}") from None

    def rows_of(
        self, name: str, source: InputFile | Documents, only: RowSet | None = None
    ) -> JobInput:
        if isinstance(source, Documents):
            if self.settings.image:
                raise StartupError("A folder's images are sent with no flag. Leave out --image.")
            return DocumentRows(source)
        if self.settings.encoding is None and source.encoding not in (None, "utf-8"):
            log.info("Reading %s as %s. If that is wrong, give --encoding.", name, source.encoding)
        optional = [name for name in source.columns if name not in self.operation.columns]
        source = replace(source, optional=optional)
        is_new, operation = not self.earlier, self.operation
        expects_paths = self.settings.paths_as_text or self.settings.image
        if is_new and not isinstance(operation, Extraction):
            refuse_repeated_ids(source)
        elif is_new and isinstance(operation, Extraction) and not expects_paths:
            refuse_paths(source, operation.request.prompt.columns)
        return FileRows(source, only, self.settings.image)

    def description(self, rows: JobInput, model: str, is_plain: bool) -> dict[str, Any]:
        """What must stay the same for two runs to share a file."""
        settings, folder = self.settings, self.settings.task_folder
        optional = {
            "task": task_digest(folder) if folder else None,
            "server": "plain" if is_plain else None,
            "image": list(settings.image) or None,
        }
        return {
            "input": rows.identity,
            **{name: value for name, value in optional.items() if value or name in self.earlier},
            "schema": schema_text(self.schema, self.constraint, settings),
            **job_description(self.operation, self.quote_source, model, settings),
        }


def plan_job(schema: str | None, output: Path, settings: BatchSettings) -> JobPlan:
    if settings.task and schema is not None:
        raise StartupError("--task has its own schema. Leave out --schema.")
    extracts = schema is not None or bool(settings.task)
    files = JobFiles(output, extracts and output.suffix.lower() in TABLE_SUFFIXES)
    if not (earlier := earlier_job(files)):
        _check_format(files)
    if folder := settings.task_folder:
        task = read_task(folder)
        extraction = task_operation(task, settings, files.is_table)
        return JobPlan(files, earlier, settings, extraction, task=task)
    if schema is not None:
        settings = settings_as_begun(earlier, settings)
    operation, constraint = read_operation(schema, settings, files.is_table)
    operation, source = source_as_begun(earlier, operation, settings)
    return JobPlan(files, earlier, settings, operation, schema, constraint, source)


def _check_format(files: JobFiles) -> None:
    if not files.is_table and (suffix := files.output.suffix.lower()) in _OTHER_FORMATS:
        if suffix in TABLE_SUFFIXES:
            raise StartupError(
                "A table needs --schema. For OpenAI's batch format, give a .jsonl file as --output."
            )
        raise StartupError(f"A job can't write {suffix}. Give a .xlsx, .csv, .parquet or .jsonl.")
