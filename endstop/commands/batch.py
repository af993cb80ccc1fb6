"""`endstop batch`: check a job, run its remaining rows, and write its table."""

import asyncio
import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from endstop.batch.extraction import Extraction
from endstop.batch.files import JobFiles
from endstop.batch.inputs.documents import Documents
from endstop.batch.inputs.opening import open_input
from endstop.batch.operations import Operation
from endstop.batch.remote_model import RemoteModel
from endstop.batch.running import BatchModel, interruptible, run_rows
from endstop.batch.state.job import Job
from endstop.batch.state.job_inputs import DocumentRows, FileRows, JobInput
from endstop.batch.state.manifest import Manifest, earlier_job
from endstop.batch.state.survey import refuse_paths, refuse_repeated_ids
from endstop.batch.tables.writing import TABLE_SUFFIXES, Table
from endstop.commands import batch_manifest
from endstop.commands.batch_operation import read_operation
from endstop.commands.batch_progress import progress, stopping_resumably, summary
from endstop.commands.check_report import warnings_as_text
from endstop.commands.schema_file import naming_in_errors, read_class
from endstop.config.batch_settings import BatchSettings
from endstop.contract.constraint import Constraint
from endstop.contract.errors import StartupError
from endstop.gateway.protocol.request_bodies import ConstraintBody
from endstop.grammar_cache.schema.advice import MAY_REFUSE

log = logging.getLogger("endstop")

SOME_ROWS_FAILED = 3
_OTHER_FORMATS = (*TABLE_SUFFIXES, ".tsv", ".xls", ".xlsm", ".ods", ".pq", ".gz", ".zip")
"""A file with one of these suffixes would mislead if it held JSON Lines."""


def batch(name: str, schema: str | None, output: Path, settings: BatchSettings) -> int:
    """Returns the exit status."""
    files = JobFiles(output, schema is not None and output.suffix.lower() in TABLE_SUFFIXES)
    if not (earlier := earlier_job(files)):
        _check_format(files)
    if schema is not None:
        settings = batch_manifest.settings_as_begun(earlier, settings)
    operation, constraint = read_operation(schema, settings, files.is_table)
    operation, source = batch_manifest.source_as_begun(earlier, operation, settings)
    rows = _open_rows(name, operation, files, settings, is_new=not earlier)
    copied = list(dict.fromkeys(filter(None, (*rows.key_columns, settings.id, *settings.keep))))
    table = None
    if files.is_table and isinstance(operation, Extraction):
        table = Table(output, operation.output_schema, copied)
        table.check_size(len(rows.numbers))
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        remote, model = None, settings.model
        if settings.url:
            remote = runner.run(_connect(settings.url, settings))
            stack.callback(lambda: runner.run(remote.aclose()))
            wanted = settings.model if "model" in settings.model_fields_set else None
            model = runner.run(remote.served_name(wanted))
            if isinstance(operation, Extraction):
                operation.request.fields["model"] = model
        description = {
            "input": rows.identity,
            "schema": batch_manifest.schema_text(schema, constraint, settings),
            **batch_manifest.job_description(operation, source, model, settings),
        }
        job = Job(files, rows, operation, stack.enter_context(closing(Manifest(files))))
        job.begin(description, settings.retry_failed)
        if (done := len(job.journal.tally.done)) < len(rows.numbers):
            if done:
                log.info("Resuming, with %d of %d rows done", done, len(rows.numbers))
            if schema and constraint and isinstance(operation, Extraction):
                runner.run(_warn_of_schema(schema, operation, constraint, remote, settings))
            with stopping_resumably(job):
                _run(job, remote, runner, settings)
        if table:
            log.info("Writing %s", output)
            with stopping_resumably(job), interruptible():
                job.write_table(table, copied)
        log.info("%s", summary(job))
        return SOME_ROWS_FAILED if job.journal.tally.failed else 0


def _check_format(files: JobFiles) -> None:
    if not files.is_table and (suffix := files.output.suffix.lower()) in _OTHER_FORMATS:
        if suffix in TABLE_SUFFIXES:
            raise StartupError(
                "A table needs --schema. For OpenAI's batch format, give a .jsonl file as --output."
            )
        raise StartupError(f"A job can't write {suffix}. Give a .xlsx, .csv, .parquet or .jsonl.")


def _open_rows(
    name: str, operation: Operation, files: JobFiles, settings: BatchSettings, is_new: bool
) -> JobInput:
    columns = list(dict.fromkeys((*operation.columns, *settings.keep)))
    try:
        source = open_input(
            name, columns, encoding=settings.encoding, sheet=settings.sheet, ignored=files.all
        )
    except StartupError as error:
        if "has no column" not in error.message or settings.prompt is not None:
            raise
        advice = "Give --schema, unless the input is in OpenAI's batch format."
        if isinstance(operation, Extraction):
            advice = "The default prompt is {text}. Name your column, as in --prompt '{body}'."
        raise StartupError(f"{error.message} {advice}") from None
    if isinstance(source, Documents):
        return DocumentRows(source)
    if settings.encoding is None and source.encoding not in (None, "utf-8"):
        log.info("Reading %s as %s. If that is wrong, give --encoding.", name, source.encoding)
    if is_new and not isinstance(operation, Extraction):
        refuse_repeated_ids(source)
    elif is_new and isinstance(operation, Extraction) and not settings.paths_as_text:
        refuse_paths(source, operation.request.prompt.columns)
    optional = [name for name in columns if name not in operation.columns]
    return FileRows(replace(source, optional=optional))


def _run(
    job: Job, remote: RemoteModel | None, runner: asyncio.Runner, settings: BatchSettings
) -> None:
    done = job.journal.tally.done
    if settings.on_ray:
        from endstop.cluster.ray_data import run_on_ray

        run_on_ray(job.rows, done, job.operation.ask, progress(job), settings)
        return
    with ExitStack() as stack:
        model: BatchModel | None = remote
        if model is None:
            from endstop.batch.local_model import LocalModel

            model = local = LocalModel(settings.serving, settings.concurrency)
            stack.callback(lambda: runner.run(local.aclose()))
            runner.run(local.warm_up())
            log.info("Ready, for %d rows at once", local.concurrency)
        with progress(job) as record, interruptible():
            runner.run(run_rows(job.rows.except_for(done), job.operation.ask, model, record))


async def _connect(url: str, settings: BatchSettings) -> RemoteModel:
    """An aiohttp session must be made inside its event loop."""
    return RemoteModel(url, settings.api_key, settings.concurrency)


async def _warn_of_schema(
    schema: str,
    operation: Extraction,
    constraint: Constraint,
    remote: RemoteModel | None,
    settings: BatchSettings,
) -> None:
    with naming_in_errors(schema):
        report = await (
            _ask_for_report(operation, remote) if remote else _report(constraint, settings)
        )
    if read_class(schema):
        report["warnings"] = [each for each in report["warnings"] if each["code"] != MAY_REFUSE]
    if warnings := warnings_as_text(report):
        log.info("%s", warnings)


async def _report(constraint: Constraint, settings: BatchSettings) -> dict[str, Any]:
    from endstop.commands.check import report_on
    from endstop.grammar_cache.compile.for_upstreams import BYTES

    return await report_on(constraint, [], BYTES, settings)


async def _ask_for_report(operation: Extraction, remote: RemoteModel) -> dict[str, Any]:
    """The route takes only a constraint, and may refuse a chat's other fields."""
    fields = operation.request.fields
    body = {name: fields[name] for name in ConstraintBody.model_fields if name in fields}
    status, report = await remote.ask_once("/v1/grammars", body)
    if status in (404, 405):
        raise StartupError(
            "--url is not Endstop, so no row would be checked. Put a sidecar in front of it."
        )
    if status != 200:
        raise StartupError(report["error"]["message"])
    return report
