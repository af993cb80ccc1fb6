"""How one choice is written, whole or in chunks, and the writer for plain completions."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

from endstop.contract.events import Delta, Logprob
from endstop.contract.request import Prompt, Request
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.protocol.reply_bodies import Ending, TextChoice, TextLogprobs
from endstop.gateway.writers.logprobs import TextLogprobsWriter, joined

UNFINISHED: Ending = {"finish_reason": None}


class ChoiceWriter(Protocol):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def opening(self) -> list[Ending]:
        """The chunks that need nothing from the model."""

    def prompt_logprobs(self, scores: Sequence[Logprob]) -> TextLogprobs | None: ...

    def scored_prompt(self, scores: TextLogprobs | None) -> list[Ending]:
        """Take the prompt's logprobs, and give the chunks that waited for them."""

    def chunks(self, delta: Delta) -> list[Ending]: ...

    def last_chunks(self, logprobs: Sequence[Logprob], ending: Ending) -> list[Ending]:
        """Raises `Unsatisfied` if the streamed text would be mistaken for a finished choice."""

    def whole(self, deltas: Sequence[Delta], logprobs: Sequence[Logprob], ending: Ending) -> Ending:
        """`logprobs` covers the whole choice."""


class CompletionWriter:
    id_prefix: ClassVar[str] = "cmpl"
    whole_object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"

    def __init__(
        self, index: int, request: Request[Prompt], vocabulary: Vocabulary, before: str, echo: bool
    ) -> None:
        """`before` is the prompt's text, which the reply continues and `echo` repeats."""
        self._index = index
        self._request = request
        self._vocabulary = vocabulary
        self._echo = before if echo else ""
        self._echo_scores: TextLogprobs | None = None
        self._scorer = None
        if request.logprobs is not None:
            self._scorer = TextLogprobsWriter(vocabulary, len(before), request.skip_special_tokens)

    def opening(self) -> list[Ending]:
        if self._echo and not self._request.score_prompt:
            return [self._choice(self._echo, None, UNFINISHED)]
        return []

    def prompt_logprobs(self, scores: Sequence[Logprob]) -> TextLogprobs:
        prompt = self._request.prompt
        assert isinstance(prompt, tuple)  # A sidecar refuses to score a prompt.
        return TextLogprobsWriter.score_prompt(self._vocabulary, self._echo, prompt[0], scores)

    def scored_prompt(self, scores: TextLogprobs | None) -> list[Ending]:
        self._echo_scores = scores
        return [self._choice(self._echo, self._echo_scores, UNFINISHED)]

    def chunks(self, delta: Delta) -> list[Ending]:
        return [self._scored(delta.text, delta.logprobs, UNFINISHED)]

    def last_chunks(self, logprobs: Sequence[Logprob], ending: Ending) -> list[Ending]:
        return [self._scored("", logprobs, ending)]

    def whole(
        self, deltas: Sequence[Delta], logprobs: Sequence[Logprob], ending: Ending
    ) -> TextChoice:
        text = "".join(delta.text for delta in deltas)
        choice = self._scored(self._echo + text, logprobs, ending)
        if self._echo_scores and choice["logprobs"]:
            choice["logprobs"] = joined(self._echo_scores, choice["logprobs"])
        return choice

    def _scored(self, text: str, logprobs: Sequence[Logprob], ending: Ending) -> TextChoice:
        return self._choice(text, self._scorer.score(logprobs) if self._scorer else None, ending)

    def _choice(self, text: str, scores: TextLogprobs | None, ending: Ending) -> TextChoice:
        return {"index": self._index, "text": text, "logprobs": scores, **ending}
