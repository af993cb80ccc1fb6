"""What `truncation: "auto"` drops from a conversation that is too long."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from endstop.gateway.protocol.messages import MAX_MESSAGES
from endstop.gateway.protocol.request_bodies import ChatBody
from endstop.gateway.responses.bodies import Item


def oldest_part(roles: Sequence[str]) -> slice | None:
    """The slice to drop: the oldest quarter of the exchanges, but not the instructions.

    An agent's run is one exchange. If only one is left, its oldest steps go and its task stays.
    A step is the assistant's turn with the results of its calls.
    """
    starts = [index for index, role in enumerate(roles) if role == "user"]
    if len(starts) < 2:
        pairs = enumerate(pairwise(["", *roles]))
        steps = (index for index, (before, role) in pairs if before != role == "assistant")
        starts = [index for index in steps if not starts or index > starts[0]]
    return slice(starts[0], starts[max(len(starts) // 4, 1)]) if starts[1:] else None


def shortened(chat: ChatBody) -> ChatBody | None:
    """The chat without its oldest part, or None if no part of it may be dropped."""
    messages = chat.messages
    if not (oldest := oldest_part([each.role for each in messages])):
        return None
    return chat.model_copy(update={"messages": messages[: oldest.start] + messages[oldest.stop :]})


def within_count(items: list[Item]) -> list[Item]:
    """Drops the oldest items until they fit in a chat's messages, beside the instructions."""
    kept = list(items)
    while len(kept) >= MAX_MESSAGES and (part := oldest_part([item.speaker for item in kept])):
        del kept[part]
    return kept


def within_bytes(items: list[Item], most: int | None) -> list[dict[str, Any]]:
    """The items to store. Without a bound, a chain would grow until it couldn't be stored."""
    kept = [item.model_dump(exclude_unset=True) for item in items]
    if most is None:
        return kept
    sizes = [len(json.dumps(each, ensure_ascii=False).encode()) for each in kept]
    roles = [item.speaker for item in items]
    while sum(sizes) > most and (part := oldest_part(roles)):
        del kept[part], sizes[part], roles[part]
    return kept
