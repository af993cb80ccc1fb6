"""What chat and text completions share: the envelope around their choices, and usage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from endstop.contract.errors import EndstopError
from endstop.gateway.protocol.reply_bodies import Ending, Json, Usage
from endstop.gateway.protocol.request_bodies import StreamOptions
from endstop.gateway.writers.events import ChoiceEnd, ReplyInfo, WholeChoice

UNFINISHED: Ending = {"finish_reason": None}


class ChoicesWriter(ABC):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    buffers = False

    def __init__(self, info: ReplyInfo) -> None:
        self._info = info
        self._options = info.stream_options or StreamOptions()
        self._choices: dict[int, Any] = {}
        self._envelope: Json = {
            "id": info.id,
            "object": self.chunk_object,
            "created": info.created,
            "model": info.model,
            "choices": [],
        }
        if self._options.include_usage:
            self._envelope["usage"] = None

    def first_chunks(self) -> list[Json]:
        return []

    async def last_chunks(self, usage: Usage) -> list[Json]:
        return [self._envelope | {"usage": usage}] if self._options.include_usage else []

    async def error_chunks(self, error: EndstopError) -> list[Json]:
        return [{"error": error.as_json()}]

    def add_choice(self, choice: WholeChoice, encode: Callable[[Any], Any]) -> None:
        self._choices[choice.end.index] = encode(self._whole_choice(choice))

    async def whole(self, usage: Usage) -> Json:
        choices = [self._choices[index] for index in sorted(self._choices)]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": usage}

    @abstractmethod
    def _whole_choice(self, choice: WholeChoice) -> Ending: ...

    def _enveloped(self, choice: Mapping[str, Any]) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._info.usage.totals()
        return chunk


def ending_of(end: ChoiceEnd) -> Ending:
    return {
        "finish_reason": end.reason,
        "stop_reason": end.stop_reason,
        "closed_early": end.closed_early,
        **end.reports,
    }
