"""What every kind of input gives a job: rows, and the errors of reading them."""

from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from endstop.batch.inputs.scans import DocumentContent
from endstop.contract.errors import BadRequest

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".gif", ".webp", ".avif", ".bmp", ".tif", ".tiff"),
    *(".heic", ".heif"),
)


class InputRow(NamedTuple):
    number: int
    """The row's position under the header, from 0. Blank rows leave gaps."""
    cells: dict[str, Any]
    fault: str | None
    """Why the row can't be read, or None if it can."""
    documents: Mapping[str, DocumentContent] = {}
    """What the prompt gets in place of a cell: a document with scans, or a file that it names."""

    @property
    def for_prompt(self) -> dict[str, Any]:
        return {**self.cells, **self.documents}


def lacking(columns: Sequence[str], cells: Collection[str]) -> str | None:
    """Returns the fault of a row that lacks one of the columns."""
    return next((f"The row has no {name!r}." for name in columns if name not in cells), None)


def missing_columns(wanted: Collection[str], found: Sequence[str]) -> BadRequest:
    absent = ", ".join(repr(name) for name in wanted if name not in found)
    listed = ", ".join(repr(name[:40]) for name in found[:30] if name)
    return BadRequest(f"The file has no column {absent}. It has {listed or 'none'}.")


def require(library: str, purpose: str, extra: str = "documents") -> None:
    if not find_spec(library):
        raise BadRequest(f"{purpose} needs {library}. Run: pip install 'endstop[{extra}]'")
