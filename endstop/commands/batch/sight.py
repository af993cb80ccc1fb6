"""Says before any row is sent that a job's images can't be read, or can't be quoted from."""

import logging
import re
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from endstop.batch.answers import CHAT
from endstop.batch.images.blindness import BlindAsker
from endstop.batch.images.sending import image_part
from endstop.batch.inputs.documents.folders import Documents
from endstop.batch.inputs.rows import IMAGE_SUFFIXES, InputRow
from endstop.batch.operations import Asker
from endstop.batch.prompts import NO_SOURCE, RowPrompt
from endstop.batch.remote_model import KeyRefused, RemoteModel
from endstop.batch.state.job_inputs import JobInput
from endstop.batch.state.journal import RowSet
from endstop.contract.errors import StartupError

log = logging.getLogger("endstop")

_ABOUT_IMAGES = re.compile("image|multi-?modal|vision", re.IGNORECASE)


def refuse_unquotable(rows: JobInput, prompt: RowPrompt) -> None:
    if not (rows.may_have_scans and prompt.quotes):
        return
    has_scans = False
    for row in _readable(rows):
        if not prompt.lacks_source(row.for_prompt):
            return
        has_scans |= bool(prompt.prompt.scans(row.for_prompt))
    if has_scans:
        raise StartupError(f"The input has images and no text. {NO_SOURCE}")


def asker_for(rows: JobInput, ask: Asker, blindness: str | None) -> Asker:
    """`blindness` says why the model can't see. A job of which it could read no row is refused."""
    if blindness is None or not rows.may_have_scans:
        return ask
    first = None
    for row in _readable(rows):
        if lacking := [each for each in row.documents.values() if each.without_sight]:
            first = first or lacking[0]
        elif row.documents or isinstance(rows.source, Documents):
            first = None
            break
    if first:
        raise StartupError(
            f"{first.name}: {first.without_sight} {blindness} No row has text in place of its "
            "images, so use a model that reads them, or run OCR first."
        )
    if not isinstance(rows.source, Documents):
        log.warning("A row with an image or a scanned page will fail. %s", blindness)
    elif count := sum(path.lower().endswith(IMAGE_SUFFIXES) for path in rows.source.paths):
        files = len(rows.source.paths)
        log.warning("%d of %d files are images, and will fail. %s", count, files, blindness)
    return BlindAsker(ask, blindness)


async def blindness_at(remote: RemoteModel, model: str, is_plain: bool) -> str | None:
    """Tries a small image. A server that counts its tokens needn't be made to encode it."""
    from PIL import Image

    Image.new("RGB", (64, 64), "white").save(file := BytesIO(), "PNG")
    content = [image_part("image/png", file.getvalue()), {"type": "text", "text": "Hello"}]
    chat: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": content}]}
    try:
        if not is_plain and (await remote.ask_once("/tokenize", chat)).status == 200:
            return None
        status, reply = await remote.ask_once(CHAT, chat | {"max_tokens": 1})
    except (StartupError, KeyRefused):  # The server is busy, or a proxy forbids the route.
        return None
    message = "" if status == 200 else str(reply["error"].get("message"))
    if status != 429 and _ABOUT_IMAGES.search(message):
        return f'The server takes no images, and says: "{message}"'
    return None


def _readable(rows: JobInput) -> Iterator[InputRow]:
    return (row for row in rows.except_for(RowSet()) if not row.fault)
