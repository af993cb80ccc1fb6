"""Folders and patterns of documents."""

import gzip
import hashlib
import io
import os
import pickle
import zipfile

import pypdfium2
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from endstop.batch.inputs import rows
from endstop.contract.errors import StartupError
from tests.endstop.batch.inputs.reading import cells, opened, saved

OFFICE = "http://schemas.openxmlformats.org"
RELATION = f"{OFFICE}/officeDocument/2006/relationships"


def docx(body, header, footer):
    """Writes the parts as Word does."""
    spaces = (
        f'xmlns:w="{OFFICE}/wordprocessingml/2006/main" xmlns:r="{RELATION}" '
        f'xmlns:mc="{OFFICE}/markup-compatibility/2006" xmlns:v="urn:schemas-microsoft-com:vml"'
    )

    def relations(**targets):
        items = (
            f'<Relationship Id="{kind}" Type="{RELATION}/{kind}" Target="{target}"/>'
            for kind, target in targets.items()
        )
        space = f"{OFFICE}/package/2006/relationships"
        return f'<Relationships xmlns="{space}">{"".join(items)}</Relationships>'

    section = "".join(
        f'<w:{kind}Reference w:type="default" r:id="{kind}"/>' for kind in ("header", "footer")
    )
    body = f"<w:body>{body}<w:sectPr>{section}</w:sectPr></w:body>"
    parts = {
        "[Content_Types].xml": f'<Types xmlns="{OFFICE}/package/2006/content-types"/>',
        "_rels/.rels": relations(officeDocument="word/document.xml"),
        "word/_rels/document.xml.rels": relations(header="header1.xml", footer="footer1.xml"),
        "word/document.xml": f"<w:document {spaces}>{body}</w:document>",
        "word/header1.xml": f"<w:hdr {spaces}>{header}</w:hdr>",
        "word/footer1.xml": f"<w:ftr {spaces}>{footer}</w:ftr>",
    }
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return data.getvalue()


def paragraph(*texts):
    return "<w:p>" + "".join(f"<w:r><w:t>{text}</w:t></w:r>" for text in texts) + "</w:p>"


def pdf(*pages):
    """A page is its lines, and a line that is None is a picture that fills the page."""
    with PdfPages(data := io.BytesIO()) as file:
        for lines in pages:
            figure = Figure(figsize=(4, 4))
            for at, line in enumerate(lines):
                if line is None:
                    figure.add_axes((0, 0, 1, 1)).imshow([[0, 1], [1, 0]]).axes.set_axis_off()
                else:
                    figure.text(0.1, 0.9 - at / 10, line)
            file.savefig(figure)
    return data.getvalue()


def test_a_folder_s_rows_are_its_files_in_order(tmp_path):
    names = ["a.md", "b/c d.TXT", os.fsdecode(b"caf\xe9.txt")]
    for name in [*names, ".git/x.txt", "b/.DS_Store", "~$a.docx", "Thumbs.db", "out.csv"]:
        saved(tmp_path / name, " Zoë\r\n")
    saved(tmp_path / "z.txt.gz", gzip.compress(" Zoë\r\n".encode()))
    (tmp_path / "b/loop").symlink_to(tmp_path)
    documents = opened(tmp_path, ["text"], ignored=[tmp_path / "out.csv"])
    documents = pickle.loads(pickle.dumps(documents))
    assert documents.paths == ["a.md", "b/c d.TXT", "caf\\xe9.txt", "z.txt.gz"]
    expected = [
        (at, {"path": p, "text": " Zoë\r\n"}, None, {}) for at, p in enumerate(documents.paths)
    ]
    assert list(documents) == expected
    assert list(documents.with_columns(["path"]).rows([1])) == [
        (1, {"path": "b/c d.TXT"}, None, {})
    ]
    assert documents.digest_of(2) == hashlib.sha256(" Zoë\r\n".encode()).hexdigest()


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("in [1]/*.txt", ["a.txt", "x[y].txt"]),
        ("in [1]/**/*.md", ["b.md", "sub/c.md"]),
        ("in [1]/s*/**", ["sub/c.md"]),
        ("in [1]/x[y].txt", ["x[y].txt"]),
        ("*/a.txt", ["in [1]/a.txt"]),
    ],
)
def test_a_pattern_s_paths_are_relative_to_its_fixed_prefix(tmp_path, monkeypatch, name, paths):
    for each in ("a.txt", "x[y].txt", ".hidden.txt", "b.md", "sub/c.md"):
        saved(tmp_path / "in [1]" / each, "words")
    (tmp_path / "in [1]/sub/loop").symlink_to(tmp_path / "in [1]")
    monkeypatch.chdir(tmp_path)
    documents = opened(name, ["text"])
    monkeypatch.chdir("/")
    assert [row.cells for row in documents] == [{"path": path, "text": "words"} for path in paths]


def test_a_text_file_that_mentions_a_column_is_one_document(tmp_path):
    text = "Dear Ann\nWe take images, text, and sound.\nText\nis cheapest.\nBye\n"
    assert cells(saved(tmp_path / "in.txt", text)) == {0: text}


def test_a_page_s_text_is_what_a_browser_shows(tmp_path):
    page = (
        "<meta charset=windows-1251><style>p{}</style><script>x()</script><header>Иван</header>"
        "<form><p><b>A</b>da &amp; $<span>12</span>.50</p>"
        "<table><tr><td>Kettle<td>3</table></form>"
    )
    text = cells(saved(tmp_path / "in.html", page.encode("cp1251")))[0]
    assert text == "Иван\n\nAda & $12.50\n\nKettle\t3"


def test_a_word_file_s_text_is_all_there_once(tmp_path):
    box = f"<w:pict><v:shape><v:textbox><w:txbxContent>{paragraph('Box')}</w:txbxContent>"
    box += "</v:textbox></v:shape></w:pict>"
    choices = f'<mc:Choice Requires="v">{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback>'
    row = "".join(f"<w:tc>{paragraph(text)}</w:tc>" for text in ("Kettle", "3"))
    body = f"{paragraph('A', 'da')}<w:tbl><w:tr>{row}</w:tr></w:tbl>"
    body += f"<w:p><w:r><mc:AlternateContent>{choices}</mc:AlternateContent></w:r></w:p>"
    text = cells(saved(tmp_path / "in.docx", docx(body, paragraph("Top"), paragraph("End"))))[0]
    assert text.split() == ["Top", "Ada", "Kettle", "3", "Box", "End"]


def test_a_pdf_s_pages_are_read_in_order(tmp_path):
    path = saved(tmp_path / "in.pdf", pdf(["Zoë paid", "12.50"], [], ["Thanks"]))
    assert cells(path) == {0: "Zoë paid\n12.50\n\nThanks"}


def test_a_file_that_can_t_be_read_fails_alone_by_its_name(tmp_path):
    locked = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >> /Root" % (
        (b"11" * 32,) * 2
    )
    pypdfium2.PdfDocument(pdf(["Secret"])).save(plain := io.BytesIO())
    files = {
        "blank.pdf": (pdf([]), "no text"),
        "locked.pdf": (plain.getvalue().replace(b"/Root", locked), "encrypted"),
        "cut.pdf": (b"%PDF-1.4\n", "broken"),
        "cut.docx": (docx("", "", "")[:-30], "broken"),
        "locked.docx": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "encrypted"),
        "deep.html": ("<p>a</p>" + "<div>" * 2000 + "b", "nested too deeply"),
        "empty.txt": (b"", "empty"),
        "binary.txt": (bytes(9), "isn't utf-8 text"),
        "photo.png": (b"x", "broken"),
        "empty.jpg": (b"", "empty"),
        "phone.HEIC": (b"\0\0\0\x18ftypheic" + bytes(40), "Convert the file to JPEG"),
        "table.csv": (b"x", "not this type"),
    }
    for name, (data, _) in files.items():
        saved(tmp_path / name, data)
    os.mkfifo(tmp_path / "pipe.txt")
    (tmp_path / "self.txt").symlink_to("self.txt")
    saved(tmp_path / "z.txt", "fine")
    causes = {name: cause for name, (_, cause) in files.items()}
    causes |= {"pipe.txt": "regular file", "self.txt": "symbolic links"}
    *failed, last = documents = opened(tmp_path, ["text"])
    assert last.cells == {"path": "z.txt", "text": "fine"}
    for row, name in zip(failed, sorted(causes), strict=True):
        assert row.fault.startswith(f"{name}: ")
        assert causes[name] in row.fault.removeprefix(name)
    assert documents.digest_of(documents.paths.index("pipe.txt")) is None


def test_what_would_fail_every_row_is_refused_at_once(tmp_path, monkeypatch):
    with pytest.raises(StartupError, match="No file was found"):
        cells(tmp_path / "*.pdf")
    saved(tmp_path / "a.pdf", "x")
    with pytest.raises(StartupError, match=r"no column 'body'\. It has 'path', 'text'"):
        cells(tmp_path, "body")
    monkeypatch.setattr(rows, "find_spec", lambda _: None)
    with pytest.raises(StartupError, match=r"pip install 'endstop\[documents\]'"):
        opened(tmp_path, ["text"])
