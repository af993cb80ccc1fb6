"""What the pipeline gives a writer. Nothing here has the shape of any one API.

In a stream, each choice has a `ChoiceStart`, any number of deltas and a `ChoiceEnd`. A reply that
isn't streamed has one `WholeChoice` for each. `index` numbers the choices across all prompts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from endstop.contract.errors import EndstopError
from endstop.contract.events import Logprob
from endstop.contract.request import Prompt, Request
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.protocol.reply_bodies import FinishReason, Json, Usage, ValueReports
from endstop.gateway.protocol.request_bodies import StreamOptions


@dataclass(frozen=True)
class ReplyInfo:
    """What a writer knows before the first event."""

    id: str
    model: str
    created: int
    requests: Sequence[Request[Prompt]]
    """The worker's request for each prompt."""
    vocabulary: Vocabulary
    usage: UsageCounter
    stream_options: StreamOptions | None
    """None unless the caller asked for a stream."""


@dataclass(slots=True)
class PromptLogprobs:
    prompt: int
    logprobs: Sequence[Logprob]


@dataclass(slots=True)
class ChoiceStart:
    index: int
    echo: str


@dataclass(slots=True)
class _Delta:
    index: int
    text: str
    logprobs: Sequence[Logprob]
    """The logprobs of all tokens since the last event, including tokens that showed no text."""


class TextDelta(_Delta):
    """More of the answer."""


class ReasoningDelta(_Delta):
    """More of the reasoning, all of which comes before the answer."""


class CallFragment(NamedTuple):
    """More of one tool call's arguments, in JSON."""

    position: int
    id: str
    name: str
    arguments: str
    is_first: bool


@dataclass(slots=True)
class ToolCallDelta(_Delta):
    """`text` is any part of the answer that the same tokens wrote before the first call."""

    calls: Sequence[CallFragment]


@dataclass(slots=True)
class ChoiceEnd:
    index: int
    reason: FinishReason
    stop_reason: str | int | None
    closed_early: bool
    reports: ValueReports
    logprobs: Sequence[Logprob]
    call_cut_short: bool


OutputEvent = PromptLogprobs | ChoiceStart | TextDelta | ReasoningDelta | ToolCallDelta | ChoiceEnd


@dataclass(frozen=True)
class WholeChoice:
    reasoning: str
    text: str
    calls: Sequence[CallFragment]
    """Each finished call, as one fragment."""
    logprobs: Sequence[Logprob]
    end: ChoiceEnd


class ReplyWriter(Protocol):
    """Writes one reply in one API's format. `chunks` and `add_choice` may run in a thread."""

    buffers: bool
    """Whether the writer may hold events back for long enough that the stream looks idle."""

    def first_chunks(self) -> list[Json]: ...

    def chunks(self, event: OutputEvent) -> list[Json]: ...

    async def last_chunks(self, usage: Usage) -> list[Json]: ...

    async def error_chunks(self, error: EndstopError) -> list[Json]:
        """The chunks that end a stream which has failed."""

    def add_choice(self, choice: WholeChoice, encode: Callable[[Json], Any]) -> None:
        """`encode` may be applied to JSON that the writer won't read again, to save memory."""

    async def whole(self, usage: Usage) -> Json:
        """The response body, made of the choices that were added."""
