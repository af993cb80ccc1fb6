"""Notices that a file has changed since a job opened it, without reading the file again."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from endstop.contract.errors import BadRequest, EndstopError, StartupError

_Stamp = tuple[int, int, int, int] | None


class InputChanged(EndstopError):
    """A file is no longer what it was when the job opened it."""


@dataclass(frozen=True, slots=True)
class StampedFile:
    name: str
    """The absolute path."""
    stamp: _Stamp

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(name := str(path.absolute()), _stamp(name))

    def check_unchanged(self) -> None:
        if _stamp(self.name) != self.stamp:
            raise InputChanged(f"{printable(self.name)} changed while the job was reading it.")

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """Whatever goes wrong becomes a `BadRequest`, unless a change to the file explains it."""
        try:
            if not stat.S_ISREG(mode := os.stat(self.name).st_mode):
                if stat.S_ISDIR(mode):
                    os.listdir(self.name)  # A folder is only read as a file if this fails.
                raise BadRequest("It must be a regular file, since a job reads it more than once.")
            yield Path(self.name)
        except Exception as error:  # A parser may raise anything for a broken file.
            self.check_unchanged()
            raise unreadable(error) from None
        self.check_unchanged()

    def digest(self) -> str:
        with self.reading() as path, path.open("rb") as data:
            return hashlib.file_digest(data, "sha256").hexdigest()


def unreadable(error: Exception) -> EndstopError:
    """Words what a parser raised as the fault of its file."""
    if isinstance(error, EndstopError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return BadRequest(f"{error.strerror}.")
    cause = printable(str(error)).partition("\n")[0][:300].rstrip(".") or type(error).__name__
    return BadRequest(f"The file is broken, or isn't what its name says: {cause}.")


@contextmanager
def naming_input(name: str) -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise StartupError(f"{printable(name)}: {error.message}") from None


def printable(name: str) -> str:
    """Writes each byte of a file's name that isn't UTF-8 as an escape, such as \\xe9."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _stamp(name: str) -> _Stamp:
    try:
        status = os.stat(name)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
