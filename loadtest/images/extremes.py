"""The hardest requests with images, at the default limits. A text model refuses each of them."""

from collections.abc import Callable
from math import isqrt
from random import Random
from typing import Any

from endstop.gateway.options import GatewayOptions
from endstop.images.families import VISION_FAMILIES
from loadtest.images.files import blank, bomb, cut_short, many_chunks, many_scans, noise, picture
from loadtest.images.receipts import image_part
from loadtest.workloads import Body

Recipes = dict[str, Callable[[], Body]]

_PIXELS, _IMAGES = GatewayOptions.max_image_pixels, GatewayOptions.max_images
_LARGEST = (isqrt(_PIXELS), isqrt(_PIXELS))
_FILE_BYTES = (GatewayOptions.max_body_bytes - 20_000) * 3 // 4
"""The largest file that fits a body as base64, with room to spare for its headers."""
_PHOTO = (4000, 3000)


def _chat(*images: bytes, text: str = "What is this?", **fields: Any) -> Body:
    content = [*map(image_part, images), {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 16} | fields


def single_chats(random: Random) -> Recipes:
    def tiny(count: int) -> Body:
        return _chat(*(noise(random, (2, 2)) for _ in range(count)))

    markers = "".join(sorted({each.marker + each.token for each in VISION_FAMILIES.values()}))
    return {
        "An image of the most pixels": lambda: _chat(picture(random, _LARGEST)),
        "An image of one pixel more": lambda: _chat(blank((_PIXELS + 1, 1), "1")),
        "An image of one row more": lambda: _chat(blank((_LARGEST[0], _LARGEST[1] + 1), "1")),
        "An image of 900 million pixels": lambda: _chat(bomb(30_000)),
        "An image that fills the body": lambda: _chat(
            noise(random, (1400, _FILE_BYTES // (3 * 1400)))
        ),
        "The most images": lambda: tiny(_IMAGES),
        "One image more": lambda: tiny(_IMAGES + 1),
        "30,000 tiny images": lambda: _chat(*[blank((1, 1), "1")] * 30_000),
        "100 tiny images": lambda: tiny(100),
        "6 images of 12 million pixels": lambda: _chat(
            *(picture(random, _PHOTO) for _ in range(6))
        ),
        "An image 1 pixel wide": lambda: _chat(blank((1, _PIXELS), "1")),
        "An image 1 pixel high": lambda: _chat(blank((_PIXELS, 1), "1")),
        "An image of 1 by 150": lambda: _chat(noise(random, (1, 150))),
        "A truncated image": lambda: _chat(cut_short(picture(random, _LARGEST))),
        "A progressive image": lambda: _chat(blank(_LARGEST, "RGB", "JPEG", progressive=True)),
        "An image of 2,000 scans": lambda: _chat(many_scans(_PHOTO, 2000)),
        "An image of 500,000 chunks": lambda: _chat(many_chunks(500_000)),
        "A 16-bit image": lambda: _chat(blank(_LARGEST, "I;16", compress_level=1)),
        "A CMYK image": lambda: _chat(blank(_LARGEST, "CMYK", "JPEG")),
        "A transparent image": lambda: _chat(blank(_LARGEST, "RGBA", compress_level=1)),
        "An image and 64 beams": lambda: _chat(
            picture(random, (640, 480)), n=64, use_beam_search=True
        ),
        "An image, and placeholders as text": lambda: _chat(
            picture(random, (640, 480)), text=markers * 10
        ),
        "An image, and 8 MB of placeholders": lambda: _chat(
            picture(random, (640, 480)), text=markers * (7_600_000 // len(markers))
        ),
    }


def crowd(random: Random, count: int) -> list[Body]:
    """Chats to send at once, each with an image of its own."""
    return [_chat(picture(random, (1600, 1200))) for _ in range(count)]
