"""The images and PDFs that the cells of `--image` name."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from endstop.batch.inputs.documents.reading import read_scans
from endstop.batch.inputs.rows import InputRow
from endstop.batch.inputs.scans import DocumentContent
from endstop.batch.inputs.stamps import StampedFile, printable
from endstop.contract.errors import BadRequest

_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://|data:", re.IGNORECASE)
_LONGEST_PATH = 1024


@dataclass(frozen=True)
class NamedFiles:
    folder: Path
    """The input's folder, to which a path is relative."""
    columns: Sequence[str]

    def attached(self, row: InputRow) -> InputRow:
        """A file that can't be read is the row's fault. An empty cell names no file."""
        if row.fault or not self.columns:
            return row
        documents, faults = {}, list[str]()
        for column in self.columns:
            cell = row.cells[column]
            if cell is None or not (name := str(cell).strip()):
                continue
            if _ADDRESS.match(name) or len(name) > _LONGEST_PATH:
                faults.append(f"{name[:60]}: --image takes a file's path, and no address or data.")
                continue
            # A file that fails is still recorded, so that a later run notices if it is mended.
            documents[column] = DocumentContent(name)
            try:
                file = self._file(name)
                documents[column] = DocumentContent(name, sha256=(digest := file.digest()))
                documents[column] = replace(read_scans(file, name), sha256=digest)
            except BadRequest as error:
                faults.append(f"{name}: {error.message}")
        return row._replace(documents=documents, fault=" ".join(faults) or None)

    def digest_of(self, name: str) -> str | None:
        try:
            return self._file(name).digest()
        except BadRequest:
            return None

    def _file(self, name: str) -> StampedFile:
        # A table that was made on Windows has backslashes.
        paths = (self.folder / os.path.expanduser(each) for each in (name, name.replace("\\", "/")))
        if path := next(filter(os.path.lexists, paths), None):
            return StampedFile.of(path)
        where = "" if os.path.isabs(name) else f" in {printable(str(self.folder))}"
        raise BadRequest(f"There is no such file{where}.")
