"""From an image's file to the RGB pixels that a person would see."""

from io import BytesIO

from PIL import Image


def decode(data: bytes) -> Image.Image:
    return Image.open(BytesIO(data)).convert("RGB")
