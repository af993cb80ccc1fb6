"""Each kind of file comes out as a person sees it, or is refused with its cause."""

import struct
from io import BytesIO
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageCms

from endstop.images.decoding import FORMATS, BadImage, decode, upright_size

RED, WHITE = [200, 30, 30], [255, 255, 255]
UPRIGHT = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((16, 16))).astype(np.uint8)
# What a camera stores for each EXIF orientation, from the places of its first row and column.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.T,
    6: UPRIGHT[:, ::-1].T,
    7: UPRIGHT[::-1, ::-1].T,
    8: UPRIGHT[::-1].T,
}


def saved(image, format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def seen(data):
    image = decode(data)
    assert (image.mode, image.size) == ("RGB", upright_size(data))
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_upright_in_every_orientation(format):
    for orientation, stored in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        data = saved(stored, format, exif=exif)
        assert 0x0112 not in decode(data).getexif() or orientation == 1
        pixels = seen(data)
        assert np.abs(pixels[..., 0] - UPRIGHT).mean() < 3


def test_exif_data_that_is_broken_is_taken_for_none():
    assert np.abs(seen(saved(UPRIGHT, "JPEG", exif=b"Exif\0\0broken"))[..., 0] - UPRIGHT).max() < 9


def test_what_is_transparent_is_white():
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([*RED, 0, 0, 0])
    for data, expected in (
        (saved(np.uint8([[[*RED, 255], [0, 0, 0, 0], [0, 0, 0, 128]]])), [RED, WHITE, [127] * 3]),
        (saved(np.uint8([[[9, 255], [0, 0]]])), [[9] * 3, WHITE]),
        (saved(palette, transparency=1), [RED, WHITE]),
        (saved(palette, transparency=b"\xff\x80"), [RED, [127] * 3]),
        (saved(palette, "GIF", transparency=1), [RED, WHITE]),
        (saved(np.uint8([[RED, [0, 0, 0]]]), transparency=(0, 0, 0)), [RED, WHITE]),
        (saved(np.uint8([[9, 0]]), transparency=0), [[9] * 3, WHITE]),
        (saved(np.uint16([[9 * 257, 0]]), transparency=0), [[9] * 3, WHITE]),
    ):
        assert seen(data).tolist() == [expected]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_not_a_negative(format):
    data = saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), format)
    assert (b"Adobe" in data) == (format == "JPEG")  # That marker means inverted values.
    assert np.abs(seen(data) - [255, 0, 0]).max() < 3


def test_a_colour_profile_is_applied_and_a_broken_one_is_not():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    pixels = np.uint8([[[*RED, 255], [0, 0, 0, 0]]])
    for profile, expected in ((swapped, RED[::-1]), (srgb, RED), (b"broken", RED)):
        assert np.abs(seen(saved(pixels, icc_profile=profile)) - [expected, WHITE]).max() < 3


def test_a_scan_keeps_its_greys_at_any_depth():
    deep = UPRIGHT.astype(np.uint16) * 257
    black_is_0, white_is_0 = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    for data in (
        saved(deep),
        saved(deep, "TIFF"),
        saved(deep.astype(">u2"), "TIFF"),
        saved(65535 - deep, "TIFF").replace(black_is_0, white_is_0),
        saved(deep.astype(np.int32), "TIFF"),
        saved(UPRIGHT.astype(np.float32), "TIFF"),
        saved(UPRIGHT.astype(np.float32) / 255, "TIFF"),
    ):
        assert (seen(data) == UPRIGHT[..., None]).all()
    fax = saved(UPRIGHT > 120, "TIFF", compression="group4")
    assert (seen(fax)[..., 0] == 255 * (UPRIGHT > 120)).all()
    assert seen(saved(np.float32([[np.nan, np.inf, 0.2]]), "TIFF"))[0, :, 0].tolist() == [
        0,
        255,
        51,
    ]


def test_further_frames_are_refused_unless_they_are_previews():
    first, second = (Image.fromarray(each).convert("RGB") for each in (UPRIGHT, 255 - UPRIGHT))
    both = {"save_all": True, "append_images": [second]}
    for format in ("GIF", "PNG", "WEBP", "AVIF", "TIFF"):
        with pytest.raises(BadImage, match=r"more than one (frame|page)"):
            upright_size(saved(first, format, **both))
    previews = saved(first, "TIFF", tiffinfo={254: 1}, **both), saved(first, "MPO", **both)
    assert all(np.abs(seen(data)[..., 0] - UPRIGHT).mean() < 3 for data in previews)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"Hello", "it is not PNG, JPEG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "it is HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "it is HEIC"),
        (b"%PDF-1.7", "it is PDF"),
        (b'<?xml version="1.0"?>\n<svg/>', "it is SVG"),
        (saved(UPRIGHT, "EPS"), "it is PostScript"),
        (saved(UPRIGHT, "PPM"), "it is not PNG, JPEG"),
        (saved(UPRIGHT)[:20], "truncated|broken"),
        (saved(UPRIGHT)[:-40], "truncated"),
        (saved(UPRIGHT, "JPEG")[:-10], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(data, cause):
    with pytest.raises(BadImage, match=cause):
        decode(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_read_or_refused_and_raises_nothing_else(format):
    whole, random, refused = saved(UPRIGHT, format), Random(0), 0
    for _ in range(60):
        data = bytearray(whole[: random.choice([len(whole), random.randrange(1, len(whole))])])
        data[random.randrange(min(len(data), 200))] = random.randrange(256)
        try:
            if np.prod(upright_size(bytes(data))) < 2**20:
                assert decode(bytes(data)).mode == "RGB"
        except BadImage:
            refused += 1
    assert refused
