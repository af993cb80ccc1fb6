"""`endstop batch`: check a job, run its remaining rows, and write its table."""

from pathlib import Path

from endstop.batch.inputs.opening import open_input
from endstop.commands.batch.job import finished_job
from endstop.commands.batch.plan import plan_job
from endstop.config.batch_settings import BatchSettings

SOME_ROWS_FAILED = 3


def batch(name: str, schema: str | None, output: Path, settings: BatchSettings) -> int:
    """Returns the exit status."""
    plan = plan_job(schema, output, settings)
    with plan.advising_on_columns():
        source = open_input(
            name,
            plan.columns,
            encoding=settings.encoding,
            sheet=settings.sheet,
            ignored=plan.files.all,
        )
    with finished_job(plan, plan.rows_of(name, source)) as run:
        return SOME_ROWS_FAILED if run.job.journal.tally.failed else 0
