"""From a chat completion or its chunks to a response, or to its events in OpenAI's order."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from endstop.gateway.generate.replies import Reply
from endstop.gateway.responses.bodies import ResponsesBody, ToolSpec
from endstop.gateway.responses.toolbox import Toolbox

Json = dict[str, Any]

# For each type of item: its id's prefix, and what its events are called.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}
_INDEX_DIGITS = 4
_BEFORE_INPUT = re.compile(r'[^:]*:\s*"')
# The escape of a high surrogate is whole only with the one after it.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+'
)


def response_of(item_id: str) -> str:
    """An item's id holds that of its response, so a reference needs no index."""
    return f"resp_{item_id.rpartition('_')[2][:-_INDEX_DIGITS]}"


class _CustomInput:
    """Reads the one string in a custom tool's arguments, as they arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._begun = False

    def __call__(self, arguments: str) -> str:
        self._unread += arguments
        if not self._begun and (start := _BEFORE_INPUT.match(self._unread)):
            self._unread, self._begun = self._unread[start.end() :], True
        if not (self._begun and (whole := _WHOLE_CHARACTERS.match(self._unread))):
            return ""
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"'))


class Response:
    def __init__(
        self,
        body: ResponsesBody,
        reply: Reply,
        toolbox: Toolbox,
        keep: Callable[[Json], Awaitable[bool]] | None,
    ) -> None:
        """`keep` stores the finished response, and says whether it could."""
        self.reply = reply
        self._toolbox = toolbox
        self._keep = keep
        self._read_input: Callable[[str], str] = str
        sampling = reply.requests[0].sampling
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        echoed |= {"previous_response_id", "truncation"}
        self._fields: Json = {
            "id": f"resp_{reply.id.rpartition('-')[2]}",
            "object": "response",
            "created_at": reply.created,
            "model": reply.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **body.model_dump(include=echoed),
            **body.model_dump(include={"text", "reasoning"}, by_alias=True, exclude_none=True),
            "store": keep is not None,
            "tools": [_echoed(tool) for tool in body.tools if not tool.is_hosted],
            "tool_choice": body.model_dump(include={"tool_choice"}, exclude_unset=True).get(
                "tool_choice", "auto"
            ),
        }
        self._output: list[Json] = []
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []

    async def whole(self) -> Json:
        choice: Any = (await self.reply.whole())["choices"][0]
        # Making the events is what builds the response, so make them and discard them.
        for _ in (*self._read(choice["message"], choice["logprobs"]), *self._finish(choice)):
            pass
        return await self._kept()

    async def events(self, chunks: AsyncIterator[Any]) -> AsyncGenerator[Json, None]:
        yield {"type": "response.created", "response": self._snapshot()}
        yield {"type": "response.in_progress", "response": self._snapshot()}
        async for chunk in chunks:
            [choice] = chunk["choices"]
            for event in self._read(choice["delta"], choice["logprobs"]):
                yield event
        for event in self._finish(choice):
            yield event
        yield {"type": f"response.{self._fields['status']}", "response": await self._kept()}

    async def _kept(self) -> Json:
        """It is stored before the caller has it, so that the next request can refer to it."""
        if self._keep and not await self._keep(self._snapshot()):
            self._fields["store"] = False
        return self._snapshot()

    def _snapshot(self) -> Json:
        return self._fields | {"output": list(self._output)}

    def _read(self, delta: Json, logprobs: Json | None) -> Iterator[Json]:
        """A whole message reads as one large delta."""
        if text := delta.get("reasoning"):
            yield from self._continue("reasoning", summary=[], content=[])
            yield self._add(text)
        if text := delta.get("content"):
            yield from self._continue("message", role="assistant", content=[])
            scores = logprobs["content"] if logprobs else []
            self._logprobs += scores
            yield self._add(text) | {"logprobs": scores}
        for call in delta.get("tool_calls", ()):
            function = call["function"]
            if "id" in call:
                tool = self._toolbox.offered[function["name"]]
                fields = {"call_id": call["id"], **tool.naming}
                if tool.spec.type == "custom":
                    yield from self._begin("custom_tool_call", **fields, input="")
                else:
                    yield from self._begin("function_call", **fields, arguments="")
                self._read_input = _CustomInput() if tool.spec.type == "custom" else str
            if text := self._read_input(function["arguments"]):
                yield self._add(text)

    def _finish(self, choice: Json) -> Iterator[Json]:
        cut_off = choice["finish_reason"] == "length"
        if not cut_off and (self._open is None or self._open["type"] == "reasoning"):
            yield from self._begin("message", role="assistant", content=[])
        status = "incomplete" if cut_off else "completed"
        yield from self._close(status)
        usage = self.reply.usage.totals()
        self._fields |= {
            name: choice[name] for name in ("closed_fields", "fields") if name in choice
        }
        self._fields |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        }

    def _continue(self, kind: str, **fields: Any) -> Iterator[Json]:
        if self._open is None or self._open["type"] != kind:
            yield from self._begin(kind, **fields)

    def _begin(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        item_id = self._fields["id"].replace("resp", _KINDS[kind][0])
        item_id += f"{len(self._output):0{_INDEX_DIGITS}x}"
        self._open = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        yield self._about_item("added", self._open)
        if "content" in fields:
            yield self._event("content_part.added", part=self._part(""))

    def _add(self, text: str) -> Json:
        self._pieces.append(text)
        return self._event(f"{self._stem}.delta", delta=text)

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._open) is None:
            return
        text = "".join(self._pieces)
        if "content" in item:
            part = self._part(text)
            scores = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
            yield self._event(f"{self._stem}.done", text=text, **scores)
            yield self._event("content_part.done", part=part)
            item = item | {"status": status, "content": [part]}
        else:
            # Only a call whose arguments are whole gets this far.
            field = "input" if "input" in item else "arguments"
            yield self._event(f"{self._stem}.done", name=item["name"], **{field: text})
            item = item | {"status": status, field: text}
        yield self._about_item("done", item)
        self._output.append(item)
        self._open, self._pieces, self._logprobs = None, [], []

    @property
    def _stem(self) -> str:
        assert self._open
        return _KINDS[self._open["type"]][1]

    def _part(self, text: str) -> Json:
        part: Json = {"type": self._stem, "text": text}
        if self._stem == "output_text":
            part |= {"annotations": [], "logprobs": list(self._logprobs)}
        return part

    def _about_item(self, verb: str, item: Json) -> Json:
        kind = f"response.output_item.{verb}"
        return {"type": kind, "output_index": len(self._output), "item": item}

    def _event(self, name: str, /, **fields: Any) -> Json:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self._output)}
        if "content" in self._open:
            place["content_index"] = 0
        return {"type": f"response.{name}", **place, **fields}


def _echoed(tool: ToolSpec) -> Json:
    """With the fields that OpenAI's clients need of each type."""
    needed = {"description", "parameters"} if tool.type == "function" else {"description"}
    return tool.model_dump(include=needed) | tool.model_dump(exclude_unset=True)
