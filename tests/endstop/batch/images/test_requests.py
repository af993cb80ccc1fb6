"""What the requests for a photo or a scanned PDF hold, whole and in parts."""

import asyncio
import io
import json
import pickle

import pypdfium2
import pytest
from PIL import Image

from endstop.batch.answers import Answer
from endstop.batch.asking import ask
from endstop.batch.images import sending
from endstop.batch.images.blindness import BlindAsker
from endstop.batch.inputs.documents import pdfs
from endstop.batch.inputs.documents.named_files import NamedFiles
from endstop.batch.inputs.rows import InputRow
from endstop.contract.errors import BadRequest, TooLarge
from tests.endstop.batch.images.pages import file_in, image_file, image_in, mixed_pdf, page, shown
from tests.endstop.batch.inputs.reading import opened, saved
from tests.endstop.batch.parts.stand_in import array, quote, row_prompt

LINES = ["This page has more words than any stamp has.", "So it is no scan."]
TEXT = "\n".join(LINES)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(sending, "PAGE_PIXELS", 4800)


class Server:
    """Replies with a list of what it was shown, unless `refusal` gives an error for the body."""

    def __init__(self, refusal=lambda body: None, reply=shown):
        self.refusal, self.reply, self.bodies = refusal, reply, []

    async def send(self, route, body):
        if error := self.refusal(body):
            return Answer.of(error)
        self.bodies.append(body)
        message = {"content": json.dumps(self.reply(body))}
        return Answer(200, {"choices": [{"message": message, "finish_reason": "stop"}]})

    def ask(self, cells, prompt="{text}", schema=None):
        request = row_prompt(schema or array({}), prompt)
        return asyncio.run(ask(request, cells, sending.ImageSender().around(self.send)))

    @property
    def first_part(self):
        return self.bodies[0]["messages"][0]["content"][0]


def cells_of(tmp_path, name, data):
    [row] = opened(saved(tmp_path / name, data), ["text"])
    assert row.fault is None
    return row.for_prompt


def at_most(images):
    message = f"The request has more images, and --limit-mm-per-prompt allows {images}."
    return lambda body: (
        sum(type(each) is int for each in shown(body)) > images and BadRequest(message)
    )


@pytest.mark.parametrize(
    ("name", "format"), [("a.JPG", "JPEG"), ("a.jpg", "PNG"), ("a.pdf", "WEBP")]
)
def test_a_photo_s_bytes_go_as_they_are_whatever_its_name(tmp_path, name, format):
    (server := Server()).ask(cells_of(tmp_path, name, data := image_file(3, format=format)))
    assert file_in(server.first_part) == data
    assert server.first_part["image_url"]["url"].startswith(f"data:image/{format.lower()};")


def test_a_large_photo_is_scaled_down_and_turned_upright(tmp_path):
    (exif := Image.Exif())[274] = 6
    data = image_file(3, format="JPEG", size=(3200, 1800), exif=exif) + bytes(6 * 2**20)
    (server := Server()).ask(cells_of(tmp_path, "a.jpg", data))
    assert image_in(server.first_part).size == (1500, 2666)


def test_each_page_of_a_fax_is_sent_with_square_pixels(tmp_path):
    data = image_file(1, 2, 3, format="TIFF", dpi=(200, 100))
    assert (server := Server()).ask(cells_of(tmp_path, "a.tif", data)).text == "[1, 2, 3]"
    assert image_in(server.first_part).size == (60, 160)


def test_a_pdf_s_scans_and_text_are_sent_in_page_order_and_quotes_come_from_the_text(tmp_path):
    cells = cells_of(tmp_path, "a.png", mixed_pdf(1, LINES, [], 2, 3, ["End"], 4))
    (server := Server()).ask(cells, "Read: {text} Go.", array(quote()))
    [body] = server.bodies
    assert shown(body) == ["Read:", 1, TEXT, 2, 3, "End", 4, "Go."]
    assert body["structured_outputs"]["source"] == f"{TEXT}\n\nEnd"


def test_a_turned_page_of_any_size_is_rendered_upright_with_bounded_pixels():
    (marked := page(25, (40, 20))).paste("black", (0, 0, 20, 10))
    marked.save(file := io.BytesIO(), "PDF", resolution=0.25)
    with pypdfium2.PdfDocument(file.getvalue()) as pdf:
        pdf[0].set_rotation(90)
        pdf.save(file := io.BytesIO())
    image = pdfs.render_page(file, 0, 20_000).convert("L")
    assert image.size == pytest.approx((100, 200), abs=1)
    assert image.getpixel((90, 10)) < 50 < 200 < image.getpixel((10, 10))


def test_a_stamp_doesn_t_hide_a_scan_and_is_nothing_to_quote(tmp_path):
    cells = cells_of(tmp_path, "a.pdf", mixed_pdf([None, "Scanned by a phone"], []))
    assert [type(each) for each in json.loads(Server().ask(cells).text)] == [int]
    error = Server().ask(cells, schema=array(quote())).body["error"]
    assert error["code"] == "nothing_to_quote"
    assert "can't quote from an image" in error["message"]
    cells = cells_of(tmp_path, "b.pdf", mixed_pdf([None, *LINES]))
    assert [type(each) for each in json.loads(Server().ask(cells).text)] == [int, str]


@pytest.mark.parametrize("limit", [1, 3, 99])
def test_every_page_of_a_long_scan_is_read_once_even_if_two_are_alike(tmp_path, limit):
    pages = [number // 2 for number in range(21)]
    cells = cells_of(tmp_path, "a.tif", image_file(*pages, format="TIFF"))
    result = (server := Server(at_most(limit))).ask(cells)
    assert json.loads(result.text) == pages
    assert result.parts == len(server.bodies) > 1


def test_text_between_scans_keeps_its_place_in_parts(tmp_path):
    cells = cells_of(tmp_path, "a.pdf", mixed_pdf(1, 2, LINES, 3, ["End"], 4))
    result = Server(at_most(1), lambda body: [str(each).strip() for each in shown(body)]).ask(cells)
    assert json.loads(result.text) == ["1", "2", TEXT, "3", "End", "4"]


def test_a_page_that_fails_fails_its_row_by_its_number(tmp_path):
    server = Server(lambda body: at_most(1)(body) or (2 in shown(body) and BadRequest("No.")))
    answer = server.ask(cells_of(tmp_path, "a.pdf", mixed_pdf(1, 2, 3)))
    assert answer.body["error"]["message"] == "In page 2 of a.pdf: No."


def test_one_image_that_is_too_large_is_scaled_down_until_print_would_be_illegible(tmp_path):
    def widest(width):
        parts = lambda body: body["messages"][0]["content"]  # noqa: E731
        return Server(lambda body: image_in(parts(body)[0]).width > width and TooLarge("Large."))

    cells = cells_of(tmp_path, "a.jpg", image_file(3, format="JPEG", size=(1500, 1500)))
    assert json.loads((server := widest(1200)).ask(cells).text) == [3]
    assert image_in(server.first_part).size == (1000, 1000)
    assert widest(600).ask(cells).body["error"]["message"] == "In page 1 of a.jpg: Large."


def test_rows_wait_while_too_much_is_in_flight(tmp_path, monkeypatch):
    cells = cells_of(tmp_path, "a.tif", image_file(0, format="TIFF"))
    monkeypatch.setattr(sending, "_BYTES_IN_FLIGHT", 2000)
    server, running, counts = Server(), [], []

    async def slowly(route, body):
        running.append(body)
        counts.append(len(running))
        await asyncio.sleep(0.05)
        return await server.send(route, running.pop())

    async def many():
        send, prompt = sending.ImageSender().around(slowly), row_prompt(array({}), "{text}")
        return await asyncio.gather(*(ask(prompt, cells, send) for _ in range(12)))

    assert [each.text for each in asyncio.run(many())] == ["[0]"] * 12
    assert max(counts) <= 3


def test_a_copy_for_another_machine_needs_no_file(tmp_path):
    cells = cells_of(tmp_path, "a.pdf", data := mixed_pdf(1, 2))
    copy, size = cells["text"].in_memory()
    (tmp_path / "a.pdf").unlink()
    assert size == len(data) < len(pickled := pickle.dumps(copy)) < 2 * len(data)
    assert Server().ask({"text": pickle.loads(pickled)}).text == "[1, 2]"


def test_a_blind_model_gets_the_text_of_a_cover_but_no_pdf_that_lacks_a_page(tmp_path):
    def blindly(*pages):
        prompt, cells = (
            row_prompt(array({}), "{text}"),
            cells_of(tmp_path, "a.pdf", mixed_pdf(*pages)),
        )
        asker = BlindAsker(lambda cells, send: ask(prompt, cells, send), "Blind.")
        return asyncio.run(asker(cells, Server().send))

    result = blindly([None, "Report"], LINES)
    assert (json.loads(result.text), result.unseen_pages) == ([f"Report\n\n{TEXT}"], (1,))
    assert blindly(LINES, 1).message == "a.pdf: Page 2 is a scan, with no text. Blind."
    assert blindly([None, "Page 1"]).message == "a.pdf: The PDF is a scan, with no text. Blind."


def test_a_cell_names_an_image_or_a_pdf_from_the_input_s_folder_and_nothing_else(tmp_path):
    saved(tmp_path / "in/scans/a", image_file(1))
    saved(tmp_path / "b.pdf", mixed_pdf(2))
    saved(tmp_path / "in/secret.txt", "words")
    saved(tmp_path / "in/moving.gif", image_file(1, 2, format="GIF"))

    def attached(cell):
        row = NamedFiles(tmp_path / "in", ["text"]).attached(InputRow(0, {"text": cell}, None))
        assert row.cells == {"text": cell}
        return row.fault or Server().ask(row.for_prompt).text

    assert attached(" scans/a") == attached("scans\\a") == "[1]"
    assert attached("../b.pdf") == attached(str(tmp_path / "b.pdf")) == "[2]"
    causes = {"secret.txt": "isn't a PDF", "scans": "regular file", "moving.gif": "animation"}
    causes |= {"lost.png": f"no such file in {tmp_path}", "a\0.png": "no such file"}
    causes |= {"https://example.com/a.png": "no address", "data:image/png;base64,A": "no address"}
    for cell, cause in causes.items():
        assert attached(cell).startswith(f"{cell}: ")
        assert cause in attached(cell)
