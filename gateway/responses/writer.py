"""From a chat completion or its chunks to a response, or to its events in OpenAI's order."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from endstop.contract.errors import BadRequest, EndstopError, Overloaded
from endstop.gateway.generate.replies import Reply
from endstop.gateway.responses.bodies import ResponsesBody, ToolSpec
from endstop.gateway.responses.client_tools import CLIENT_TOOLS
from endstop.gateway.responses.events import (
    IN_PROGRESS,
    REPORTS,
    Json,
    OutputItems,
    first_events,
    last_events,
)
from endstop.gateway.responses.toolbox import OfferedTool, Toolbox

Keep = Callable[[Json, Json | None], Awaitable[bool]]
"""Stores a response, with the record of its stream if it had one, and says whether it could."""

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    **{f"{name}_call": tool.id_prefix for name, tool in CLIENT_TOOLS.items()},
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


class _BuiltInCall(NamedTuple):
    """A call whose arguments are still arriving. Its item needs them all."""

    tool: str
    call_id: str
    pieces: list[str]


class Response:
    def __init__(
        self,
        body: ResponsesBody,
        reply: Reply,
        toolbox: Toolbox,
        keep: Keep | None,
        places: Sequence[int | None],
    ) -> None:
        """`places` has each chat message's index in `input`, or None if it isn't from there."""
        self.reply = reply
        self._toolbox = toolbox
        self._keep = keep
        self._places = places
        self._read_input: Callable[[str], str] = str
        sampling = reply.requests[0].sampling
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        echoed |= {"previous_response_id", "truncation"}
        self._fields: Json = {
            "id": f"resp_{reply.id.rpartition('-')[2]}",
            "object": "response",
            "created_at": reply.created,
            "model": reply.model,
            **IN_PROGRESS,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **body.model_dump(include=echoed),
            **body.model_dump(include={"text", "reasoning"}, by_alias=True, exclude_none=True),
            "store": keep is not None,
            "tools": [_echoed(tool) for tool in body.tools if not tool.is_hosted],
            "tool_choice": _echoed_choice(body),
        }
        self._output = OutputItems()
        self._built_in: _BuiltInCall | None = None

    @property
    def held(self) -> bool:
        """Whether its stream may be silent for long: a built-in tool's call is sent whole."""
        return self.reply.held or self._toolbox.has_built_in

    async def whole(self) -> Json:
        choice: Any = (await self.reply.whole())["choices"][0]
        # Making the events is what builds the response, so make them and discard them.
        for _ in chain(self._read(choice["message"], choice["logprobs"]), self._finish(choice)):
            pass
        return await self._kept(None)

    async def events(self, chunks: AsyncIterator[Any]) -> AsyncGenerator[Json, None]:
        for event in first_events(self._fields):
            yield event
        async for chunk in chunks:
            [choice] = chunk["choices"]
            for event in self._read(choice["delta"], choice["logprobs"]):
                yield event
        for event in self._finish(choice):
            yield event
        for event in last_events(await self._kept(self._output.record())):
            yield event

    async def failure(self, error: EndstopError) -> list[Json]:
        """The last events of a stream that has failed. Its output has only the finished items."""
        # OpenAI's clients know a fixed set of codes here, so ours is in the `error` event alone.
        code = "invalid_prompt" if isinstance(error, BadRequest) else "server_error"
        code = "rate_limit_exceeded" if isinstance(error, Overloaded) else code
        self._fields |= {"status": "failed", "error": error.as_json() | {"code": code}}
        response = await self._kept(self._output.record() | {"error": error.as_json()})
        return last_events(response, error.as_json())

    async def _kept(self, stream: Json | None) -> Json:
        """It is stored before the caller has it, so that the next request can refer to it."""
        response = self._fields | {"output": self._output.items}
        if self._keep and not await self._keep(response, stream):
            response["store"] = False
        return response

    def _read(self, delta: Json, logprobs: Json | None) -> Iterator[Json]:
        """A whole message reads as one large delta."""
        if text := delta.get("reasoning"):
            yield from self._continue("reasoning", summary=[])
            yield self._output.add(text)
        if text := delta.get("content"):
            yield from self._continue("message", role="assistant")
            yield self._output.add(text, logprobs["content"] if logprobs else ())
        for call in delta.get("tool_calls", ()):
            function = call["function"]
            if "id" in call:
                yield from self._begin_call(self._toolbox.offered[function["name"]], call["id"])
            if self._built_in:
                self._built_in.pieces.append(function["arguments"])
            elif text := self._read_input(function["arguments"]):
                yield self._output.add(text)

    def _begin_call(self, tool: OfferedTool, call_id: str) -> Iterator[Json]:
        if tool.spec.type in CLIENT_TOOLS:
            yield from self._close("completed")
            self._built_in = _BuiltInCall(tool.spec.type, call_id, [])
        else:
            custom = tool.spec.type == "custom"
            kind = "custom_tool_call" if custom else "function_call"
            yield from self._begin(kind, call_id=call_id, **tool.naming)
            self._read_input = _CustomInput() if custom else str

    def _finish(self, choice: Json) -> Iterator[Json]:
        cut_off, last = choice["finish_reason"] == "length", self._output.open
        if not (cut_off or self._built_in) and (last is None or last["type"] == "reasoning"):
            yield from self._begin("message", role="assistant")
        status = "incomplete" if cut_off else "completed"
        yield from self._close(status)
        usage = self.reply.usage.totals()
        self._fields |= {name: choice[name] for name in REPORTS if name in choice}
        if "fields" in choice:
            self._fields["fields"] = list(map(self._placed, choice["fields"]))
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

    def _placed(self, field: Json) -> Json:
        index = field.get("message")
        return field if index is None else field | {"message": self._places[index]}

    def _continue(self, kind: str, **fields: Any) -> Iterator[Json]:
        if self._output.open is None or self._output.open["type"] != kind:
            yield from self._begin(kind, **fields)

    def _begin(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        yield from self._output.begin(self._next_item(kind) | fields)

    def _close(self, status: str) -> Iterator[Json]:
        yield from self._output.close(status)
        if call := self._built_in:
            self._built_in = None
            if (call.tool, status) == ("apply_patch", "incomplete"):
                status = "in_progress"  # Its item has no other status.
            fields = CLIENT_TOOLS[call.tool].item_fields(json.loads("".join(call.pieces)))
            item = self._next_item(f"{call.tool}_call") | {"call_id": call.call_id}
            yield from self._output.whole(item | {"status": status, **fields})

    def _next_item(self, kind: str) -> Json:
        item_id = self._fields["id"].replace("resp", _ID_PREFIXES[kind])
        return {"id": f"{item_id}{len(self._output.items):0{_INDEX_DIGITS}x}", "type": kind}


def _echoed(tool: ToolSpec) -> Json:
    """With the fields that OpenAI's clients need of each type."""
    needed = {"description", "parameters"} if tool.type == "function" else {"description"}
    needed = set() if tool.type in CLIENT_TOOLS else needed
    return tool.model_dump(include=needed) | tool.model_dump(exclude_unset=True)


def _echoed_choice(body: ResponsesBody) -> Any:
    if isinstance(choice := body.tool_choice, str):
        return choice
    given = choice.model_dump(exclude_unset=True)
    # OpenAI's clients have no type for a choice of either of these alone.
    if choice.type in ("local_shell", "tool_search"):
        return {"type": "allowed_tools", "mode": "required", "tools": [given]}
    return given
