"""A document's pages that a model has to see. No pixels are held until a request needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BytesIO
from typing import BinaryIO, Self

from endstop.batch.inputs.stamps import StampedFile, unreadable

MOST_PAGES = 16
"""The most scans in one request."""


@dataclass(frozen=True)
class ScannedPage:
    """A photo, or one page of a PDF or a TIFF."""

    name: str
    """What an error calls the file."""
    file: StampedFile | bytes
    page: int = 0
    """The page's index, from 0."""
    is_pdf: bool = False
    offset: int = 0
    """Where the page belongs in its document's text."""
    most_pixels: int | None = None
    """Set once the page has proved too large for the server or the context."""

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """An error in the block becomes a `BadRequest`, unless the file has changed."""
        if isinstance(self.file, StampedFile):
            with self.file.reading() as path, path.open("rb") as data:
                yield data
            return
        try:
            yield BytesIO(self.file)
        except Exception as error:
            raise unreadable(error) from None


@dataclass(frozen=True)
class DocumentContent:
    """A file's text and its scans. As a cell of a prompt, it stands for both."""

    name: str
    text: str = ""
    scans: tuple[ScannedPage, ...] = ()
    without_sight: str | None = None
    """Why the text alone won't do, or None if a model that can't see may be given just that."""
    sha256: str | None = None
    """The digest of a file that a cell names."""

    def __str__(self) -> str:
        return self.text

    def in_memory(self) -> tuple[Self, int]:
        """Returns a copy for a machine that lacks the file, and the bytes that the copy holds."""
        if not self.scans:
            return self, 0
        with self.scans[0].opened() as file:
            data = file.read()
        return replace(self, scans=tuple(replace(s, file=data) for s in self.scans)), len(data)


def scans_in(cell: object) -> tuple[ScannedPage, ...]:
    return cell.scans if isinstance(cell, DocumentContent) else ()
