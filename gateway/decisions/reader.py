"""Reads a decision's input as a conversation, which ends with the user's turn to ask in."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from endstop.contract.errors import BadRequest
from endstop.gateway.decisions.bodies import EvidenceItem, EvidencePart, text_of
from endstop.gateway.decisions.wording import about_text
from endstop.gateway.protocol.messages import Message, TextPart, name_images
from endstop.gateway.protocol.parsing import parse_body
from endstop.gateway.protocol.request_bodies import ChatBody
from endstop.gateway.responses.bodies import Item
from endstop.gateway.responses.reader import chat_messages


class Conversation(NamedTuple):
    before: list[Message]
    """The messages before the last turn."""
    start: str
    """That turn's text, from its last image up to the question."""
    pictured: Message | None = None
    """That turn as far as its last image, if it has one."""

    def asking(self, question: str) -> list[Message]:
        last = Message.model_validate({"role": "user", "content": self.start + question})
        if self.pictured:
            last = last.model_copy(update={"content": self.pictured.content + last.content})
        return [*self.before, last]

    @property
    def with_images(self) -> list[Message]:
        """The messages that may hold an image."""
        return [*self.before, self.pictured] if self.pictured else self.before


def conversation_of(items: list[EvidenceItem]) -> Conversation:
    """One message shares its turn with the question. A conversation keeps its own turns."""
    _check_calls(items)
    given = chat_messages("", list(map(_as_item, items)))
    *before, last = messages = parse_body(ChatBody, {"messages": given}).messages
    name_images(messages, _image_params(items))
    if last.role != "user" or any(each.role not in ("system", "developer") for each in before):
        return Conversation(messages, "")
    if isinstance(last.shown, str):
        return Conversation(before, about_text(last.text))
    parts = [
        TextPart(type="text", text=about_text(part["text"])) if part["type"] == "text" else part
        for part in last.content
    ]
    start = end["text"] if (end := parts[-1])["type"] == "text" else ""
    pictured = last.model_copy(update={"content": parts[:-1] if start else parts})
    return Conversation(before, start, pictured)


def _check_calls(items: list[EvidenceItem]) -> None:
    calls = set[tuple[str, str | None]]()
    for index, item in enumerate(items):
        kind = item.type.removesuffix("_output")
        if kind == item.type:
            calls.add((kind, item.call_id))
        elif (kind, item.call_id) not in calls:
            param = f"input[{index}].call_id"
            raise BadRequest(f"{param} is not that of an earlier {kind}.", param)


def _image_params(items: list[EvidenceItem]) -> Iterator[str]:
    for index, item in enumerate(items):
        name = "content" if item.type == "message" else "output"
        for at, part in enumerate(() if item.type.endswith("_call") else getattr(item, name)):
            if part.is_image:
                yield f"input[{index}].{name}[{at}]"


def _as_item(item: EvidenceItem) -> Item:
    parts = {"content": item.content, "output": item.output}
    shown = {
        name: list(_as_parts(given)) or "" for name, given in parts.items() if given is not None
    }
    return Item.model_validate(item.model_dump(exclude=set(parts)) | shown)


def _as_parts(parts: list[EvidencePart]) -> Iterator[dict[str, Any]]:
    """The texts between two images become one."""
    for is_image, run in groupby(parts, lambda part: part.is_image):
        if is_image:
            yield from ({"type": "input_image", "image_url": part.image_url} for part in run)
        else:
            yield {"type": "input_text", "text": text_of(list(run))}
