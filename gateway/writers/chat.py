"""The writer for /v1/chat/completions."""

from collections.abc import Sequence

from endstop.contract.events import Logprob
from endstop.gateway.protocol.reply_bodies import (
    CallDelta,
    ChatChoice,
    ChatChunkChoice,
    Ending,
    Json,
    MessageDelta,
    ReplyMessage,
)
from endstop.gateway.writers.choices import UNFINISHED, ChoicesWriter, ending_of
from endstop.gateway.writers.events import (
    CallFragment,
    ChoiceEnd,
    ChoiceStart,
    OutputEvent,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    WholeChoice,
)
from endstop.gateway.writers.logprobs import chat_logprobs


class ChatWriter(ChoicesWriter):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def chunks(self, event: OutputEvent) -> list[Json]:
        delta: MessageDelta
        if isinstance(event, TextDelta):
            delta = {"content": event.text}
        elif isinstance(event, ReasoningDelta):
            delta = {"reasoning": event.text, "reasoning_content": event.text}
        elif isinstance(event, ToolCallDelta):
            delta = {"content": event.text} if event.text else {}
            delta["tool_calls"] = [_call_delta(call) for call in event.calls]
        elif isinstance(event, ChoiceStart):
            role = self._chunk(event.index, {"role": "assistant", "content": ""})
            echo = [self._chunk(event.index, {"content": event.echo})] if event.echo else []
            return [role, *echo]
        else:
            assert isinstance(event, ChoiceEnd)  # A chat's prompt is never scored.
            return [self._chunk(event.index, {}, event.logprobs, ending_of(event))]
        return [self._chunk(event.index, delta, event.logprobs)]

    def _whole_choice(self, choice: WholeChoice) -> ChatChoice:
        end, info = choice.end, self._info
        content = (choice.text or None) if choice.calls or end.call_cut_short else choice.text
        message: ReplyMessage = {"role": "assistant", "content": content, "refusal": None}
        if choice.reasoning:
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        if choice.calls:
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
                for _, id_, name, arguments, _ in choice.calls
            ]
        wanted = info.requests[0].logprobs is not None
        logprobs = chat_logprobs(choice.logprobs, info.vocabulary) if wanted else None
        return {"index": end.index, "message": message, "logprobs": logprobs, **ending_of(end)}

    def _chunk(
        self,
        index: int,
        delta: MessageDelta,
        logprobs: Sequence[Logprob] = (),
        ending: Ending = UNFINISHED,
    ) -> Json:
        written = chat_logprobs(logprobs, self._info.vocabulary) if logprobs else None
        choice: ChatChunkChoice = {"index": index, "delta": delta, "logprobs": written, **ending}
        return self._enveloped(choice)


def _call_delta(call: CallFragment) -> CallDelta:
    if not call.is_first:
        return {"index": call.position, "function": {"arguments": call.arguments}}
    return {
        "index": call.position,
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }
