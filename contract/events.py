"""The interface between gateway and worker: a request goes in and events come out."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from endstop.contract.request import Prompt_contra, Request

LOWEST_LOGPROB = -9999.0
"""What OpenAI reports for an impossible token."""
TOP_CONSTRAINED_LOGPROBS = 64
"""The most alternatives that `Finished.constrained_logprobs` lists at one position."""
UNKNOWN_TOKEN = -1
"""A placeholder id, since an upstream reports how many tokens it generated, but not which."""


@dataclass(frozen=True)
class Logprob:
    """The model's logprob of a token, before bias, masks and temperature. It is always finite."""

    token: int | bytes
    """A token id, or the token's text if it came from an upstream."""
    value: float
    top: tuple[tuple[int | bytes, float], ...] = ()
    """The likeliest (token, logprob) pairs at this position, best first."""


@dataclass(frozen=True)
class ConstrainedLogprob(Logprob):
    """`value` and `top` are normalised over the allowed tokens. The fields below are not."""

    allowed: float = 1.0
    """The model's total probability of the tokens that the mask allowed."""
    masked: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens that the mask ruled out, with their probabilities."""


@dataclass(frozen=True)
class Accepted:
    """The first event of every request. If the request is refused, an error is raised instead."""


@dataclass(frozen=True)
class PromptScores:
    """A logprob for each prompt token but the first. This event comes before any text."""

    logprobs: tuple[Logprob, ...]


@dataclass(frozen=True)
class Delta:
    """More text for one choice, never empty, with the tokens whose text it completes."""

    choice: int
    text: str
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    reasoning: bool = False
    """True if the text is reasoning, all of which comes before the answer."""


@dataclass(frozen=True)
class Finished:
    """The last event of one choice."""

    choice: int
    reason: Literal["stop", "length"]
    completion_tokens: int
    """The number of tokens generated, including any end token."""
    cached_tokens: int = 0
    """The number of prompt tokens that came from the prefix cache."""
    stop_reason: str | int | None = None
    closed_early: bool = False
    """True if the match was completed early to fit `max_tokens`. `reason` is then "length"."""
    tokens: tuple[int, ...] = ()
    """Final tokens that were in no `Delta` because they show no text, such as an end token."""
    logprobs: tuple[Logprob, ...] = ()
    reasoning_tokens: int = 0
    """How many of `completion_tokens` came before the answer."""
    prompt_tokens: int = 0
    """Only a sidecar sets this, from the upstream's count."""
    searched_tokens: int = 0
    """A beam search's last event counts here the tokens that it generated for discarded beams."""
    last: bool = False
    """True if no other choice follows. A beam search may find fewer than were asked for."""
    decode_seconds: float = field(default=0.0, compare=False)
    """Seconds from the choice's first token to its last."""
    closed_at: int | None = None
    """If `closed_early`, the offset of the answer's first byte that the model didn't choose."""
    loop_ends: tuple[int, ...] = ()
    """The byte offset just past each value that `stop_repetition` ended."""
    constrained_logprobs: tuple[Logprob, ...] = ()
    """With `field_report`, each answer token's logprob, normalised over the allowed tokens."""
    options: Sequence[float] = ()
    """The log probability of each of `Request.options`, or of each query's options in turn."""


Event = Accepted | PromptScores | Delta | Finished


@dataclass(frozen=True)
class Health:
    alive: bool
    ready: bool


class TokenSource(Protocol[Prompt_contra]):
    """Turns a request into events. The engine, a handle to Ray and a sidecar each implement it."""

    def generate(self, request: Request[Prompt_contra]) -> AsyncGenerator[Event, None]:
        """Yield events until every choice has finished, or raise an `EndstopError`.

        Closing the iterator cancels the work.
        """

    async def health(self) -> Health: ...
