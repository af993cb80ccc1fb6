"""A job's output file, which also records which rows are done, and the manifest beside it.

docs/extraction.md has the format. Each line is one write, so a kill can cut only the last line.
"""

import fcntl
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from endstop.batch import exact_numbers
from endstop.batch.tasks import Line, Task
from endstop.contract.errors import EndstopError, StartupError

FORMAT_VERSION = 1
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
"""These characters are legal in JSON, but some readers split lines at them."""


class RowSet:
    """A set of row numbers, which takes one bit for each row."""

    def __init__(self, size: int) -> None:
        self._bits = bytearray(size // 8 + 1)

    def __contains__(self, row: int) -> bool:
        return bool(self._bits[row // 8] >> row % 8 & 1)

    def add(self, row: int) -> None:
        self._bits[row // 8] |= 1 << row % 8


class JobOutput:
    def __init__(self, path: Path, task: Task, rows: int) -> None:
        self.path = path
        self.done = RowSet(rows)
        self.counts = Counter[str]()
        """The numbers of lines that are `written`, that have `failed` and that need `review`."""
        self.first_error: Line | None = None
        self._manifest = path.with_name(f"{path.name}.job")
        self._task, self._rows = task, rows
        self._files = ExitStack()

    def earlier_manifest(self) -> dict[str, Any]:
        """Returns the manifest of the job to resume, or an empty one if the job is new."""
        with self._reporting_os_errors():
            return self._read_manifest() if self._has_lines() and self._manifest.exists() else {}

    def open(self, job: Mapping[str, Any], retry_failed: bool) -> Self:
        """Starts a new job, or resumes the earlier one if its manifest matches `job`."""
        with self._reporting_os_errors(), ExitStack() as files:
            resumes = self._has_lines()
            if resumes and not self._manifest.exists():
                raise StartupError(
                    f"{self.path} exists, but can't be resumed without {self._manifest.name}. "
                    "Give another --output."
                )
            manifest = files.enter_context(self._manifest.open("a+b", buffering=0))
            try:
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"Another job is writing {self.path}.") from None
            if resumes:
                self._check(job)
                self._resume(retry_failed)
            else:
                manifest.truncate(0)
                _write(manifest.fileno(), _encoded({"format_version": FORMAT_VERSION, **job}))
                os.fsync(manifest.fileno())
            self._file = files.enter_context(self.path.open("ab", buffering=0)).fileno()
            self._files = files.pop_all()
        return self

    def write(self, line: Line) -> None:
        """A row that was computed twice, as after the loss of a worker, is written once."""
        if (row := self._task.row_of(line)) not in self.done:
            with self._reporting_os_errors():
                _write(self._file, _encoded(line))
            self._count(row, line)

    def close(self) -> None:
        with self._reporting_os_errors(), self._files:
            os.fsync(self._file)

    def _count(self, row: int, line: Line) -> None:
        self.done.add(row)
        failed = bool(line.get("error"))
        self.counts.update(written=1, failed=failed, review=bool(line.get("review")))
        self.first_error = self.first_error or (line if failed else None)

    def _has_lines(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def _read_manifest(self) -> dict[str, Any]:
        try:
            before: dict[str, Any] = json.loads(self._manifest.read_bytes())
            version = before["format_version"]
        except (ValueError, KeyError, TypeError):
            raise StartupError(f"{self._manifest} is not a job's manifest.") from None
        if version != FORMAT_VERSION:
            raise StartupError(
                f"{self._manifest} has format version {version}. Upgrade Endstop to resume the job."
            )
        return before

    def _check(self, job: Mapping[str, Any]) -> None:
        before = self._read_manifest()
        if changed := [name for name, value in job.items() if before.get(name) != value]:
            raise StartupError(
                f"{self.path} was begun with another {' and '.join(changed)}. "
                "Give another --output, or delete it to start again."
            )

    def _resume(self, retry_failed: bool) -> None:
        def revised(line: Line) -> Line | None:
            return None if retry_failed and line.get("error") else self._task.revised(line)

        is_stale = False
        for row, earlier in self._read_earlier_lines():
            line = revised(earlier)
            is_stale |= line != earlier
            if line and row not in self.done:
                self._count(row, line)
        if is_stale:
            self._replace(filter(None, (revised(line) for _, line in self._read_earlier_lines())))

    def _read_earlier_lines(self) -> Iterator[tuple[int, Line]]:
        """Also repairs the last line, if it is half written or an editor removed its newline."""
        with self.path.open("r+b") as file:
            for number, data in enumerate(iter(file.readline, b""), 1):
                try:
                    row = self._task.row_of(line := exact_numbers.loads(data))
                    if not 0 <= row < self._rows:
                        raise ValueError(row)
                except (ValueError, KeyError, TypeError, AttributeError):
                    if not data.endswith(b"\n"):
                        file.truncate(file.tell() - len(data))
                    elif data.strip():
                        raise StartupError(
                            f"Line {number} of {self.path} is not a row of this job. "
                            "Delete that line, and any row that it held is done again."
                        ) from None
                    continue
                if not data.endswith(b"\n"):
                    file.write(b"\n")
                yield row, line

    def _replace(self, lines: Iterable[Line]) -> None:
        temporary = self.path.with_name(f"{self.path.name}.new")
        try:
            with temporary.open("wb") as file:
                file.writelines(map(_encoded, lines))
                file.flush()
                os.fsync(file.fileno())
            temporary.chmod(self.path.stat().st_mode)
            temporary.replace(self.path)
        finally:
            temporary.unlink(missing_ok=True)

    @contextmanager
    def _reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EndstopError(f"Can't write {self.path}: {error.strerror}.") from None


def _encoded(line: Line) -> bytes:
    text = exact_numbers.dumps(line)
    escaped = _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"{escaped}\n".encode(errors="backslashreplace")


def _write(file: int, data: bytes) -> None:
    while data:
        data = data[os.write(file, data) :]
