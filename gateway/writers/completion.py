"""The writer for /v1/completions."""

from collections.abc import Sequence

from endstop.contract.events import Logprob
from endstop.gateway.protocol.reply_bodies import Ending, Json, TextChoice, TextLogprobs
from endstop.gateway.writers.choices import UNFINISHED, ChoicesWriter, ending_of
from endstop.gateway.writers.events import (
    ChoiceEnd,
    ChoiceStart,
    OutputEvent,
    PromptLogprobs,
    ReplyInfo,
    WholeChoice,
)
from endstop.gateway.writers.logprobs import TextLogprobsWriter, joined, prompt_logprobs


class CompletionWriter(ChoicesWriter):
    whole_object = chunk_object = "text_completion"

    def __init__(self, info: ReplyInfo, prompt_texts: Sequence[str]) -> None:
        super().__init__(info)
        self._prompt_texts = prompt_texts
        self._prompt_logprobs: dict[int, TextLogprobs] = {}
        self._n = len(info.requests[0].choices)
        self._logprobs = [
            TextLogprobsWriter(info.vocabulary, len(text), request.skip_special_tokens)
            for request, text in zip(info.requests, prompt_texts, strict=True)
            if request.logprobs is not None
            for _ in request.choices
        ]

    def chunks(self, event: OutputEvent) -> list[Json]:
        if isinstance(event, PromptLogprobs):
            prompt = self._info.requests[event.prompt].prompt
            text = self._prompt_texts[event.prompt]
            assert isinstance(prompt, tuple)  # A sidecar refuses to score a prompt.
            written = prompt_logprobs(self._info.vocabulary, text, prompt[0], event.logprobs)
            self._prompt_logprobs[event.prompt] = written
            return []
        if isinstance(event, ChoiceStart):
            echoed = self._prompt_logprobs.get(event.index // self._n)
            choice = {"index": event.index, "text": event.echo, "logprobs": echoed, **UNFINISHED}
            return [self._enveloped(choice)] if event.echo or echoed else []
        if isinstance(event, ChoiceEnd):
            text, ending = "", ending_of(event)
        else:
            text, ending = event.text, UNFINISHED
        return [self._enveloped(self._choice(event.index, text, event.logprobs, ending))]

    def _whole_choice(self, choice: WholeChoice) -> TextChoice:
        index = choice.end.index
        written = self._choice(index, choice.text, choice.logprobs, ending_of(choice.end))
        if (echoed := self._prompt_logprobs.get(index // self._n)) and written["logprobs"]:
            written["logprobs"] = joined(echoed, written["logprobs"])
        return written

    def _choice(
        self, index: int, text: str, logprobs: Sequence[Logprob], ending: Ending
    ) -> TextChoice:
        written = self._logprobs[index].write(logprobs) if self._logprobs else None
        return {"index": index, "text": text, "logprobs": written, **ending}
