"""Decides what kind of input a name stands for, and opens it."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from endstop.batch.inputs.archives import format_of
from endstop.batch.inputs.documents import folders
from endstop.batch.inputs.documents.folders import Documents
from endstop.batch.inputs.documents.reading import SUFFIXES
from endstop.batch.inputs.stamps import StampedFile, naming_input
from endstop.batch.inputs.tabular.csv_rows import CsvRows, is_table
from endstop.batch.inputs.tabular.input_file import InputFile
from endstop.batch.inputs.tabular.json_rows import JsonRows
from endstop.batch.inputs.tabular.parquet_rows import ParquetRows
from endstop.batch.inputs.tabular.workbook_rows import WorkbookRows
from endstop.batch.inputs.text_files import TextFile
from endstop.contract.errors import BadRequest

_JSON = (".jsonl", ".ndjson", ".json")
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm")
_ADVICE = {
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Save it as .xlsx or CSV."),
    **dict.fromkeys((".doc", ".odt", ".rtf", ".pptx"), "Save it as .docx or PDF."),
    **dict.fromkeys(
        (".zip", ".gz", ".tar", ".tgz", ".7z", ".bz2", ".xz", ".zst"), "Unpack it first."
    ),
}


def open_input(
    name: str,
    columns: Sequence[str],
    *,
    encoding: str | None,
    sheet: str | None,
    ignored: Collection[Path],
) -> InputFile | Documents:
    """Opens a file, folder or pattern. `ignored` holds the job's own files, which aren't rows."""
    path = Path(name if os.path.lexists(name) else os.path.expanduser(name)).absolute()
    opened: InputFile | Documents
    with naming_input(name):
        if os.path.isdir(path):
            root, files = path, list(folders.files_under(path))
        elif not os.path.lexists(path) and re.search(r"[*?[]", name):
            root, files = folders.files_matching(path)
        else:
            root, files = None, []
        if root is None:
            opened = _open_file(StampedFile.of(path), columns, encoding, sheet)
        elif files := folders.without(files, ignored):
            opened = Documents.of(root, files, encoding)
        else:
            raise BadRequest("No file was found there.")
        is_workbook = isinstance(opened, InputFile) and isinstance(opened.reader, WorkbookRows)
        if sheet is not None and not is_workbook:
            raise BadRequest("--sheet is only for a workbook.")
    return opened.with_columns(columns)


def _open_file(
    file: StampedFile, columns: Sequence[str], encoding: str | None, sheet: str | None
) -> InputFile | Documents:
    with file.reading() as path:
        if (suffix := format_of(path)) in _ADVICE:
            raise BadRequest(f"A job can't read this format. {_ADVICE[suffix]}")
        if suffix in _PARQUET:
            return InputFile(file, ParquetRows(path), columns, None)
        if suffix in _WORKBOOKS:
            return InputFile(file, WorkbookRows.of(path, columns, sheet), columns, None)
        if suffix == ".txt" or suffix not in SUFFIXES:
            text = TextFile.of(path, encoding)
            if suffix in _JSON:
                return InputFile(file, JsonRows.of(text), columns, text.encoding)
            may_be_document = suffix == ".txt" and set(columns) <= set(folders.COLUMNS)
            if not may_be_document or is_table(text, columns):
                return InputFile(file, CsvRows.of(text, columns), columns, text.encoding)
        return Documents.of(path.parent, [path], encoding)
