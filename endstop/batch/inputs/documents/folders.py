"""A folder or a pattern of documents, in which each file is a row."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from endstop.batch.inputs.documents.reading import read_document, require_readers
from endstop.batch.inputs.rows import InputRow
from endstop.batch.inputs.stamps import StampedFile, naming_input, printable
from endstop.contract.errors import BadRequest

COLUMNS = ("path", "text")
_CLUTTER = ("thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Documents:
    root: Path
    paths: list[str]
    """Each row's `path` cell, which is relative to the root."""
    files: list[StampedFile]
    columns: Sequence[str]
    encoding: str | None
    """The encoding that was given, or None to detect each text file's own."""

    @classmethod
    def of(cls, root: Path, files: Iterable[Path], encoding: str | None) -> Self:
        found = sorted((printable(file.relative_to(root).as_posix()), file) for file in files)
        stamped = [StampedFile.of(file) for _, file in found]
        return cls(root, [path for path, _ in found], stamped, (), encoding)

    def __iter__(self) -> Iterator[InputRow]:
        yield from self.rows(range(len(self.paths)))
        self.check_unchanged()

    def rows(self, numbers: Iterable[int]) -> Iterator[InputRow]:
        for number in numbers:
            row = InputRow(number, {"path": (path := self.paths[number])}, None)
            try:
                if "text" in self.columns:
                    document = read_document(self.files[number], path, self.encoding)
                    row.cells["text"] = document.text
                    row = row._replace(documents={"text": document} if document.scans else {})
                else:  # The row still fails if it isn't a regular file.
                    with self.files[number].reading():
                        pass
            except BadRequest as error:
                row = row._replace(fault=f"{path}: {error.message}")
            yield row

    def with_columns(self, columns: Sequence[str]) -> Self:
        with naming_input(str(self.root)):
            if other := [name for name in columns if name not in COLUMNS]:
                raise BadRequest(f"A document has no column {other[0]!r}. It has 'path', 'text'.")
            if "text" in columns:
                require_readers(map(Path, self.paths))
        return replace(self, columns=tuple(columns))

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    def digest_of(self, number: int) -> str | None:
        try:
            return self.files[number].digest()
        except BadRequest:
            return None


def files_under(folder: Path) -> Iterator[Path]:
    """Follows links, and enters no folder twice. A folder that can't be listed fails as a row."""
    seen, folders = set[str](), [folder]
    while folders:
        if (real := os.path.realpath(each := folders.pop())) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(each.iterdir(), reverse=True)
        except OSError as error:
            if each == folder:
                raise BadRequest(f"{error.strerror}.") from None
            yield each
            continue
        for entry in entries:
            if _is_clutter(entry.name):
                continue
            if not os.path.isdir(entry):
                yield entry
            else:  # Links come last, so that a folder's files are found under its own name.
                folders.insert(0 if entry.is_symlink() else len(folders), entry)


def files_matching(pattern: Path) -> tuple[Path, list[Path]]:
    """Returns the pattern's fixed prefix, and the files that match."""
    root = next(parent for parent in pattern.parents if os.path.isdir(parent))
    rest = pattern.relative_to(root)
    try:
        matches = set(root.glob(str(rest / "*" if rest.name == "**" else rest)))
    except ValueError as error:
        raise BadRequest(f"{error}.") from None
    return root, [
        path
        for path in matches
        if not (os.path.isdir(path) or any(map(_is_clutter, path.relative_to(root).parts)))
    ]


def without(files: Iterable[Path], ignored: Collection[Path]) -> list[Path]:
    real = set(map(os.path.realpath, ignored))
    return [file for file in files if os.path.realpath(file) not in real]


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER
