"""The writer for /v1/responses: a response object, or its events in OpenAI's order."""

import json
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Any

from endstop.contract.errors import BadRequest, EndstopError, Overloaded
from endstop.contract.events import Logprob
from endstop.gateway.protocol.reply_bodies import FieldReport, Json, Usage
from endstop.gateway.responses.bodies import ResponsesBody, ToolSpec
from endstop.gateway.responses.client_tools import CLIENT_TOOLS
from endstop.gateway.responses.events import (
    IN_PROGRESS,
    OutputItems,
    first_events,
    last_events,
    numbered,
)
from endstop.gateway.responses.toolbox import Toolbox
from endstop.gateway.writers.events import (
    CallFragment,
    ChoiceEnd,
    ChoiceStart,
    OutputEvent,
    ReasoningDelta,
    ReplyInfo,
    TextDelta,
    ToolCallDelta,
    WholeChoice,
)
from endstop.gateway.writers.logprobs import chat_logprobs

Keep = Callable[..., Awaitable[bool]]
"""Stores a response, with its `stream`'s record if it had one. Returns whether it was stored."""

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
    """An item's id contains its response's id, so a reference can be resolved with no index."""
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


class ResponseWriter:
    def __init__(
        self,
        body: ResponsesBody,
        info: ReplyInfo,
        toolbox: Toolbox,
        keep: Keep | None,
        places: Sequence[int | None],
    ) -> None:
        """`places` has each chat message's index in `input`, or None if it isn't from there."""
        # A built-in tool's call is sent whole.
        self.buffers = any(tool.spec.type in CLIENT_TOOLS for tool in toolbox.offered.values())
        self._vocabulary = info.vocabulary
        self._toolbox = toolbox
        self._keep = keep
        self._places = places
        self._read_input: Callable[[str], str] = str
        sampling = info.requests[0].sampling
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        echoed |= {"previous_response_id", "truncation"}
        self._fields: Json = {
            "id": f"resp_{info.id.rpartition('-')[2]}",
            "object": "response",
            "created_at": info.created,
            "model": info.model,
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
        self._built_in: list[CallFragment] = []
        """The fragments so far of a built-in tool's call, whose item needs them all."""
        self._end: ChoiceEnd | None = None
        self._numbers = count()

    def first_chunks(self) -> list[Json]:
        return self._numbered(first_events(self._fields))

    def chunks(self, event: OutputEvent) -> list[Json]:
        if isinstance(event, TextDelta):
            return self._numbered(self._text(event.text, event.logprobs))
        if isinstance(event, ReasoningDelta):
            return self._numbered(self._reasoning(event.text))
        if isinstance(event, ToolCallDelta):
            text = self._text(event.text, event.logprobs)
            return self._numbered(chain(text, self._calls(event.calls)))
        if isinstance(event, ChoiceStart):
            return self._numbered(self._text(event.echo, ()))
        assert isinstance(event, ChoiceEnd)  # A chat's prompt is never scored.
        self._end = event
        return []

    async def last_chunks(self, usage: Usage) -> list[Json]:
        closing = self._finish(usage)
        return self._numbered(closing + last_events(await self._stored(self._output.record())))

    def add_choice(self, choice: WholeChoice, encode: Callable[[Json], Any]) -> None:
        # Making the events is what builds the items, so they are made and discarded.
        text = self._text(choice.text, choice.logprobs)
        list(chain(self._reasoning(choice.reasoning), text, self._calls(choice.calls)))
        self._end = choice.end

    async def whole(self, usage: Usage) -> Json:
        self._finish(usage)
        return await self._stored(None)

    async def error_chunks(self, error: EndstopError) -> list[Json]:
        """The failed response's output has only the items that were finished."""
        # OpenAI's clients know a fixed set of codes here, so ours is in the `error` event alone.
        code = "invalid_prompt" if isinstance(error, BadRequest) else "server_error"
        code = "rate_limit_exceeded" if isinstance(error, Overloaded) else code
        self._fields |= {"status": "failed", "error": error.as_json() | {"code": code}}
        response = await self._stored(self._output.record() | {"error": error.as_json()})
        return self._numbered(last_events(response, error.as_json()))

    def _numbered(self, events: Iterable[Json]) -> list[Json]:
        return list(numbered(events, self._numbers))

    async def _stored(self, stream: Json | None) -> Json:
        """Stores the response before it is sent, so that the next request can refer to it."""
        response = self._fields | {"output": self._output.items}
        if self._keep and not await self._keep(response, stream=stream):
            response["store"] = False
        return response

    def _reasoning(self, text: str) -> Iterator[Json]:
        if text:
            yield from self._continue("reasoning", summary=[])
            yield self._output.add(text)

    def _text(self, text: str, logprobs: Sequence[Logprob]) -> Iterator[Json]:
        if text:
            yield from self._continue("message", role="assistant")
            written = chat_logprobs(logprobs, self._vocabulary)["content"] if logprobs else ()
            yield self._output.add(text, written)

    def _calls(self, calls: Sequence[CallFragment]) -> Iterator[Json]:
        for call in calls:
            tool = self._toolbox.offered[call.name]
            if tool.spec.type in CLIENT_TOOLS:
                if call.is_first:
                    yield from self._close("completed")
                self._built_in.append(call)
                continue
            if call.is_first:
                custom = tool.spec.type == "custom"
                kind = "custom_tool_call" if custom else "function_call"
                inside = {"namespace": tool.namespace.name} if tool.namespace else {}
                yield from self._begin(kind, call_id=call.id, name=tool.spec.name, **inside)
                self._read_input = _CustomInput() if custom else str
            if text := self._read_input(call.arguments):
                yield self._output.add(text)

    def _finish(self, usage: Usage) -> list[Json]:
        """Completes the response, and returns the events that close its last item."""
        assert self._end
        cut_off, last = self._end.reason == "length", self._output.open
        status, events = "incomplete" if cut_off else "completed", list[Json]()
        if not (cut_off or self._built_in) and (last is None or last["type"] == "reasoning"):
            events += self._begin("message", role="assistant")
        events += self._close(status)
        self._fields |= self._end.reports
        if fields := self._end.reports.get("fields"):
            self._fields["fields"] = list(map(self._with_input_index, fields))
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
        return events

    def _with_input_index(self, field: FieldReport) -> object:
        index = field.get("message")
        return field if index is None else {**field, "message": self._places[index]}

    def _continue(self, kind: str, **fields: Any) -> Iterator[Json]:
        if self._output.open is None or self._output.open["type"] != kind:
            yield from self._begin(kind, **fields)

    def _begin(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        yield from self._output.begin(self._next_item(kind) | fields)

    def _close(self, status: str) -> Iterator[Json]:
        yield from self._output.close(status)
        if fragments := self._built_in:
            self._built_in, call = [], fragments[0]
            if (call.name, status) == ("apply_patch", "incomplete"):
                status = "in_progress"  # A patch's item can't be "incomplete".
            arguments = json.loads("".join(each.arguments for each in fragments))
            fields = CLIENT_TOOLS[call.name].item_fields(arguments)
            item = self._next_item(f"{call.name}_call") | {"call_id": call.id}
            yield from self._output.whole(item | {"status": status, **fields})

    def _next_item(self, kind: str) -> Json:
        item_id = self._fields["id"].replace("resp", _ID_PREFIXES[kind])
        return {"id": f"{item_id}{len(self._output.items):0{_INDEX_DIGITS}x}", "type": kind}


def _echoed(tool: ToolSpec) -> Json:
    """The tool as the caller gave it, plus the fields that OpenAI's clients require."""
    needed = {"description", "parameters"} if tool.type == "function" else {"description"}
    needed = set() if tool.type in CLIENT_TOOLS else needed
    return tool.model_dump(include=needed) | tool.model_dump(exclude_unset=True)


def _echoed_choice(body: ResponsesBody) -> Any:
    if isinstance(choice := body.tool_choice, str):
        return choice
    given = choice.model_dump(exclude_unset=True)
    # OpenAI's clients have no type for a choice that names one of these two tools.
    if choice.type in ("local_shell", "tool_search"):
        return {"type": "allowed_tools", "mode": "required", "tools": [given]}
    return given
