"""Keeps the shared strings of a workbook, which are all of its text, on disk and not in memory."""

from array import array
from typing import BinaryIO
from xml.etree.ElementTree import iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

_SPACE = f"{{{SHEET_MAIN_NS}}}"


class SpooledStrings:
    def __init__(self, spool: BinaryIO) -> None:
        self._spool, self._offsets = spool, array("Q", [0])

    def append(self, text: str) -> None:
        self._offsets.append(self._offsets[-1] + self._spool.write(text.encode()))

    def __getitem__(self, index: int) -> str:
        self._spool.seek(start := self._offsets[index])
        return self._spool.read(self._offsets[index + 1] - start).decode()


class SpoolingReader(ExcelReader):  # type: ignore[misc]
    def __init__(self, data: BinaryIO, spool: BinaryIO) -> None:
        super().__init__(data, read_only=True, data_only=True, keep_links=False)
        self.shared_strings = SpooledStrings(spool)

    def read_strings(self) -> None:
        if (part := self.package.find(SHARED_STRINGS)) is None:
            return
        with self.archive.open(part.PartName[1:]) as source:
            events = iterparse(source, ("start", "end"))
            _, root = next(events)
            for event, item in events:
                if event == "end" and item.tag == f"{_SPACE}si":
                    # A string is plain, or is runs of formatted text. Phonetic hints are left out.
                    texts = item.findall(f"{_SPACE}t") + item.findall(f"{_SPACE}r/{_SPACE}t")
                    self.shared_strings.append("".join(each.text or "" for each in texts))
                    root.clear()
