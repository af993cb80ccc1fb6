"""A job's files, from the check that it can resume to its finished table."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from endstop.batch.files import JobFiles, has_content, reporting_os_errors
from endstop.batch.inputs.rows import InputRow
from endstop.batch.operations import Line, Operation, Outcome
from endstop.batch.prompts import Cells
from endstop.batch.running import Record
from endstop.batch.state.job_inputs import FileRows, JobInput
from endstop.batch.state.journal import Journal
from endstop.batch.state.manifest import FORMAT_VERSION, Manifest, check_same, earlier_job
from endstop.batch.state.migration import finish_migration, prepare_migration
from endstop.batch.tables.writing import Table
from endstop.contract.errors import EndstopError


class Job:
    def __init__(
        self, files: JobFiles, rows: JobInput, operation: Operation, manifest: Manifest
    ) -> None:
        self.files, self.rows, self.operation, self._manifest = files, rows, operation, manifest
        self.journal = Journal(files.journal, operation, rows.numbers)
        self._saved: dict[str, Any] = {}

    def begin(self, description: Mapping[str, Any], retry_failed: bool) -> None:
        """Starts a new job, or resumes the earlier one if it has the same `description`."""
        if earlier := earlier_job(self.files):
            check_same(earlier, description, self.files)
        self._saved = earlier | dict(description)
        if earlier and earlier["format_version"] < FORMAT_VERSION:
            assert isinstance(self.rows, FileRows)
            prepare_migration(self.files, self.rows.source, self.operation)
        self._manifest.save(self._saved)
        finish_migration(self.files)
        self._check_table_is_ours()

        def revise(earlier: Line) -> Line | None:
            if (line := self.rows.matched(earlier)) is None:
                return None
            is_unfinished = self.operation.error_in(line) is not None or "closed_fields" in line
            return None if retry_failed and is_unfinished else self.operation.revised(line)

        self.journal.resume(revise)

    @contextmanager
    def recording(self) -> Iterator[Record]:
        def record(row: InputRow, outcome: Outcome) -> None:
            write(self.rows.labelled(row, self.operation.line(row, outcome)))

        with self.journal.appending() as write:
            yield record
        self.rows.source.check_unchanged()
        # The summary and the table come from the file, which another program may have changed.
        self.journal = Journal(self.files.journal, self.operation, self.rows.numbers)
        self.journal.resume(lambda line: line)
        if len(self.journal.tally.done) < len(self.rows.numbers):
            raise EndstopError(f"{self.files.journal} lost lines while the job ran.")

    def write_table(self, table: Table, copied: Sequence[str]) -> None:
        def rows() -> Iterator[tuple[Cells, Line]]:
            for row in self.rows.source.with_columns(copied):
                yield row.cells, line_of(row.number)

        def before_renaming(written: Path) -> None:
            """A kill may leave the earlier table or this one, so the manifest knows both."""
            earlier = self._check_table_is_ours()
            self._manifest.save(self._saved | {"tables": [*earlier, _digest(written)]})

        with self.journal.by_row() as line_of:
            table.write(rows, before_renaming)

    def _check_table_is_ours(self) -> list[str]:
        """People correct a table by hand, and writing it again would lose their work.

        Returns the digest of the table, if there is one.
        """
        if not (self.files.is_table and has_content(self.files.output)):
            return []
        if (digest := _digest(self.files.output)) not in self._saved.get("tables", ()):
            raise EndstopError(
                f"{self.files.output} has been edited, and the job would overwrite it. Rename it "
                "to keep the edits, or delete it."
            )
        return [digest]


def _digest(path: Path) -> str:
    with reporting_os_errors(path), path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
