"""Finds each image's placeholders among a prompt's tokens."""

from collections.abc import Sequence

from endstop.contract.errors import BadRequest
from endstop.contract.request import PromptImage
from endstop.gateway.protocol.image_parts import ImageFile

_FRAME = 2
"""No family has more control tokens than this before an image's placeholders, or after them."""


def place_images(
    prompt: Sequence[int], token: int, files: Sequence[ImageFile], cut_at: int | None = None
) -> tuple[PromptImage, ...]:
    """`files` are in the prompt's order. If the prompt was truncated, `cut_at` says where."""
    places = [at for at, each in enumerate(prompt) if each == token]
    is_whole = len(places) == sum(file.placeholders for file in files)
    if cut_at is not None and not (
        is_whole and min(abs(cut_at - places[0]), abs(cut_at - places[-1] - 1)) >= _FRAME
    ):
        raise BadRequest(
            "truncate_prompt_tokens would cut or drop an image. Raise it, or send fewer images.",
            "truncate_prompt_tokens",
        )
    if not is_whole:
        raise BadRequest("The prompt doesn't have the placeholders of its images.", "messages")
    images, first = [], 0
    for file in files:
        last = first + file.placeholders - 1
        images.append(PromptImage(file.data, file.digest, places[first], places[last] + 1))
        first = last + 1
    return tuple(images)
