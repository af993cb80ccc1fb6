"""Ties a job's lines to its input: to a file's rows by number, or to documents by path."""

from collections.abc import Iterator, Sequence

from endstop.batch.inputs.documents import Documents
from endstop.batch.inputs.input_file import InputFile
from endstop.batch.inputs.rows import InputRow
from endstop.batch.operations import Line
from endstop.batch.state.journal import RowSet
from endstop.batch.state.survey import numbers_in
from endstop.contract.errors import StartupError


class FileRows:
    """Any change to the file makes it another input."""

    key_columns: Sequence[str] = ()
    after_change = "To resume, put the file back as it was. For the new one, give another --output."

    def __init__(self, source: InputFile, only: RowSet | None = None) -> None:
        """With `only`, the job leaves out the file's other rows."""
        self.source = source
        self.numbers = numbers_in(self.source) if only is None else only
        self.identity = f"sha256:{self.source.digest()}"

    def except_for(self, done: RowSet) -> Iterator[InputRow]:
        return (row for row in self.source if row.number in self.numbers and row.number not in done)

    def labelled(self, line: Line) -> Line:
        return line

    def matched(self, line: Line) -> Line | None:
        return line


class DocumentRows:
    """Between runs, a document may be added, and one that failed may be mended or removed."""

    identity = "documents"
    key_columns: Sequence[str] = ("path",)
    after_change = "Run the same command to resume."

    def __init__(self, source: Documents) -> None:
        self.source = source
        self._numbers = {path: number for number, path in enumerate(self.source.paths)}
        self._digests = [self.source.digest_of(number) for number in self._numbers.values()]
        self.numbers = RowSet()
        for number in self._numbers.values():
            self.numbers.add(number)

    def except_for(self, done: RowSet) -> Iterator[InputRow]:
        return self.source.rows(number for number in self._numbers.values() if number not in done)

    def labelled(self, line: Line) -> Line:
        """Adds what a later run needs to find the line's document."""
        row = line["row"]
        return {"row": row, "path": self.source.paths[row], **line, "sha256": self._digests[row]}

    def matched(self, line: Line) -> Line | None:
        """Renumbers an earlier run's line, or returns None if it no longer applies."""
        row = self._numbers.get(path := line.get("path", ""))
        if row is not None and self._digests[row] == line.get("sha256"):
            return line | {"row": row}
        if "output" not in line:
            return None
        raise StartupError(
            f"{path!r} has {'gone' if row is None else 'changed'} since this job answered it. "
            "Give another --output, or delete the document's line from the job's JSON Lines."
        )


JobInput = FileRows | DocumentRows
