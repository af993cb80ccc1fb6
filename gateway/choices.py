"""How one choice is written, whole or in chunks, for chat and for plain completions."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

from contract.events import Logprob
from contract.request import Request
from contract.vocabulary import Vocabulary
from gateway.logprobs import TextScorer, chat_logprobs, joined
from gateway.reply_shapes import (
    ChatChoice,
    ChatChunkChoice,
    ChatLogprobs,
    Ending,
    MessageDelta,
    TextChoice,
    TextLogprobs,
)

UNFINISHED: Ending = {"finish_reason": None}


class ChoiceWriter(Protocol):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, index: int, request: Request, vocabulary: Vocabulary, before: str, echo: bool
    ) -> None:
        """`before` is the text that the reply carries on, which `echo` repeats."""

    def opening(self) -> list[Ending]:
        """The chunks that need nothing from the model."""

    def scored_prompt(self, scores: Sequence[Logprob]) -> list[Ending]:
        """Take the prompt's logprobs, and give the chunks that waited for them."""

    def chunk(self, text: str, logprobs: Sequence[Logprob], ending: Ending) -> Ending: ...

    def whole(self, text: str, logprobs: Sequence[Logprob], ending: Ending) -> Ending: ...


class ChatWriter:
    id_prefix: ClassVar[str] = "chatcmpl"
    whole_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"

    def __init__(
        self, index: int, request: Request, vocabulary: Vocabulary, before: str, echo: bool
    ) -> None:
        self._index = index
        self._vocabulary = vocabulary
        self._scored = request.logprobs is not None
        self._echo = before if echo else ""

    def opening(self) -> list[Ending]:
        role = self.chunk("", (), UNFINISHED)
        role["delta"] = {"role": "assistant", "content": ""}
        return [role, self.chunk(self._echo, (), UNFINISHED)] if self._echo else [role]

    def scored_prompt(self, scores: Sequence[Logprob]) -> list[Ending]:
        return []

    def chunk(self, text: str, logprobs: Sequence[Logprob], ending: Ending) -> ChatChunkChoice:
        delta: MessageDelta = {"content": text} if text else {}
        scores = self._scores(logprobs) if logprobs else None
        return {"index": self._index, "delta": delta, "logprobs": scores, **ending}

    def whole(self, text: str, logprobs: Sequence[Logprob], ending: Ending) -> ChatChoice:
        return {
            "index": self._index,
            "message": {"role": "assistant", "content": self._echo + text, "refusal": None},
            "logprobs": self._scores(logprobs),
            **ending,
        }

    def _scores(self, logprobs: Sequence[Logprob]) -> ChatLogprobs | None:
        return chat_logprobs(logprobs, self._vocabulary) if self._scored else None


class TextWriter:
    id_prefix: ClassVar[str] = "cmpl"
    whole_object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"

    def __init__(
        self, index: int, request: Request, vocabulary: Vocabulary, before: str, echo: bool
    ) -> None:
        self._index = index
        self._request = request
        self._vocabulary = vocabulary
        self._echo = before if echo else ""
        self._echo_scores: TextLogprobs | None = None
        self._scorer = None
        if request.logprobs is not None:
            self._scorer = TextScorer(vocabulary, len(before), request.skip_special_tokens)

    def opening(self) -> list[Ending]:
        if self._echo and not self._request.score_prompt:
            return [self._choice(self._echo, None, UNFINISHED)]
        return []

    def scored_prompt(self, scores: Sequence[Logprob]) -> list[Ending]:
        first = self._request.prompt[0]
        self._echo_scores = TextScorer.score_prompt(self._vocabulary, self._echo, first, scores)
        return [self._choice(self._echo, self._echo_scores, UNFINISHED)]

    def chunk(self, text: str, logprobs: Sequence[Logprob], ending: Ending) -> TextChoice:
        return self._choice(text, self._scorer.score(logprobs) if self._scorer else None, ending)

    def whole(self, text: str, logprobs: Sequence[Logprob], ending: Ending) -> TextChoice:
        choice = self.chunk(self._echo + text, logprobs, ending)
        if self._echo_scores and choice["logprobs"]:
            choice["logprobs"] = joined(self._echo_scores, choice["logprobs"])
        return choice

    def _choice(self, text: str, scores: TextLogprobs | None, ending: Ending) -> TextChoice:
        return {"index": self._index, "text": text, "logprobs": scores, **ending}
