"""Takes a planned job through its model to its finished output."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from endstop.batch.extraction import Extraction
from endstop.batch.images.blindness import TASKS_ARE_BLIND, blindness_of
from endstop.batch.operations import Asker
from endstop.batch.remote_model import RemoteModel
from endstop.batch.running import BatchModel, Record, interruptible, run_rows
from endstop.batch.state.job import Job
from endstop.batch.state.job_inputs import JobInput
from endstop.batch.state.manifest import Manifest
from endstop.batch.tables.writing import Table
from endstop.commands.batch.plan import JobPlan
from endstop.commands.batch.progress import progress, stopping_resumably, summary
from endstop.commands.batch.server import connect, served_name, warn_of_schema
from endstop.commands.batch.sight import asker_for, blindness_at, refuse_unquotable
from endstop.config.batch_settings import BatchSettings
from endstop.images.processor import ImageProcessor, NoImages

log = logging.getLogger("endstop")

PlainAsking = Callable[[str, ExitStack, asyncio.Runner], Asker]
"""Given the model's name, makes the asker for a server that isn't Endstop."""


@dataclass
class JobRun:
    job: Job
    model: str
    is_plain: bool
    """True if the server isn't Endstop."""
    earlier_rows: int
    """The number of rows that an earlier run did."""
    seconds: float = 0
    """How long the other rows took, once the model was ready."""


@contextmanager
def finished_job(
    plan: JobPlan, rows: JobInput, plain: PlainAsking | None = None, is_kept: bool = True
) -> Iterator[JobRun]:
    """Holds the job's lock until the caller is done. Without `is_kept`, its files are temporary."""
    settings, operation, files = plan.settings, plan.operation, plan.files
    copied = list(dict.fromkeys(filter(None, (*rows.key_columns, settings.id, *settings.keep))))
    table = None
    if files.is_table and isinstance(operation, Extraction):
        table = Table(files.output, operation.output_schema, copied)
        table.check_size(len(rows.numbers))
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        remote, ask, is_plain = None, operation.ask, False
        model = plan.task.model.name if plan.task else settings.model
        if settings.url:
            remote = runner.run(connect(settings.url, settings))
            stack.callback(lambda: runner.run(remote.aclose()))
            is_plain = plain is not None and not runner.run(remote.is_endstop())
            model = runner.run(served_name(remote, plan, is_plain))
            if plain and is_plain:
                ask = plain(model, stack, runner)
            elif isinstance(operation, Extraction):
                operation.request.fields["model"] = model
        job = Job(files, rows, operation, stack.enter_context(closing(Manifest(files))))
        job.begin(plan.description(rows, model, is_plain), settings.retry_failed)
        run = JobRun(job, model, is_plain, done := len(job.journal.tally.done))
        if done < len(rows.numbers):
            if done:
                log.info("Resuming, with %d of %d rows done", done, len(rows.numbers))
            if not is_plain:
                runner.run(warn_of_schema(plan, remote))
            if isinstance(operation, Extraction) and not is_plain:
                refuse_unquotable(rows, operation.request)
            if plan.task:
                ask = asker_for(rows, ask, TASKS_ARE_BLIND)
            elif remote and rows.may_have_scans:
                ask = asker_for(rows, ask, runner.run(blindness_at(remote, model, is_plain)))
            with stopping_resumably(job, is_kept):
                _run(run, ask, remote, runner, settings)
        if table:
            log.info("Writing %s", files.output)
            with stopping_resumably(job), interruptible():
                job.write_table(table, copied)
        if is_kept:
            log.info("%s", summary(job))
        yield run


def _run(
    run: JobRun,
    ask: Asker,
    remote: RemoteModel | None,
    runner: asyncio.Runner,
    settings: BatchSettings,
) -> None:
    rows, done = run.job.rows, run.job.journal.tally.done

    def asker(images: ImageProcessor | NoImages) -> Asker:
        """This is called once a model's config is read, and before its weights are."""
        return ask if settings.task else asker_for(rows, ask, blindness_of(images))

    if settings.on_ray:
        from endstop.cluster.ray_data import run_on_ray

        run_on_ray(rows, done, asker, _timed(run), settings)
        return
    with ExitStack() as stack:
        model: BatchModel | None = remote
        if model is None:
            from endstop.assembly import open_model
            from endstop.batch.local_model import LocalModel

            assets = open_model(serving := settings.serving)
            ask = asker(assets.images)
            model = local = LocalModel(serving, assets, settings.concurrency)
            stack.callback(lambda: runner.run(local.aclose()))
            runner.run(local.warm_up())
            log.info("Ready, for %d rows at once", local.concurrency)
        with _timed(run) as record, interruptible():
            runner.run(run_rows(rows.except_for(done), ask, model, record))


@contextmanager
def _timed(run: JobRun) -> Iterator[Record]:
    with progress(run.job) as record:
        start = time.perf_counter()
        yield record
        run.seconds = time.perf_counter() - start
