"""The writer for /v1/messages: a message, or its events in Anthropic's order."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

from endstop.contract.errors import EndstopError
from endstop.gateway.messages.reader import MessagesRequest
from endstop.gateway.messages.replies import MessageUsage, StopReason, error_event
from endstop.gateway.messages.signatures import SIGNATURE, signature_holding
from endstop.gateway.protocol.reply_bodies import Json, Usage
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


class MessageWriter:
    # Anthropic's clients expect pings in any silence, such as while a long prompt is read.
    buffers = True

    def __init__(self, request: MessagesRequest, info: ReplyInfo, fills_context: bool) -> None:
        """`fills_context` is true if the reply's budget was lowered to the rest of the context."""
        body = request.body
        self._usage = info.usage
        self._transcript = request.transcript
        self._fills_context = fills_context
        given = body.stop_sequences or body.stop
        self._stops = [given] if isinstance(given, str) else given
        self._omits_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._message: Json = {
            "id": f"msg_{info.id.rpartition('-')[2]}",
            "type": "message",
            "role": "assistant",
            "model": info.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._thinking: list[str] = []
        self._open: str | None = None
        """The type of the block that a stream is in."""
        self._index = -1
        self._end: ChoiceEnd | None = None

    def first_chunks(self) -> list[Json]:
        # How much of the prompt was cached is known only at the end.
        message = self._message | {"usage": _usage(self._usage.totals())}
        return [{"type": "message_start", "message": message}]

    def chunks(self, event: OutputEvent) -> list[Json]:
        if isinstance(event, TextDelta):
            return list(self._text(event.text))
        if isinstance(event, ReasoningDelta):
            return list(self._thought(event.text))
        if isinstance(event, ToolCallDelta):
            return [*self._text(event.text), *self._calls(event.calls)]
        if isinstance(event, ChoiceStart):
            return list(self._text(event.echo))
        assert isinstance(event, ChoiceEnd)  # A chat's prompt is never scored.
        self._end = event
        return []

    async def last_chunks(self, usage: Usage) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": _usage(usage)}
        return [*self._stop_block(), ending, {"type": "message_stop"}]

    async def error_chunks(self, error: EndstopError) -> list[Json]:
        """The open block isn't stopped, since clients run a call as soon as its block stops."""
        return [error_event(error)]

    def add_choice(self, choice: WholeChoice, encode: Callable[[Json], Any]) -> None:
        content, self._end = self._message["content"], choice.end
        if choice.reasoning:
            shown = "" if self._omits_thinking else choice.reasoning
            signature = self._signature(choice.reasoning)
            content.append({"type": "thinking", "thinking": shown, "signature": signature})
        if choice.text:
            content.append({"type": "text", "text": choice.text})
        # Parsing the arguments would round their numbers, so they are sent as they were written.
        content += (_tool_use(call, orjson.Fragment(call.arguments)) for call in choice.calls)

    async def whole(self, usage: Usage) -> Json:
        return self._message | self._ending() | {"usage": _usage(usage)}

    def _thought(self, text: str) -> Iterator[Json]:
        if text and self._open != "thinking":
            yield from self._start_block({"type": "thinking", "thinking": "", "signature": ""})
        if self._omits_thinking:
            self._thinking.append(text)
        elif text:
            yield self._delta("thinking_delta", thinking=text)

    def _text(self, text: str) -> Iterator[Json]:
        if text:
            if self._open != "text":
                yield from self._start_block({"type": "text", "text": ""})
            yield self._delta("text_delta", text=text)

    def _calls(self, calls: Sequence[CallFragment]) -> Iterator[Json]:
        for call in calls:
            if call.is_first:
                yield from self._start_block(_tool_use(call, {}))
            if call.arguments:
                yield self._delta("input_json_delta", partial_json=call.arguments)

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        self._open, self._index = block["type"], self._index + 1
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop_block(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=self._signature("".join(self._thinking)))
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _signature(self, thinking: str) -> str:
        return signature_holding(thinking) if self._omits_thinking else SIGNATURE

    def _ending(self) -> Json:
        end = self._end
        assert end
        reason = self._stop_reason(end)
        sequence = end.stop_reason if reason == "stop_sequence" else None
        ending: Json = {"stop_reason": reason, "stop_sequence": sequence, **end.reports}
        if end.closed_early:
            ending["closed_early"] = True
        if fields := end.reports.get("fields"):
            ending["fields"] = list(map(self._transcript.with_own_place, fields))
        return ending

    def _stop_reason(self, end: ChoiceEnd) -> StopReason:
        if end.reason == "length" or end.call_cut_short:
            return "model_context_window_exceeded" if self._fills_context else "max_tokens"
        if end.reason == "tool_calls":
            return "tool_use"
        # The model's own stop strings and stop tokens are no sequences of the caller's.
        return "stop_sequence" if end.stop_reason in self._stops else "end_turn"


def _tool_use(call: CallFragment, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(usage: Usage) -> MessageUsage:
    """Anthropic's `input_tokens` leaves out the tokens that were cached."""
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {
            "thinking_tokens": usage["completion_tokens_details"]["reasoning_tokens"]
        },
    }
