"""Turns the scans in a chat into `image_url` parts, at the moment when the chat is sent."""

import asyncio
import base64
import os
from functools import partial
from io import BytesIO
from typing import Any

from endstop.batch.answers import Answer, Send
from endstop.batch.inputs.documents.image_files import PHOTO_PIXELS, render_frame, type_if_sendable
from endstop.batch.inputs.documents.pdfs import PAGE_PIXELS, render_page
from endstop.batch.inputs.scans import MOST_PAGES, ScannedPage
from endstop.contract.errors import BadRequest, TooLarge
from endstop.gateway.options import GatewayOptions

_MOST_BYTES = GatewayOptions.max_body_bytes
_MOST_UNCONVERTED_BYTES = _MOST_BYTES * 5 // 8
"""Base64 adds a third, and the rest of a request needs room too."""
_BYTES_IN_FLIGHT = 128 * 2**20
_QUALITY = 90


class ImageSender:
    """Renders one request's scans at a time, and only while few enough bytes are in flight."""

    def __init__(self) -> None:
        self._bytes = 0
        self._rendering, self._released = asyncio.Lock(), asyncio.Event()

    def around(self, send: Send) -> Send:
        return partial(self._send, send)

    async def _send(self, send: Send, route: str, body: dict[str, Any]) -> Answer:
        match body:
            case {"messages": [*earlier, {"content": list(parts)} as last]} if _count(parts):
                pass
            case _:
                return await send(route, body)
        async with self._rendering:
            while self._bytes > _BYTES_IN_FLIGHT:
                self._released.clear()
                await self._released.wait()
            try:
                content, size = await asyncio.to_thread(_rendered, parts)
            except (BadRequest, TooLarge) as error:
                return Answer.of(error)
            self._bytes += size
        try:
            answer = await send(route, body | {"messages": [*earlier, last | {"content": content}]})
        finally:
            self._bytes -= size
            self._released.set()
        return answer if answer.status == 200 else _naming_files(answer, len(earlier), parts)


def image_part(media_type: str, data: bytes) -> dict[str, Any]:
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _count(parts: list[Any]) -> int:
    return sum(isinstance(part, ScannedPage) for part in parts)


def _naming_files(refusal: Answer, index: int, parts: list[Any]) -> Answer:
    """A server names an image by its place in the request, which the job's user never sees."""
    message = str((error := refusal.body["error"]).get("message"))
    for at, scan in enumerate(parts):
        if isinstance(scan, ScannedPage):
            message = message.replace(f"messages[{index}].content[{at}]", scan.name)
    return Answer(refusal.status, {"error": error | {"message": message}})


def _rendered(parts: list[Any]) -> tuple[list[Any], int]:
    if (count := _count(parts)) > MOST_PAGES:
        raise TooLarge(f"The row has {count} images, and one request takes {MOST_PAGES}.")
    content, size = list(parts), 0
    for at, scan in enumerate(parts):
        if isinstance(scan, ScannedPage):
            try:
                content[at] = image_part(*_file_of(scan, _MOST_UNCONVERTED_BYTES // count))
            except BadRequest as error:
                raise BadRequest(f"{scan.name}: {error.message}", code="unreadable_row") from None
            if (size := size + len(content[at]["image_url"]["url"])) > _MOST_BYTES:
                raise TooLarge(f"The row's images are over {_MOST_BYTES >> 20} MiB.")
    return content, size


def _file_of(scan: ScannedPage, most_unconverted: int) -> tuple[str, bytes]:
    """Returns a media type and a file of that type."""
    with scan.opened() as data:
        if scan.is_pdf:
            image = render_page(data, scan.page, scan.most_pixels or PAGE_PIXELS)
        else:
            fits = not scan.most_pixels and data.seek(0, os.SEEK_END) <= most_unconverted
            if fits and (media_type := type_if_sendable(data)):
                data.seek(0)
                return media_type, data.read()
            image = render_frame(data, scan.page, scan.most_pixels or PHOTO_PIXELS)
        image.save(file := BytesIO(), "JPEG", quality=_QUALITY)
    return "image/jpeg", file.getvalue()
