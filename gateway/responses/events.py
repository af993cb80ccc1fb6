"""A response's events, in OpenAI's order: as its items are written, or again from a stored one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from endstop.gateway.protocol.reply_bodies import Json

# For each type of item that is streamed: the name of its events, and the field that they fill.
_STREAMED = {
    "reasoning": ("reasoning_text", "content"),
    "message": ("output_text", "content"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
IN_PROGRESS: Json = {
    "status": "in_progress",
    "error": None,
    "incomplete_details": None,
    "usage": None,
    "output": [],
}
_REPORTS = ("closed_fields", "fields", "redraws")
"""The fields that only a finished response can have."""


class OutputItems:
    """Builds a response's items. Each method returns the events for its step."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self.open: Json | None = None
        self._stem = self._field = ""
        """The open item's row of `_STREAMED`."""
        self._pieces: list[str] = []
        self._logprobs: list[object] = []
        self._deltas: list[list[tuple[int, int]]] = []

    def begin(self, item: Json) -> Iterator[Json]:
        self._stem, self._field = _STREAMED[item["type"]]
        has_parts = self._field == "content"
        self.open = item | {"status": "in_progress", self._field: [] if has_parts else ""}
        self._deltas.append([])
        yield self._about_item("added", self.open)
        if has_parts:
            yield self._event("content_part.added", part=self._part(""))

    def add(self, text: str, logprobs: Sequence[object] = ()) -> Json:
        self._pieces.append(text)
        self._logprobs += logprobs
        self._deltas[-1].append((len(text), len(logprobs)))
        scores = {"logprobs": list(logprobs)} if self._stem == "output_text" else {}
        return self._event(f"{self._stem}.delta", delta=text, **scores)

    def close(self, status: str) -> Iterator[Json]:
        if self.open is None:
            return
        item: Json = self._so_far() | {"status": status}
        if "content" in item:
            [part] = item["content"]
            scores = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield self._event(f"{self._stem}.done", text=part["text"], **scores)
            yield self._event("content_part.done", part=part)
        else:
            # Only a call whose arguments are whole gets this far.
            written = {self._field: item[self._field]}
            yield self._event(f"{self._stem}.done", name=item["name"], **written)
        yield self._about_item("done", item)
        self.items.append(item)
        self.open, self._pieces, self._logprobs = None, [], []

    def whole(self, item: Json) -> Iterator[Json]:
        """Adds a built-in tool's call, which is sent whole."""
        self._deltas.append([])
        added = item | {"status": "in_progress"}
        commands = item["action"]["commands"] if item["type"] == "shell_call" else ()
        if commands:
            added["action"] = item["action"] | {"commands": []}
        yield self._about_item("added", added)
        for index, command in enumerate(commands):
            place = {"output_index": len(self.items), "command_index": index}
            yield {"type": "response.shell_call_command.added", **place, "command": ""}
            yield {"type": "response.shell_call_command.delta", **place, "delta": command}
            yield {"type": "response.shell_call_command.done", **place, "command": command}
        yield self._about_item("done", item)
        self.items.append(item)

    def record(self) -> Json:
        """What `replayed` needs to give the same events, with the same numbers.

        `deltas` has, for each item, the numbers of characters and of logprobs in each delta.
        """
        return {"deltas": self._deltas, **({"open": self._so_far()} if self.open else {})}

    def _so_far(self) -> Json:
        assert self.open
        text = "".join(self._pieces)
        return self.open | {self._field: [self._part(text)] if self._field == "content" else text}

    def _part(self, text: str) -> Json:
        part: Json = {"type": self._stem, "text": text}
        if self._stem == "output_text":
            part |= {"annotations": [], "logprobs": list(self._logprobs)}
        return part

    def _about_item(self, verb: str, item: Json) -> Json:
        kind = f"response.output_item.{verb}"
        return {"type": kind, "output_index": len(self.items), "item": item}

    def _event(self, name: str, /, **fields: Any) -> Json:
        assert self.open
        place = {"item_id": self.open["id"], "output_index": len(self.items)}
        if "content" in self.open:
            place["content_index"] = 0
        return {"type": f"response.{name}", **place, **fields}


def numbered(events: Iterable[Json], numbers: Iterator[int]) -> Iterator[Json]:
    return (event | {"sequence_number": next(numbers)} for event in events)


def first_events(response: Json) -> list[Json]:
    begun = {name: value for name, value in response.items() if name not in _REPORTS} | IN_PROGRESS
    return [{"type": f"response.{step}", "response": begun} for step in ("created", "in_progress")]


def last_events(response: Json, error: Json | None = None) -> list[Json]:
    # OpenAI's event has the fields at the top, but its SDK raises only for nested ones.
    failure = [{**error, "error": error, "type": "error"}] if error else []
    return [*failure, {"type": f"response.{response['status']}", "response": response}]


def replayed(response: Json, stream: Json) -> Iterator[Json]:
    """A stored response's events. If `stream` is empty, each item's text is one delta."""
    yield from first_events(response)
    output, unfinished = OutputItems(), stream.get("open")
    for index, item in enumerate([*response["output"], *filter(None, [unfinished])]):
        if item["type"] not in _STREAMED:
            yield from output.whole(item)
            continue
        yield from output.begin(item)
        filled = item[_STREAMED[item["type"]][1]]
        part: Json = {"text": filled} if isinstance(filled, str) else filled[0]
        text, logprobs, start, scored = part["text"], part.get("logprobs", ()), 0, 0
        at_once = [(len(text), len(logprobs))] if text else []
        for characters, scores in stream["deltas"][index] if stream else at_once:
            yield output.add(text[start : start + characters], logprobs[scored : scored + scores])
            start, scored = start + characters, scored + scores
        if item is not unfinished:
            yield from output.close(item["status"])
    yield from last_events(response, stream.get("error"))
