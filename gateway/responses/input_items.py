"""Lists a stored response's input, a page at a time, in the shapes of OpenAI's returned items.

An item is stored as its caller wrote it, so ids and the other required fields are added here.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.gateway.protocol.reply_bodies import Json
from endstop.gateway.responses.bodies import MEDIA_FIELDS, NEEDED_FIELDS

IMAGE_URLS, LOGPROBS = "message.input_image.image_url", "message.output_text.logprobs"

_ID_PREFIXES = {
    "message": "msg",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "reasoning": "rs",
    "additional_tools": "at",
}
_MADE_ID = re.compile(r"[a-z]+_[0-9a-f]{32}in[0-9]+")
_LONGEST_ID = 256
"""A longer id is replaced, since a client sends it back in a URL."""
_THOUGHTS = ("thinking", "reasoning_text", "summary_text")


@dataclass(frozen=True)
class PageQuery:
    limit: int
    ascending: bool
    after: str | None
    include: Sequence[str]

    @classmethod
    def read(cls, query: Mapping[str, list[str]]) -> "PageQuery":
        limit, order = query.get("limit", ["20"])[-1], query.get("order", ["desc"])[-1]
        if not re.fullmatch("100|[1-9][0-9]?", limit):
            raise BadRequest("limit must be a whole number from 1 to 100.", "limit")
        if order not in ("asc", "desc"):
            raise BadRequest("order must be asc or desc.", "order")
        after = query["after"][-1] if "after" in query else None
        include = [*query.get("include", ()), *query.get("include[]", ())]
        return cls(int(limit), order == "asc", after, include)


def with_ids(stored: list[Json], response_id: str) -> list[Json]:
    """Gives each item with no id the one that it is listed under, to keep in later responses."""
    return [
        item | {"id": _made_id(_kind(item), response_id, index)}
        if "id" not in item and _kind(item) in NEEDED_FIELDS
        else item
        for index, item in enumerate(stored)
    ]


def is_made_id(item_id: str) -> bool:
    return bool(_MADE_ID.fullmatch(item_id))


def page_of(stored: list[Json], response_id: str, query: PageQuery) -> Json:
    items = list(_listed(stored, response_id))[:: 1 if query.ascending else -1]
    ids, start = [item["id"] for item in items], 0
    if query.after is not None:
        if query.after not in ids:
            raise BadRequest(f"This response's input has no item {query.after[:100]!r}.", "after")
        start = ids.index(query.after) + 1
    end = start + query.limit
    data = [_returned(item, IMAGE_URLS in query.include) for item in items[start:end]]
    return {
        "object": "list",
        "data": data,
        # OpenAI's type has no null here, even for an empty page.
        "first_id": data[0]["id"] if data else "",
        "last_id": data[-1]["id"] if data else "",
        "has_more": end < len(items),
    }


def add_logprobs(message: Json, original: Json) -> None:
    """Copies logprobs from the output item that `message` repeats, unless its text was edited."""
    for part, written in zip(message["content"], original.get("content", ()), strict=False):
        if part.get("text") == written["text"] and "logprobs" in written:
            part["logprobs"] = written["logprobs"]


def _kind(item: Json) -> str:
    return str(item.get("type", "message"))


def _made_id(kind: str, response_id: str, index: int) -> str:
    return f"{_ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}in{index}"


def _listed(stored: list[Json], response_id: str) -> Iterator[Json]:
    """The items that the model was given, each with an id that no other has."""
    taken = set[str]()
    for index, item in enumerate(stored):
        if (kind := _kind(item)) not in NEEDED_FIELDS:
            continue  # Only the type of a hosted tool's item is stored.
        parts = item["content"] if kind == "message" and item["role"] == "assistant" else ()
        if thoughts := [part for part in parts if part["type"] in _THOUGHTS]:
            # OpenAI's messages can't hold reasoning, so it becomes an item of its own.
            item_id = _made_id("reasoning", response_id, index)
            yield {"id": item_id, "type": "reasoning", "content": thoughts}
            item = item | {"content": [part for part in parts if part["type"] not in _THOUGHTS]}
        item_id = item.get("id", "")
        if item_id in taken or not 0 < len(item_id) <= _LONGEST_ID:
            item_id = _made_id(kind, response_id, index)
        taken.add(item_id)
        yield item | {"id": item_id, "type": kind}


def _returned(item: Json, with_urls: bool) -> Json:
    def inputs(parts: list[Json]) -> list[Json]:
        return [_input_part(part, with_urls) for part in parts]

    fields: dict[str, Any] = {}
    match item["type"]:
        case "message" if item["role"] == "assistant":
            fields["content"] = list(map(_output_part, item["content"]))
        case "message":
            fields["content"] = inputs(item["content"])
        case "reasoning":
            for name, kind in (("summary", "summary_text"), ("content", "reasoning_text")):
                fields[name] = [{"type": kind, "text": _text(part)} for part in item.get(name, ())]
        case "function_call_output" | "custom_tool_call_output":
            parts = inputs(item["output"])
            is_text = [part["type"] for part in parts] == ["input_text"]
            fields["output"] = parts[0]["text"] if is_text else parts
        case "additional_tools":
            return {"role": "developer"} | item | {"tools": list(map(_tool, item["tools"]))}
    return item | fields | {"status": "completed"}


def _input_part(part: Json, with_urls: bool) -> Json:
    if part["type"] not in MEDIA_FIELDS:
        return {"type": "input_text", "text": _text(part)}
    if part["type"] == "input_image":
        return {"detail": "auto"} | part | ({} if with_urls else {"image_url": None})
    return part


def _output_part(part: Json) -> Json:
    if part["type"] == "refusal":
        return {"type": "refusal", "refusal": _text(part)}
    return {"type": "output_text", "text": _text(part), "annotations": []}


def _text(part: Json) -> str:
    return str(part.get("text") or part.get("refusal") or part.get("thinking", ""))


def _tool(tool: Json) -> Json:
    return {"description": "", "tools": []} | tool if tool["type"] == "namespace" else tool
