"""Gets a PDF's text, tells which of its pages are scans, and renders those."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from endstop.batch.inputs.scans import DocumentContent, ScannedPage
from endstop.batch.inputs.stamps import StampedFile
from endstop.contract.errors import BadRequest

if TYPE_CHECKING:
    from PIL.Image import Image

PAGE_PIXELS = 2_500_000
"""This is 160 dpi for A4. A resolution wouldn't do, since a scan's page may claim any size."""
_LONGEST_SIDE = 8000
_SHORT_STAMP = 40
"""A scanner may add a few words to each page, such as its name or the page's number."""
_LONG_STAMP = 200
"""A fax's header, or a court's, is as long as a slide's text. Such a page is read both ways."""
_MOST_RULES = 40
"""A blank page may have a few lines and boxes. Many more are letters drawn as outlines."""
_PREVIEW_PIXELS = 40_000
_MOST_INK_IF_BLANK = 0.01
_PDFIUM = threading.Lock()
"""PDFium may be called from only one thread at a time, even for different files."""


class _Kind(Enum):
    TEXT = auto()
    ILLUSTRATED = auto()
    """The page may show more than its text, as a cover does. A blind model gets just the text."""
    STAMPED = auto()
    """A picture fills the page, and the few words on it are no part of the document."""
    PICTURE = auto()
    """The page has a picture and no text."""


class _Page(NamedTuple):
    text: str
    kind: _Kind


def read_pdf(file: StampedFile, data: BinaryIO, name: str) -> DocumentContent:
    with _opened(data) as pdf:
        pages = [_read_page(pdf, index) for index in range(len(pdf))]
    has_text = any(page.text and page.kind != _Kind.STAMPED for page in pages)
    texts, length, scans = list[str](), 0, list[ScannedPage]()
    for index, page in enumerate(pages):
        if page.kind != _Kind.TEXT:
            scans.append(ScannedPage(name, file, index, is_pdf=True, offset=length))
        if page.text and has_text:
            texts.append("\n\n" * bool(texts) + page.text)
            length += len(texts[-1])
    if not (has_text or scans):
        raise BadRequest("The PDF has no text and no pictures.")
    pictures = (number for number, page in enumerate(pages, 1) if page.kind == _Kind.PICTURE)
    lack = next((f"Page {number} is a scan, with no text." for number in pictures), None)
    lack = lack if has_text else "The PDF is a scan, with no text."
    return DocumentContent(name, "".join(texts), tuple(scans), lack)


def render_page(data: BinaryIO, index: int, pixels: int) -> "Image":
    with _opened(data) as pdf, closing(pdf[index]) as page:
        return _rendered(page, pixels)


@contextmanager
def _opened(data: BinaryIO) -> Iterator[Any]:
    import pypdfium2

    with _PDFIUM:
        try:
            with closing(pypdfium2.PdfDocument(data)) as pdf:
                pdf.init_forms()
                yield pdf
        except pypdfium2.PdfiumError as error:
            if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
                raise BadRequest("The PDF is encrypted. Save a copy with no password.") from None
            raise


def _read_page(pdf: Any, index: int) -> _Page:
    from pypdfium2.raw import FPDFPage_Flatten

    # Flattening makes a filled form's values part of the page, once the page is loaded again.
    with closing(pdf[index]) as page:
        FPDFPage_Flatten(page, 0)
    with closing(pdf[index]) as page:
        # PDFium writes a hyphen at the end of a line as U+FFFE, and joins the lines.
        text = page.get_textpage().get_text_range()
        text = text.replace("\r\n", "\n").replace("\ufffe", "-").strip()
        return _Page(text, _kind(page, len(text)))


def _kind(page: Any, characters: int) -> _Kind:
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    if characters > _LONG_STAMP:
        return _Kind.TEXT
    objects = list(page.get_objects())
    areas = [_area(each) for each in objects if each.type == FPDF_PAGEOBJ_IMAGE]
    is_filled = sum(areas) > page.get_width() * page.get_height() / 3
    if characters > _SHORT_STAMP:
        return _Kind.ILLUSTRATED if is_filled else _Kind.TEXT
    has_picture = bool(areas) or len(objects) > _MOST_RULES
    if characters:
        return _Kind.STAMPED if is_filled else _Kind.ILLUSTRATED if has_picture else _Kind.TEXT
    if has_picture:
        return _Kind.PICTURE
    # One path may hold all of a page's outlined letters, so the ink is measured too.
    return _Kind.ILLUSTRATED if objects and _has_ink(page) else _Kind.TEXT


def _area(picture: Any) -> float:
    """The picture's area on the page. Each form that holds a picture scales it."""
    area = 1.0
    while picture is not None:
        a, b, c, d, *_ = picture.get_matrix().get()
        area, picture = area * abs(a * d - b * c), picture.container
    return area


def _has_ink(page: Any) -> bool:
    shades = _rendered(page, _PREVIEW_PIXELS).convert("L").histogram()
    return sum(shades[:230]) > _MOST_INK_IF_BLANK * sum(shades)


def _rendered(page: Any, pixels: int) -> "Image":
    width, height = page.get_size()
    scale = min(math.sqrt(pixels / (width * height)), _LONGEST_SIDE / max(width, height))
    # The bitmap is freed here, under the lock, and not whenever it is collected.
    with closing(page.render(scale)) as bitmap:
        image: Image = bitmap.to_pil().convert("RGB")
        return image
