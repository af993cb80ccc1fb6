"""Gets a document's text, and finds the pages that have to be sent as images."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from endstop.batch.inputs.archives import check_office_file, format_of, unpacked
from endstop.batch.inputs.documents.image_files import read_image
from endstop.batch.inputs.documents.pdfs import read_pdf
from endstop.batch.inputs.rows import IMAGE_SUFFIXES, require
from endstop.batch.inputs.scans import DocumentContent
from endstop.batch.inputs.stamps import StampedFile
from endstop.batch.inputs.text_files import WINDOWS_CODE_PAGE, TextFile
from endstop.contract.errors import BadRequest

_MOST_WORD_XML = 64 * 2**20


def _plain(path: Path, encoding: str | None) -> str:
    return TextFile.of(path, encoding).read()


def _html(path: Path, encoding: str | None) -> str:
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
    from w3lib.encoding import html_body_declared_encoding

    with unpacked(path) as data:
        declared = html_body_declared_encoding(data.read(4096))
    html = TextFile.of(path, encoding, declared or WINDOWS_CODE_PAGE).read()
    # Preprocessing would drop the page's header, and everything inside a form.
    whole = PreprocessingOptions(enabled=False)
    result = convert(html, ConversionOptions(output_format="plain", preprocessing=whole))
    if any(str(warning.kind) == "depth_limit_exceeded" for warning in result.warnings):
        raise BadRequest("The page's elements are nested too deeply to be read.")
    return (result.content or "").strip()


def _word(path: Path, _: str | None) -> str:
    import office_oxide

    check_office_file(path, _MOST_WORD_XML)
    return office_oxide.Document.from_bytes(path.read_bytes(), "docx").plain_text()


class _Format(NamedTuple):
    read: Callable[[Path, str | None], str]
    libraries: tuple[str, ...] = ()


_TEXT_FORMATS = {
    **dict.fromkeys((".txt", ".md", ".markdown"), _Format(_plain)),
    **dict.fromkeys((".html", ".htm"), _Format(_html, ("html_to_markdown", "w3lib"))),
    ".docx": _Format(_word, ("office_oxide",)),
}
SCAN_SUFFIXES = (".pdf", *IMAGE_SUFFIXES)
SUFFIXES = (*_TEXT_FORMATS, *SCAN_SUFFIXES)


def require_readers(paths: Iterable[Path]) -> None:
    libraries = {suffix: each.libraries for suffix, each in _TEXT_FORMATS.items()}
    libraries[".pdf"] = ("pypdfium2",)
    for suffix in sorted(libraries.keys() & set(map(format_of, paths))):
        for library in libraries[suffix]:
            require(library, f"Reading {suffix} files")


def read_document(file: StampedFile, name: str, encoding: str | None) -> DocumentContent:
    with file.reading() as path:
        if (suffix := format_of(path)) in SCAN_SUFFIXES:
            return read_scans(file, name)
        if suffix not in _TEXT_FORMATS:
            raise BadRequest(
                "Only images and .txt, .md, .html, .docx and .pdf files are read, not this type."
            )
        _refuse_empty(path)
        if not (text := _TEXT_FORMATS[suffix].read(path, encoding)).strip():
            raise BadRequest("The file has no text.")
        return DocumentContent(name, text)


def read_scans(file: StampedFile, name: str) -> DocumentContent:
    """Reads a PDF or an image. The content decides which, since such files are often misnamed."""
    with file.reading() as path, path.open("rb") as data:
        _refuse_empty(path)
        # A PDF may have junk before its header, but an image's comment may mention one too.
        if b"%PDF-" not in data.read(1024 if format_of(path) == ".pdf" else 8):
            return read_image(file, data, name)
        require("pypdfium2", "Reading .pdf files")
        return read_pdf(file, data, name)


def _refuse_empty(path: Path) -> None:
    if not path.stat().st_size:
        raise BadRequest("The file is empty.")
