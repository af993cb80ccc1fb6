"""A normalised request for one prompt: plain data that can be sent to another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from endstop.contract.constraint import Plan

SOURCE_BREAK = "\uffff"
"""This Unicode noncharacter separates the messages in `Request.source`. No quote crosses it."""
_MOST_KEPT_FOR_ANSWER = 1024


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None
    suppress_tokens: frozenset[int] = frozenset()
    """These tokens are sampled only where a constraint allows no other."""
    begin_suppress_tokens: frozenset[int] = frozenset()
    """These tokens are also suppressed, but only as a reply's first token."""

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1


@dataclass(frozen=True)
class BeamOptions:
    """Options for beam search. The beam width is the number of choices, and it never streams."""

    length_penalty: float = 1.0


@dataclass(frozen=True)
class Stops:
    strings: tuple[str, ...] = ()
    token_ids: frozenset[int] = frozenset()
    include_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0


@dataclass(frozen=True)
class Thinking:
    """Reasoning that may come before the answer, free of the constraint and the stops."""

    opening: tuple[int, ...]
    """The tokens with which the model may open the reasoning. Empty if the prompt opened it."""
    end: str
    """The marker that ends the reasoning."""
    closing: tuple[int, ...]
    """`end` as tokens, which are forced when the reasoning has to be cut short."""
    gap: tuple[int, ...]
    """The tokens that the model expects between the end and the answer."""
    budget: int | None = None
    header: tuple[int, ...] = ()
    """Hidden tokens that must start an answer with no reasoning, if the model has such a header."""

    def allowance(self, max_tokens: int, shortest_answer: int) -> int | None:
        """Return how many tokens the reasoning may take, besides its markers.

        Return None if reasoning is optional, and its markers alone would leave no room to answer.
        """
        room = max_tokens - len(self.opening + self.closing + self.gap)
        if self.opening and room < shortest_answer:
            return None
        allowance = room - max(shortest_answer, min(max_tokens // 2, _MOST_KEPT_FOR_ANSWER))
        return allowance if self.budget is None else min(allowance, self.budget)


@dataclass(frozen=True)
class MatchPrefix:
    """The start of the constrained text, when the prompt ends with it. The reply is the rest."""

    text: str
    tokens: tuple[int, ...]
    """A tokenisation of the text that the masks allow. The prompt's own may differ."""


@dataclass(frozen=True)
class ForwardedChat:
    """A conversation for an upstream, which applies the chat template itself."""

    messages: Sequence[Mapping[str, Any]]
    fields: Mapping[str, Any]
    """The rest of the upstream's request body, by vLLM's names."""
    marks: tuple[str, ...] = ()
    """Texts that the reply must show, even if they are special tokens."""
    stop_tokens: Mapping[int, str] = field(default_factory=dict)
    """The stop strings that are one token each, at which the upstream stops for us."""


@dataclass(frozen=True)
class ForwardedText:
    """A completion's prompt for an upstream: the caller's own, or a chat that we have rendered."""

    text: str | Sequence[int]
    fields: Mapping[str, Any]
    marks: tuple[str, ...] = ()
    stop_tokens: Mapping[int, str] = field(default_factory=dict)


TokenPrompt = tuple[int, ...]
ForwardedPrompt = ForwardedChat | ForwardedText
Prompt = TokenPrompt | ForwardedPrompt


def shared_length(sequences: Sequence[TokenPrompt]) -> int:
    """Return how many tokens all the sequences start with."""
    first, last = min(sequences), max(sequences)
    differing = (at for at, pair in enumerate(zip(first, last, strict=False)) if pair[0] != pair[1])
    return next(differing, len(first))


PromptT = TypeVar("PromptT", bound=Prompt)
# The defaults make a bare `Request` or `TokenSource` one of tokens. Only type checkers need them,
# and `typing` has none before Python 3.13.
if TYPE_CHECKING:
    import typing_extensions

    Prompt_co = typing_extensions.TypeVar(
        "Prompt_co", bound=Prompt, default=TokenPrompt, covariant=True
    )
    Prompt_contra = typing_extensions.TypeVar(
        "Prompt_contra", bound=Prompt, default=TokenPrompt, contravariant=True
    )
else:
    Prompt_co = TypeVar("Prompt_co", bound=Prompt, covariant=True)
    Prompt_contra = TypeVar("Prompt_contra", bound=Prompt, contravariant=True)


@dataclass(frozen=True)
class Query:
    """Options to score after the prompt and a suffix. No query sees another's tokens."""

    suffix: TokenPrompt
    options: tuple[TokenPrompt, ...]
    ends: tuple[int, ...] = ()
    """An option's score includes the probability that one of these tokens follows it. With none,
    any token may follow that doesn't lead on to a longer option."""

    @property
    def longest(self) -> int:
        """The most tokens that follow the prompt."""
        return len(self.suffix) + max(map(len, self.options))


@dataclass(frozen=True)
class PromptImage:
    """An image's file, and the part of the prompt that holds its placeholder tokens."""

    data: bytes = field(repr=False)
    digest: bytes
    """A cryptographic hash of `data`. Placeholders look alike, so every cache key includes it."""
    start: int
    """The position of the first placeholder."""
    end: int
    """The position after the last. Other tokens may lie between, such as the ends of rows."""


@dataclass(frozen=True)
class Request(Generic[Prompt_co]):
    id: str
    prompt: Prompt_co
    max_tokens: int
    """The prompt plus this must fit in the context. With 0, only the prompt is computed."""
    images: tuple[PromptImage, ...] = field(default=(), kw_only=True)
    """The prompt's images, in order."""
    choices: tuple[int, ...] = (0,)
    """The indices of the choices to generate: `range(n)`, or those that are being retried."""
    attempt: int = 0
    """Counts retries. Random numbers depend on (seed, choice, attempt, position) alone."""
    sampling: Sampling = Sampling()
    beam_search: BeamOptions | None = None
    stops: Stops = Stops()
    thinking: Thinking | None = None
    plan: Plan | None = None
    match_prefix: MatchPrefix | None = None
    label_tokens: tuple[TokenPrompt, ...] = ()
    """For a `choice`, the tokenisations that the reply may take. If empty, it may take any."""
    close: bool = False
    """If True, the last tokens of `max_tokens` are spent on completing the constraint's match."""
    source: str = ""
    """The text that `x-quote` values must come from."""
    stop_repetition: bool = False
    field_report: bool = False
    """If True, the worker reports `Finished.constrained_logprobs`."""
    options: tuple[TokenPrompt, ...] = ()
    """Whole answers to score. Their logprobs are reported in `Finished.options`."""
    queries: tuple[Query, ...] = ()
    """A request that has these only scores them, so its `max_tokens` is 0."""
    logprobs: int | None = None
    """How many alternatives to report beside each token; None reports no logprobs."""
    score_prompt: bool = False
    """If True, the worker reports prompt logprobs too. `logprobs` must then be set."""
    skip_special_tokens: bool = True
    continues_prompt: bool = False
    """True if the reply continues the prompt's text, and so keeps a leading space."""
    stream: bool = False
    """If false, each choice's reasoning and its answer come in one `Delta` each."""
    cache_salt: str = ""
    adapter: str = ""
    """The name of a LoRA adapter. An empty name means the base model."""
    group: str = ""
    """The prompts of one API call share a group, which is scheduled as one. The default is `id`."""
    model_identity: str = ""
    """In a cluster, this names the model and vocabulary that the prompt was tokenised for."""
    traceparent: str = ""
