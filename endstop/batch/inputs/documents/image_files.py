"""Finds the pages of an image's file, and converts those that a server wouldn't take."""

import math
import re
from io import BytesIO
from typing import TYPE_CHECKING, BinaryIO

from endstop.batch.inputs.scans import DocumentContent, ScannedPage
from endstop.batch.inputs.stamps import StampedFile
from endstop.contract.errors import BadRequest

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

PHOTO_PIXELS = 4_000_000
"""A converted image has at most this many pixels."""
_MOST_UNCONVERTED_PIXELS = 25_000_000
_MOST_DECODED_PIXELS = 80_000_000
_SENT_AS = {"JPEG": "image/jpeg", "MPO": "image/jpeg", "PNG": "image/png", "WEBP": "image/webp"}
"""Every server takes these. An MPO is a JPEG that is followed by a preview or a depth map."""
_HEIC = re.compile(rb".{4}ftyp(hei|hev|mif1|msf1)", re.DOTALL)
_SUBFILE_TYPE, _PREVIEW = 254, 1
_X_RESOLUTION, _Y_RESOLUTION = 282, 283


def read_image(file: StampedFile, data: BinaryIO, name: str) -> DocumentContent:
    """Reads only the file's headers."""
    image, pages = _opened(data), [0]
    if image.format not in ("TIFF", "MPO") and getattr(image, "is_animated", False):
        raise BadRequest("The image is an animation. Save one frame of it.")
    for page in range(1, getattr(image, "n_frames", 1) if image.format == "TIFF" else 1):
        image.seek(page)
        if not image.getexif().get(_SUBFILE_TYPE, 0) & _PREVIEW:
            pages.append(page)
    return DocumentContent(
        name, "", tuple(ScannedPage(name, file, page) for page in pages), "The file is an image."
    )


def type_if_sendable(data: BinaryIO) -> str | None:
    """Returns the file's media type, or None if it has to be converted."""
    image = _opened(data)
    if image.width * image.height > _MOST_UNCONVERTED_PIXELS:
        return None
    return _SENT_AS.get(image.format or "")


def render_frame(data: BinaryIO, page: int, pixels: int) -> "Image":
    from endstop.images.decoding import as_seen

    (frame := _opened(data)).seek(page)
    frame.draft(None, _fitted(*frame.size, pixels))  # A JPEG can be decoded at a smaller scale.
    if frame.width * frame.height > _MOST_DECODED_PIXELS:
        raise _too_many_pixels()
    stretch, image = _pixel_aspect(frame), as_seen(frame)
    return image.resize(_fitted(image.width, image.height * stretch, pixels), reducing_gap=3)


def from_pil(image: "Image", name: str) -> DocumentContent:
    """Takes the frame that the image is at."""
    from endstop.images.decoding import as_seen

    as_seen(image).save(file := BytesIO(), "PNG", compress_level=1)
    return DocumentContent(name, "", (ScannedPage(name, file.getvalue()),), "The item is an image.")


def _opened(data: BinaryIO) -> "ImageFile":
    from PIL import Image, UnidentifiedImageError

    from endstop.images.decoding import FORMATS

    try:
        return Image.open(data, formats=FORMATS)
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except UnidentifiedImageError:
        data.seek(0)
        if _HEIC.match(data.read(12)):
            raise BadRequest("HEIC images can't be read. Convert the file to JPEG.") from None
        raise BadRequest(
            "The file is broken, or isn't a PDF or a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF image."
        ) from None


def _too_many_pixels() -> BadRequest:
    return BadRequest(f"The image has over {_MOST_DECODED_PIXELS:,} pixels. Save a smaller copy.")


def _pixel_aspect(frame: "ImageFile") -> float:
    """A fax's pixels are twice as tall as they are wide."""
    tags = frame.getexif() if frame.format == "TIFF" else dict[int, float]()
    across, down = (float(tags.get(each) or 1) for each in (_X_RESOLUTION, _Y_RESOLUTION))
    return across / down if 1 < across / down < 3 else 1


def _fitted(width: float, height: float, pixels: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(pixels / (width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))
