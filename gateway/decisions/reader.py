"""Reads a decision's input as a conversation, which ends with the user's turn to ask in."""

from endstop.contract.errors import BadRequest
from endstop.gateway.decisions.bodies import EvidenceItem, text_of
from endstop.gateway.decisions.wording import about_text
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.parsing import parse_body
from endstop.gateway.protocol.request_bodies import ChatBody
from endstop.gateway.responses.bodies import Item
from endstop.gateway.responses.reader import chat_messages

Conversation = tuple[list[Message], str]
"""The messages before the last turn, and that turn's text up to the question."""


def conversation_of(items: list[EvidenceItem]) -> Conversation:
    """One text shares its turn with the question. A conversation keeps its own turns."""
    _check_calls(items)
    given = chat_messages("", list(map(_as_item, items)))
    *before, last = messages = parse_body(ChatBody, {"messages": given}).messages
    if last.role == "user" and all(each.role in ("system", "developer") for each in before):
        return before, about_text(last.text)
    return messages, ""


def _check_calls(items: list[EvidenceItem]) -> None:
    calls = set[tuple[str, str | None]]()
    for index, item in enumerate(items):
        kind = item.type.removesuffix("_output")
        if kind == item.type:
            calls.add((kind, item.call_id))
        elif (kind, item.call_id) not in calls:
            param = f"input[{index}].call_id"
            raise BadRequest(f"{param} is not that of an earlier {kind}.", param)


def _as_item(item: EvidenceItem) -> Item:
    parts = {"content": item.content, "output": item.output}
    texts = {name: text_of(given) for name, given in parts.items() if given is not None}
    return Item.model_validate(item.model_dump(exclude=set(parts)) | texts)
