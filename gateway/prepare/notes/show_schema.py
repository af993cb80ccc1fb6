"""`show_schema`: adds notes on the schema to a chat, where they cost the prefix cache least."""

import json
from itertools import chain

from endstop.contract.constraint import JsonSchema
from endstop.gateway.prepare.constraints import RequestedConstraint
from endstop.gateway.prepare.notes.dates import date_note
from endstop.gateway.prepare.notes.fields import fields_of
from endstop.gateway.protocol.messages import Message, TextPart
from endstop.gateway.protocol.request_bodies import ChatBody

_HEADING = "The fields of the JSON:"
_WHOLE_HEADING = "Reply in JSON that follows this JSON Schema:"
_MOST_NOTES = 8000
"""The most characters of notes. The longest notes are left out first."""
_SHORT_CHAT, _SHORT_CHAT_IN_NOTES = 1000, 8
"""A chat is short if it has up to this many characters, or this many times its notes' length."""
_SEARCHED = 200_000
"""The characters of a chat that are searched for dates, and for what the notes would repeat."""
_SYSTEM = ("system", "developer")


def with_schema_shown(body: ChatBody, requested: RequestedConstraint | None) -> ChatBody:
    """Returns `body` itself if nothing is added. A tool's schema is in the prompt anyway."""
    mode = body.structured_outputs.show_schema
    if not (requested and mode):
        return body
    tools, messages = requested.tools, body.messages
    answer = tools.answer if tools else requested.constraint.shape
    schema = answer.text if isinstance(answer, JsonSchema) else None
    # A continued message has to end as the caller left it.
    closed = len(messages) - body.continue_final_message
    if mode == "auto":
        called = [tools.schema(name).text for name in tools.schemas] if tools else []
        messages = _with_notes(messages[:closed], schema, called) + messages[closed:]
    elif schema:
        spaced = json.dumps(json.loads(schema), ensure_ascii=False)
        whole, users = f"{_WHOLE_HEADING}\n{spaced}", _users(messages[:closed])
        if users and _has_images(messages):
            messages = list(messages)
            messages[users[-1]] = _extended(messages[users[-1]], whole)
        else:
            messages = _in_system(messages, whole)
    return body if messages == body.messages else body.model_copy(update={"messages": messages})


def _with_notes(messages: list[Message], schema: str | None, called: list[str]) -> list[Message]:
    fields = fields_of(schema) if schema else ()
    has_system = bool(messages) and messages[0].role in _SYSTEM
    instructions = messages[0].text[:_SEARCHED] if has_system else ""
    known = " ".join(instructions.split())
    notes = _listed([each.note(known) for each in fields])
    # Notes in the system message are cached across requests, but another schema then misses the
    # cache for all that follows. So a long chat, or one with an image, gets its notes at the end.
    noted = list(messages)
    users = _users(messages)
    length = sum(len(each.text) for each in messages[has_system:])
    is_long = length > max(_SHORT_CHAT, _SHORT_CHAT_IN_NOTES * len(notes))
    at_end = bool(users) and (is_long or _has_images(messages))
    if notes and at_end:
        noted[users[-1]] = _extended(noted[users[-1]], notes)
    if any(each.date_form for each in chain(fields, *map(fields_of, called))):
        # Small models heed a date's form only just before they answer.
        forms, room = _listed([each.date_form for each in fields]), _SEARCHED
        for at in users:
            text = messages[at].text
            dates = date_note(text, instructions) if (room := room - len(text)) >= 0 else ""
            for note in filter(None, (forms, dates) if dates or at == users[-1] else ()):
                noted[at] = _extended(noted[at], note)
    return _in_system(noted, notes) if notes and messages and not at_end else noted


def _users(messages: list[Message]) -> list[int]:
    return [at for at, each in enumerate(messages) if each.role == "user"]


def _has_images(messages: list[Message]) -> bool:
    return any(each.images for each in messages)


def _listed(notes: list[str]) -> str:
    room, kept = _MOST_NOTES, set[str]()
    for note in sorted(filter(None, notes), key=len):
        if (room := room - len(note) - 1) >= 0:
            kept.add(note)
    return "\n".join([_HEADING, *(note for note in notes if note in kept)]) if kept else ""


def _in_system(messages: list[Message], text: str) -> list[Message]:
    if messages[0].role in _SYSTEM:
        return [_extended(messages[0], text), *messages[1:]]
    return [Message(role="system", content=[TextPart(type="text", text=text)]), *messages]


def _extended(message: Message, text: str) -> Message:
    """Parts are joined with a line break, so this leaves a blank line before the text."""
    part = TextPart(type="text", text="\n" + text)
    return message.model_copy(update={"content": [*message.content, part]})
