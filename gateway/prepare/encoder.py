"""The interface for encoding prompts, which differs between our own workers and a sidecar."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from endstop.contract.request import Prompt_co, PromptImage, Sampling, Thinking, TokenPrompt
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.prepare.params import RequestParams
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.reply_bodies import Detokenized, Tokenized
from endstop.gateway.protocol.request_bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from endstop.gateway.tools.syntax import Syntax


@dataclass(frozen=True)
class Encoded(Generic[Prompt_co]):
    """One prompt as its `TokenSource` takes it, with its reply's `max_tokens`."""

    prompt: Prompt_co
    max_tokens: int
    thinking: Thinking | None = None
    text: str = ""
    """The text that `echo` repeats. A completion also needs it for quotes and logprob offsets."""
    stops: tuple[str, ...] = ()
    """The model's own marks for the end of an answer."""
    ignored: tuple[str, ...] = ()
    """The fields of the request body that have no effect."""
    images: tuple[PromptImage, ...] = ()


@dataclass(frozen=True)
class PromptSize:
    tokens: int
    """What a reply's usage would report for the prompt."""
    room: int | None
    """The tokens of context that it leaves for a reply, if that is known. It may be negative."""
    refused: bool = False
    """True if `encode_chat` would refuse the prompt as too long."""
    ignored: tuple[str, ...] = ()
    """The fields of the request body that would have no effect."""


class Encoder(Protocol[Prompt_co]):
    """Each method raises `BadRequest` for what its model or upstream can't do."""

    chat_body: type[ChatBody]
    """The type of a chat's request body. A sidecar's type accepts more fields."""
    completion_body: type[CompletionBody]
    vocabulary: Vocabulary

    def syntax(self, model: str | None) -> Syntax:
        """How the model writes tool calls."""

    def read_sampling(self, body: GenerationBody) -> Sampling: ...

    async def open_images(self, messages: Sequence[Message]) -> None:
        """Reads or fetches each image in place, as the two methods below need."""

    async def encode_chat(self, body: ChatBody, params: RequestParams) -> Encoded[Prompt_co]: ...

    async def measure_chat(self, body: ChatBody, params: RequestParams) -> PromptSize:
        """Counts the prompt that `encode_chat` makes, even if it is too long for the context."""

    async def encode_completion(
        self, body: CompletionBody, params: RequestParams
    ) -> Sequence[Encoded[Prompt_co]]:
        """Encodes each of the body's prompts."""

    async def encode_options(self, options: Sequence[str]) -> tuple[TokenPrompt, ...]:
        """The token ids of each option of a `choice`. Empty if options can't be scored."""

    async def room_after(self, prompt: Any) -> int | None:
        """Counts the tokens of context that the prompt leaves. None means that it isn't known."""

    async def tokenize(self, body: TokenizeBody) -> Tokenized: ...

    async def detokenize(self, body: DetokenizeBody) -> Detokenized: ...
