"""Puts a conversation's images where its chat template can show them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.gateway.prepare.chat.abilities import IMAGE, Turn
from endstop.gateway.prepare.chat.pairing import paired
from endstop.gateway.protocol.image_parts import ImageFile
from endstop.gateway.protocol.messages import Message


def shown_images(messages: Sequence[Message]) -> list[ImageFile]:
    """The files in the prompt's order, which differs if tool results are out of order."""
    if not any(message.images for message in messages):
        return []
    return [file for message in paired(messages) for file in message.images]


def with_image_parts(turns: Sequence[Turn], stay_in_results: bool) -> Iterator[Turn]:
    """Gives each image as transformers' part, without its file, so that no template can see that.

    If a tool's result can't hold images, they follow the results in a user's turn, under labels.
    """
    moved = 0
    for is_result, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        following: list[dict[str, Any]] = []
        for turn in run:
            given = () if isinstance(turn["content"], str) else turn["content"]
            parts = [part if part["type"] == "text" else IMAGE for part in given]
            if IMAGE not in parts:
                yield turn
                continue
            if stay_in_results or not is_result:
                yield turn | {"content": parts}
                continue
            for at, part in enumerate(parts):
                if part is IMAGE:
                    parts[at] = {"type": "text", "text": f"[Image {(moved := moved + 1)}]"}
                    following += [parts[at], IMAGE]
            yield turn | {"content": "\n".join(part["text"] for part in parts)}
        if following:
            yield {"role": "user", "content": following}


def with_texts_joined(turn: Turn, between: str) -> Turn:
    """A Jinja template runs texts together, so the halves of a control token could meet."""
    if isinstance(parts := turn.get("content", ""), str):
        return turn
    joined: list[dict[str, Any]] = []
    for is_text, run in groupby(parts, lambda part: part["type"] == "text"):
        if not is_text:
            joined += run
        elif text := between.join(filter(None, (part["text"] for part in run))):
            joined.append({"type": "text", "text": text})
    return turn | {"content": joined}


def with_text_as_part(turn: Turn) -> Turn:
    is_text = isinstance(content := turn.get("content"), str)
    return turn | {"content": [{"type": "text", "text": content}]} if is_text else turn


def check_markers(found: int, files: Sequence[ImageFile]) -> None:
    if found != len(files):
        raise BadRequest(
            f"The chat template marks {found} images, but the messages have {len(files)}. "
            "It may not show an image in that place.",
            "messages",
        )
