"""Converts a job of format version 1.

In version 1, `row` didn't count blank rows, the output was JSON Lines whatever its name, a class's
`output` was the model's own reply, and OpenAI's format had an `error` for an HTTP error too.
"""

import logging
import shutil
from array import array
from collections.abc import Iterator
from contextlib import suppress

from endstop.batch import exact_numbers
from endstop.batch.extraction import Extraction
from endstop.batch.files import JobFiles, replace_with, reporting_os_errors
from endstop.batch.inputs.tabular.input_file import InputFile
from endstop.batch.operations import Line, Operation
from endstop.batch.state.journal import encoded, no_such_row, read_lines
from endstop.contract.errors import EndstopError

log = logging.getLogger("endstop")


def prepare_migration(files: JobFiles, file: InputFile, operation: Operation) -> None:
    """Writes the converted lines beside the old ones, which stay until the manifest is saved."""
    lines = _converted(files, file, operation)
    if file.had_other_header_in_version_1():
        with reporting_os_errors(files.backup):
            shutil.copy(files.output, files.backup)
        log.warning(
            "The job had taken a row of data for a header, so all its rows are done again. "
            "Its earlier lines are in %s.",
            files.backup,
        )
        lines = iter(())
    replace_with(files.migrated, map(encoded, lines), mode_of=files.output)


def finish_migration(files: JobFiles) -> None:
    """Puts converted lines in their place, also for a run that was killed before it could."""
    if files.migrated.exists():
        with reporting_os_errors(files.journal):
            if files.is_table:
                files.output.unlink(missing_ok=True)
            files.migrated.replace(files.journal)


def _converted(files: JobFiles, file: InputFile, operation: Operation) -> Iterator[Line]:
    numbers = array("q", (row.number for row in file))
    for _, line in read_lines(files.output, operation):
        if not 0 <= (row := operation.row_of(line)) < len(numbers):
            raise no_such_row(files.output, row)
        if not isinstance(operation, Extraction):
            yield line | {"error": None}
            continue
        if "output" in line and operation.output_schema is not None:
            # If the class now refuses a stored reply, the reply stays as it is.
            with suppress(EndstopError):
                line["output"] = operation.read(exact_numbers.dumps(line["output"]))
        yield line | {"row": numbers[row]}
