"""Reads in parts a row that has scans. Each page is in exactly one part."""

import asyncio
import math
from dataclasses import replace
from itertools import pairwise

from endstop.batch.answers import Answer, Send
from endstop.batch.inputs.scans import MOST_PAGES, scans_in
from endstop.batch.parts.layout import RowPart
from endstop.batch.parts.reading import LONG_CELL, LongRow, split_part
from endstop.batch.parts.room import MAX_PART, Room, is_too_long
from endstop.batch.prompts import Cells, RowPrompt

PAGE_CHARACTERS = 2000
"""The text that a page is taken to hold, in judging whether a reply to it loops."""
_SMALLER_PIXELS = (2_000_000, 1_000_000, 500_000)
"""The sizes at which one image is tried if it is too large alone. Print is illegible below them."""
_SHARE_OF_CONTEXT = 0.75
"""The rest of the context is for the reply."""


class ScannedRow(LongRow):
    def __init__(self, prompt: RowPrompt, cells: Cells, send: Send) -> None:
        super().__init__(prompt, cells, send)
        self._scans = {name: scans_in(cells[name]) for name in self._row.cells}

    async def _first_parts(self, whole: Answer | None) -> list[RowPart]:
        row, wholes = self._row, []
        long = [name for name, text in row.cells.items() if self._scans[name] or text[LONG_CELL:]]
        for name in long:
            span = row.spans[name][0]
            scans = tuple(replace(s, offset=span[0] + s.offset) for s in self._scans[name])
            wholes.append(RowPart(row, long, name, span, scans))
        if len(wholes) == 1 and whole:
            wholes = _divided(wholes[0], _parts_needed(wholes[0], whole))
        return [part for each in wholes for part in _sendable(each)]

    async def _read(self, part: RowPart, halvings: int, waiting: asyncio.Queue[RowPart]) -> None:
        if not part.scans:
            await super()._read(part, halvings, waiting)
            return
        answer = await self._ask(part)
        parts = _divided(part, _parts_needed(part, answer))
        characters = part.length + PAGE_CHARACTERS * len(part.scans)
        if is_too_long(answer) and (parts := parts if len(parts) > 1 else _shrunk(part)):
            for each in parts:
                if halvings:
                    await self._read(each, halvings, waiting)
                else:
                    waiting.put_nowait(each)
        elif len(parts) > 1 and self._may_halve(answer, characters, halvings):
            for each in parts:
                await self._read(each, halvings + 1, waiting)
        else:
            self._keep(part, answer)


def _parts_needed(part: RowPart, answer: Answer) -> int:
    room = Room.stated_in(answer) if answer.status != 200 else Room()
    by_tokens = (room.prompt or 0) / (_SHARE_OF_CONTEXT * room.context) if room.context else 0
    return math.ceil(max(2, by_tokens, len(part.scans) / MOST_PAGES))


def _sendable(part: RowPart) -> list[RowPart]:
    """A server would refuse a longer text for its size, and not say what its context is."""
    if part.length <= MAX_PART:
        return [part]
    if not part.scans:
        return split_part(part, MAX_PART)
    return [each for half in _divided(part, 2) for each in _sendable(half)]


def _divided(part: RowPart, count: int) -> list[RowPart]:
    """Shares the scans, and the stretches of text between them, among up to `count` parts."""
    pieces, edges = [], [part.span[0], *(scan.offset for scan in part.scans), part.span[1]]
    for at, (start, end) in enumerate(pairwise(edges)):
        if part.row.text[start:end].strip():
            pieces.append(replace(part, span=(start, end), scans=()))
        pieces += (replace(part, span=(end, end), scans=(s,)) for s in part.scans[at : at + 1])
    count = min(count, len(pieces))
    groups = (
        pieces[at * len(pieces) // count : (at + 1) * len(pieces) // count] for at in range(count)
    )
    return [
        replace(
            part,
            span=(group[0].span[0], group[-1].span[1]),
            scans=tuple(scan for piece in group for scan in piece.scans),
        )
        for group in groups
    ]


def _shrunk(part: RowPart) -> list[RowPart]:
    """Returns the part with fewer pixels in its one scan, or nothing if it is at the smallest."""
    [scan] = part.scans
    smaller = [each for each in _SMALLER_PIXELS if each < (scan.most_pixels or math.inf)]
    return [replace(part, scans=(replace(scan, most_pixels=each),)) for each in smaller[:1]]
