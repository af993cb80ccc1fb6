"""Reads a job's whole input once, so that its faults are reported before a model loads."""

import logging
import re
from array import array
from collections.abc import Sequence

import numpy as np

from endstop.batch.inputs.rows import IMAGE_SUFFIXES, InputRow
from endstop.batch.inputs.tabular.input_file import InputFile
from endstop.batch.prompts import as_text
from endstop.batch.state.journal import RowSet
from endstop.contract.errors import StartupError

log = logging.getLogger("endstop")

_FILE_SUFFIXES = (*IMAGE_SUFFIXES, ".pdf", ".doc", ".docx")
_URL_QUERY = re.compile(r"^(\w+://[^?#\s]*)[?#]\S*$")


def numbers_in(file: InputFile) -> RowSet:
    numbers, faults, first = RowSet(), 0, None
    for row in file:
        numbers.add(row.number)
        faults, first = faults + bool(row.fault), first or row.fault
    if faults == len(numbers):
        ending = f" that can be read. {first}" if first else "."
        raise StartupError(f"{file.path} has no row{ending}")
    if faults:
        log.warning("%d of %d rows can't be read, and will fail. %s", faults, len(numbers), first)
    return numbers


def refuse_paths(file: InputFile, columns: Sequence[str]) -> None:
    """Refuses a file if, in most of its rows, the prompt's cells only name images or documents."""
    paths, texts, example = 0, 0, ""
    for row in file:
        cells = [text for name in columns if (text := as_text(row.cells.get(name)).strip())]
        if cells and all(map(_names_a_file, cells)):
            paths, example = paths + 1, example or cells[0]
        elif cells:
            texts += 1
    if paths > texts:
        raise StartupError(
            f"The prompt's cells name files, such as {example[:60]!r}, and the model would see "
            "only those names. To send images or PDFs, give their column as --image. For other "
            "documents, give their folder as the input. If the job is about the names, give "
            "--paths-as-text."
        )


def _names_a_file(cell: str) -> bool:
    """A sentence may end in a file's name too, but most of a column's sentences don't."""
    if cell.startswith(("data:image/", "data:application/pdf")):
        return True
    return "\n" not in cell and _URL_QUERY.sub(r"\1", cell).lower().endswith(_FILE_SUFFIXES)


def refuse_repeated_ids(file: InputFile) -> None:
    """Replies are matched to requests by `custom_id`. Only a hash of each id is kept in memory."""

    def id_of(row: InputRow) -> str:
        return repr(row.cells["custom_id"])

    hashes = array("q", (hash(id_of(row)) for row in file if not row.fault))
    values, counts = np.unique(hashes, return_counts=True)
    if not (repeated := set(values[counts > 1].tolist())):
        return
    first_rows = dict[str, int]()
    for row in file:
        if not row.fault and hash(name := id_of(row)) in repeated:
            if name in first_rows:
                raise StartupError(
                    f"{file.path}: Requests {first_rows[name] + 1} and {row.number + 1} both have "
                    f"the custom_id {name[:80]}. Give each request its own."
                )
            first_rows[name] = row.number
