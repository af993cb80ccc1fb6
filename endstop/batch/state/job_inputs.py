"""Ties a job's lines to its input: to a file's rows by number, or to documents by path."""

from collections.abc import Iterator, Sequence

from endstop.batch.inputs.documents.folders import Documents
from endstop.batch.inputs.documents.named_files import NamedFiles
from endstop.batch.inputs.documents.reading import SCAN_SUFFIXES
from endstop.batch.inputs.rows import InputRow
from endstop.batch.inputs.tabular.input_file import InputFile
from endstop.batch.operations import Line
from endstop.batch.state.journal import RowSet
from endstop.batch.state.survey import numbers_in
from endstop.contract.errors import StartupError


class FileRows:
    """Any change to the file makes it another input. A file that a cell names may be mended."""

    key_columns: Sequence[str] = ()
    after_change = "To resume, put the file back as it was. For the new one, give another --output."

    def __init__(
        self, source: InputFile, only: RowSet | None = None, image_columns: Sequence[str] = ()
    ) -> None:
        """With `only`, the job leaves out the file's other rows."""
        self.source = source
        self._named = NamedFiles(source.path.parent, image_columns)
        self.may_have_scans = bool(image_columns)
        self.numbers = numbers_in(self.source) if only is None else only
        self.identity = f"sha256:{self.source.digest()}"

    def except_for(self, done: RowSet) -> Iterator[InputRow]:
        left = (row for row in self.source if row.number in self.numbers and row.number not in done)
        return map(self._named.attached, left)

    def labelled(self, row: InputRow, line: Line) -> Line:
        """Adds what a later run needs to notice that one of the row's files has changed."""
        files = {each.name: each.sha256 for each in row.documents.values()}
        return line | {"files": files} if files else line

    def matched(self, line: Line) -> Line | None:
        for name, digest in line.get("files", {}).items():
            if (now := self._named.digest_of(name)) != digest:
                _refuse_if_answered(line, name, is_gone=now is None)
                return None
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
        has_scans = any(path.lower().endswith(SCAN_SUFFIXES) for path in source.paths)
        self.may_have_scans = has_scans and "text" in source.columns
        self.numbers = RowSet()
        for number in self._numbers.values():
            self.numbers.add(number)

    def except_for(self, done: RowSet) -> Iterator[InputRow]:
        return self.source.rows(number for number in self._numbers.values() if number not in done)

    def labelled(self, row: InputRow, line: Line) -> Line:
        """Adds what a later run needs to find the line's document."""
        at = row.number
        return {"row": at, "path": self.source.paths[at], **line, "sha256": self._digests[at]}

    def matched(self, line: Line) -> Line | None:
        """Renumbers an earlier run's line, or returns None if it no longer applies."""
        row = self._numbers.get(path := line.get("path", ""))
        if row is not None and self._digests[row] == line.get("sha256"):
            return line | {"row": row}
        _refuse_if_answered(line, path, is_gone=row is None)
        return None


def _refuse_if_answered(line: Line, name: str, is_gone: bool) -> None:
    if "output" in line:
        raise StartupError(
            f"{name!r} has {'gone' if is_gone else 'changed'} since this job answered it. "
            "Give another --output, or delete the document's line from the job's JSON Lines."
        )


JobInput = FileRows | DocumentRows
