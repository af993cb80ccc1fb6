"""From an image's file to the RGB pixels that a person would see.

The gateway reads a header with `upright_size`, and both it and the worker call `decode`. The two
functions must agree on the size, since the prompt's placeholders are counted from the header.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow tries no other reader. Its reader of EPS, for one, would run Ghostscript."""
_LISTED = "PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF"
_SIGNATURES = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "WebP": rb"RIFF.{4}WEBP",
    "GIF": rb"GIF8",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb".{4}ftypavi[fs]",
    "HEIC": rb".{4}ftyp(he[ivx][cxms]|m[is]f1)",
    "PDF": rb"%PDF",
    "SVG": rb".*<svg",
    "JPEG XL": rb"\xff\x0a|.{4}JXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|.{4}jP  ",
    "PostScript": rb"%!PS",
    "HTML": rb"(?i)\s*<(!doctype html|html)",
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""How to undo each EXIF orientation. From 5 on, the width and the height change places."""
_MOST_THUMBNAILS = 16
_LONGEST_SIDE = 65_535
"""Resizing takes memory in proportion to a side, however thin the image is."""
_MOST_SCANS, _MOST_SEGMENTS = 100, 10_000
"""Each scan of a JPEG is a pass over all its pixels. A progressive file has about 10."""
_SEGMENT = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
_SCAN, _END = b"\xda", b"\xd9"


class BadImage(ValueError):
    """The message is a clause about the file, such as "it is empty", and has none of its bytes."""


def upright_size(data: bytes) -> tuple[int, int]:
    """Return the width and height that `decode` would give, from the header alone."""
    with _opened(data) as image:
        if _has_more_frames(image):
            kind = "page" if image.format == "TIFF" else "frame"
            raise BadImage(f"it has more than one {kind}. Send each {kind} as an image of its own")
        if image.format in ("JPEG", "MPO"):
            _check_scans(data)
        width, height = image.size
        if max(width, height) > _LONGEST_SIDE:
            raise BadImage(f"it is {width} by {height} pixels, and a side may have {_LONGEST_SIDE}")
        return (height, width) if _orientation(image) >= 5 else (width, height)


def decode(data: bytes) -> Image.Image:
    """Return the first frame, which `upright_size` has found to be the only one."""
    with _opened(data) as image:
        return as_seen(image)


def as_seen(image: Image.Image) -> Image.Image:
    """Return the open frame upright, in sRGB and on white. It may be `image` itself."""
    given, turn = image, _TURNS.get(_orientation(image))
    image.load()
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bit_grey(image)
    alpha = None
    if image.has_transparency_data:
        with_alpha = "LA" if image.mode in ("L", "LA", "La") else "RGBA"
        image = image if image.mode == with_alpha else image.convert(with_alpha)
        alpha = image.getchannel("A")
    image = _in_srgb(image, profile)
    if alpha:
        image.paste("white", mask=alpha.point(range(255, -1, -1)))
    image = image if turn is None else image.transpose(turn)
    if image is not given:
        image.info = {}  # Nothing that reads the result may apply its orientation or profile again.
    return image


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        yield Image.open(BytesIO(data), formats=FORMATS)
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImage("it has too many pixels. Scale it down") from None
    except UnidentifiedImageError:
        raise BadImage(_why_unread(data)) from None
    except Exception as error:  # A decoder may raise any type, and may quote the file.
        is_short = "truncated" in str(error).lower()
        raise BadImage(f"its file is {'truncated' if is_short else 'broken'}") from None


def _why_unread(data: bytes) -> str:
    start = data[:1024]
    name = next((name for name, form in _SIGNATURES.items() if re.match(form, start, re.S)), None)
    if not data:
        return "it is empty"
    if name and name.upper() in FORMATS:
        return f"its {name} file is broken, or uses a feature that Pillow can't read"
    return f"it is {f'{name}, and ' * bool(name)}not {_LISTED}"


def _check_scans(data: bytes) -> None:
    """The count skips metadata and stops at the image's end, where a phone may append a video."""
    at = scans = 0
    for _ in range(_MOST_SEGMENTS):
        if not (found := _SEGMENT.search(data, at)) or found[1] == _END:
            return
        if (scans := scans + (found[1] == _SCAN)) > _MOST_SCANS:
            break
        at = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
    raise BadImage(f"it has over {_MOST_SCANS} scans or {_MOST_SEGMENTS} segments. Save it again")


def _has_more_frames(image: Image.Image) -> bool:
    """The further frames of a phone's JPEG (MPO) are previews, depth maps or another eye's view."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return True
    try:
        for frame in range(1, _MOST_THUMBNAILS):
            image.seek(frame)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1:  # 1 is a smaller copy.
                break
    except EOFError:
        image.seek(0)
        return False
    return True


def _orientation(image: Image.Image) -> int:
    """Like a viewer, this takes EXIF data that it can't read for none."""
    # Pillow turns a TIFF itself. A PNG's own `getexif` would decode the pixels.
    if image.format != "TIFF":
        with suppress(Exception):
            if (found := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _TURNS:
                return int(found)
    return 1


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        # Floats and 32-bit integers have no set range, so this takes the first usual one that fits.
        is_finite = np.isfinite(values)
        black = float(values.min(initial=0, where=is_finite))
        most = float(values.max(initial=1, where=is_finite))
        white = next((each for each in (1.0, 255.0, 65535.0) if most <= each * 1.05), most)
    grey = np.empty(values.shape, np.uint8)
    for top in range(0, len(grey), 256):
        rows = (values[top : top + 256] - np.float64(black)) * (255 / (white - black))
        grey[top : top + 256] = np.nan_to_num(rows).clip(0, 255).round()
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # 0 is white.
        grey = 255 - grey
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Like a viewer, this ignores a profile that is broken, or is for another kind of colour."""
    mode = {"1": "L", "LA": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    image = image if image.mode == mode else image.convert(mode)
    if profile:
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError, TypeError):
            source, srgb = (
                ImageCms.ImageCmsProfile(BytesIO(profile)),
                ImageCms.createProfile("sRGB"),
            )
            if "sRGB" not in ImageCms.getProfileDescription(source):
                image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
