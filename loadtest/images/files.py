"""Made-up image files: ordinary ones, and ones that are small but costly to read."""

import struct
import zlib
from io import BytesIO
from random import Random
from typing import Any

from PIL import Image

Size = tuple[int, int]


def saved(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def blank(size: Size, mode: str = "RGB", kind: str = "PNG", **options: Any) -> bytes:
    return saved(Image.new(mode, size), kind, **options)


def noise(random: Random, size: Size) -> bytes:
    """A PNG that doesn't compress, and so has 3 bytes for each pixel."""
    pixels = random.randbytes(3 * size[0] * size[1])
    return saved(Image.frombytes("RGB", size, pixels), compress_level=0)


def picture(random: Random, size: Size, kind: str = "JPEG") -> bytes:
    """Four blended colours, so that two pictures differ even to a model with random weights."""
    return saved(Image.frombytes("RGB", (2, 2), random.randbytes(12)).resize(size), kind)


def cut_short(data: bytes) -> bytes:
    return data[: len(data) * 3 // 4]


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def bomb(side: int) -> bytes:
    """A valid black PNG of one bit a pixel, which is written without holding its pixels."""
    packer, row = zlib.compressobj(1), bytes(1 + (side + 7) // 8)
    pixels = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = _chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + _chunk(b"IDAT", pixels) + _chunk(b"IEND", b"")


def many_chunks(count: int) -> bytes:
    """A small PNG with empty chunks before its pixels. Pillow reads each of them in Python."""
    data = blank((64, 64))
    at = data.index(b"IDAT") - 4
    return data[:at] + _chunk(b"noTe", b"") * count + data[at:]


def many_scans(size: Size, count: int) -> bytes:
    """A progressive JPEG that repeats its last scan. A decoder visits every block for each scan."""
    data = blank(size, "L", "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * count + data[-2:]
