"""Pages that are each of one grey, so that a test can tell which of them a request shows."""

import base64
import io

import pypdfium2
from PIL import Image

from tests.endstop.batch.inputs.test_documents import pdf


def page(number, size=(60, 80)):
    return Image.new("RGB", size, (10 * number,) * 3)


def image_file(*numbers, format="PNG", size=(60, 80), **options):
    first, *rest = (page(number, size) for number in numbers)
    more = {"save_all": True, "append_images": rest} if rest else {}
    first.save(file := io.BytesIO(), format, **more, **options)
    return file.getvalue()


def mixed_pdf(*pages):
    """A number is a scan of that page, and a list is a page of those lines."""
    with pypdfium2.PdfDocument.new() as whole:
        for each in pages:
            data = pdf(each) if isinstance(each, list) else image_file(each, format="PDF")
            with pypdfium2.PdfDocument(data) as one:
                whole.import_pages(one)
        whole.save(file := io.BytesIO())
    return file.getvalue()


def file_in(part):
    return base64.b64decode(part["image_url"]["url"].partition(";base64,")[2])


def image_in(part):
    return Image.open(io.BytesIO(file_in(part)))


def shown(body):
    """The last message's texts and the numbers of its pages, in order."""
    if isinstance(content := body["messages"][-1]["content"], str):
        return [content]
    return [
        part.get("text") or round(image_in(part).convert("L").getpixel((5, 5)) / 10)
        for part in content
    ]
