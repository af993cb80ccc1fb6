"""What `endstop batch` prints while a job runs, when it stops and when it ends."""

import json
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from endstop.batch.inputs.rows import InputRow
from endstop.batch.inputs.stamps import InputChanged
from endstop.batch.operations import Outcome
from endstop.batch.running import Record
from endstop.batch.state.job import Job
from endstop.contract.errors import EndstopError, StartupError

log = logging.getLogger("endstop")

_RESUME = "Run the same command to resume."
_KEEP = "With --output, a run keeps its answers and can resume."


@contextmanager
def progress(job: Job) -> Iterator[Record]:
    """Records rows in the job, and shows them on a progress bar."""
    tally, total = job.journal.tally, len(job.rows.numbers)

    def show(row: InputRow, outcome: Outcome) -> None:
        record(row, outcome)
        bar.set_postfix_str(f"{tally.failed} failed", refresh=False)
        bar.update(len(tally.done) - bar.n)

    # Rows end in bursts, so only the average over the whole run gives a steady estimate.
    bar = tqdm(total=total, initial=len(tally.done), unit="row", mininterval=1, smoothing=0)
    with bar, job.recording() as record:
        yield show


@contextmanager
def stopping_resumably(job: Job, is_kept: bool = True) -> Iterator[None]:
    """Adds to whatever stops the job how far it got, and how to go on."""
    advice, after_change = (_RESUME, job.rows.after_change) if is_kept else (_KEEP, _KEEP)

    def done() -> str:
        return f"{len(job.journal.tally.done)} of {len(job.rows.numbers)} rows"

    try:
        yield
    except KeyboardInterrupt:
        log.info("Stopped, with %s done. %s", done(), advice)
        raise SystemExit(128 + signal.SIGINT) from None
    except StartupError:
        raise
    except InputChanged as error:
        raise EndstopError(f"{error.message} {done()} are done. {after_change}") from None
    except EndstopError as error:
        raise EndstopError(f"{error.message} {done()} are done. {advice}") from None


def summary(job: Job) -> str:
    tally = job.journal.tally
    rows = len(tally.done)
    text = (
        f"{job.files.output} has {rows} row{'s' * (rows != 1)}: {rows - tally.failed} "
        f"answered, {tally.review} of them to review, and {tally.failed} failed."
    )
    if tally.failed:
        error = json.dumps(tally.first_error, ensure_ascii=False)
        text += f" Use --retry-failed to retry them. The first error is {error}"
    return text
