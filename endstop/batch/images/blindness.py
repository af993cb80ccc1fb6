"""Asks a model that can't see. It gets a document's text, if that can stand for the document."""

import logging
from dataclasses import dataclass, replace

from endstop.batch.answers import Send
from endstop.batch.asking import Extracted
from endstop.batch.inputs.scans import DocumentContent
from endstop.batch.operations import Asker, Outcome
from endstop.batch.prompts import Cells
from endstop.contract.errors import BadRequest
from endstop.images.processor import ImageProcessor, NoImages

log = logging.getLogger("endstop")

TASKS_ARE_BLIND = "A fitted task reads only text."


def blindness_of(images: ImageProcessor | NoImages) -> str | None:
    """Returns a sentence that says why the model can't see, or None if it can."""
    if isinstance(images, NoImages):
        return f"This model can't read images, since {images.reason}."
    return None


@dataclass
class BlindAsker:
    ask: Asker
    blindness: str
    has_warned: bool = False

    async def __call__(self, cells: Cells, send: Send) -> Outcome:
        documents = {
            name: cell for name, cell in cells.items() if isinstance(cell, DocumentContent)
        }
        for each in documents.values():
            if each.without_sight:
                message = f"{each.name}: {each.without_sight} {self.blindness}"
                return BadRequest(message, code="unreadable_row")
        unseen = [(each.name, scan.page + 1) for each in documents.values() for scan in each.scans]
        if unseen and not self.has_warned:
            self.has_warned = True
            message = "%s: Page %d has a picture. Only the text of such pages is read. %s"
            log.warning(message, *unseen[0], self.blindness)
        texts = {name: each.text for name, each in documents.items()}
        outcome = await self.ask({**cells, **texts}, send)
        if isinstance(outcome, Extracted):
            return replace(outcome, unseen_pages=tuple(page for _, page in unseen))
        return outcome
