"""Decodings that score known tokens: a prompt's own, or the options of a `choice`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from endstop.contract.errors import BadRequest
from endstop.contract.events import LOWEST_LOGPROB, Logprob, PromptScores
from endstop.contract.request import Request
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.sampler import Sampler
from endstop.worker.step.decoding import Decoding, Submitted
from endstop.worker.step.request_table import ChoiceToSample, RequestState


class PromptScoring(Decoding):
    """Collects prompt logprobs chunk by chunk, and reports them after the last chunk."""

    allows_drafts = True

    def serves(self, request: Request) -> bool:
        return request.score_prompt

    def before_prompt(self, state: RequestState, first: Choice) -> None:
        self._requests.start_scoring(state, first, 0, partial(self._read, []))

    def _read(
        self, found: list[Logprob], state: RequestState, first: Choice, logits: torch.Tensor
    ) -> None:
        start = first.computed - len(logits)
        del found[start:]  # A preempted prompt is computed again.
        if following := first.tokens[start + 1 : first.computed + 1]:
            alternatives = [state.request.logprobs or 0] * len(following)
            found += self._sampler.logprobs(logits[: len(following)], following, alternatives)
        if not first.pending:
            self._requests.emit(state, [PromptScores(tuple(found))])
            self._requests.end_scoring(state, first)


@dataclass(eq=False)
class _Option:
    tokens: tuple[int, ...]
    deciding: Sequence[int]
    """The tokens that, after the option, decide whether the reply ends there."""
    continues: bool
    """True if `deciding` holds the next tokens of longer options, and not the end tokens."""
    scores: list[float]
    """The scores of all the options. This one writes `scores[index]`."""
    index: int
    terms: dict[int, float] = field(default_factory=dict)
    """Logprobs are keyed by offset, since a preempted fork computes its tokens again."""

    def read(self, first: int, logits: torch.Tensor, sampler: Sampler) -> None:
        """Row 0 of `logits` predicts the option's token at offset `first`."""
        wanted = [
            self.tokens[offset : offset + 1] or self.deciding
            for offset in range(first, first + len(logits))
        ]
        for offset, found in enumerate(sampler.logprobs_of(logits, wanted), first):
            term = float(np.logaddexp.reduce(found, initial=-math.inf))
            if offset == len(self.tokens) and self.continues:
                term = math.log(max(-math.expm1(term), 1e-12))
            self.terms[offset] = term
        self.scores[self.index] = sum(self.terms.values())


class OptionScoring(Decoding):
    """Scores each option in a fork from the answer's start, so the prompt is computed only once.

    Drafts aren't allowed, because a fork can't start from the middle of a draft.
    """

    def serves(self, request: Request) -> bool:
        return bool(request.options)

    def check(self, request: Request, max_model_len: int, vocab_size: int) -> None:
        if len(request.prompt) + max(map(len, request.options)) > max_model_len:
            raise BadRequest(
                "field_report scores each option after the prompt, but the longest option doesn't "
                f"fit in the context of {max_model_len} tokens. Shorten the prompt or the option.",
                "structured_outputs.field_report",
                "context_length_exceeded",
            )
        if not all(0 <= token < vocab_size for option in request.options for token in option):
            raise BadRequest("An option has a token outside the model's vocabulary.", "prompt")

    def submit(self, logits: torch.Tensor, items: list[ChoiceToSample]) -> Submitted:
        scores: dict[int, list[float]] = {}  # Choices with the same row of logits share scores.
        for item in items:
            state, choice, row = item.state, item.choice, item.first_row
            # Scores from before the reasoning don't hold after it.
            needs_scores = choice.generated or not choice.output.option_scores
            if choice.starts_answer and needs_scores and not state.failed:
                with self._requests.isolating(state):
                    scores[row] = scores.get(row) or self._start(state, choice, logits[row, None])
                    choice.output.option_scores = scores[row]
        return Submitted(items)

    def _start(self, state: RequestState, choice: Choice, logits: torch.Tensor) -> list[float]:
        request, requests = choice.request, self._requests
        scores = [LOWEST_LOGPROB] * len(request.options)
        # A completion goes on after a label, so its score can't depend on an end token.
        continues = request.continues_prompt or not requests.vocabulary.eos
        table = logits.log_softmax(1)
        for index, tokens in enumerate(request.options):
            if choice.generated and choice.generated + len(tokens) > request.max_tokens:
                continue
            size = len(tokens)
            longer = (each for each in request.options if each[:size] == tokens != each)
            deciding = {each[size] for each in longer} if continues else requests.vocabulary.eos
            option = _Option(tokens, sorted(deciding), continues, scores, index)
            option.read(0, table, self._sampler)
            if tokens:
                fork = choice.fork()
                fork.tokens += tokens
                requests.start_scoring(state, fork, len(choice.tokens), partial(self._read, option))
                requests.scheduler.fork(choice, fork)
        return scores

    def _read(
        self, option: _Option, state: RequestState, fork: Choice, logits: torch.Tensor
    ) -> None:
        if len(logits):
            option.read(fork.computed - len(logits) - fork.scored_from + 1, logits, self._sampler)
        if not fork.pending:
            self._requests.retire(fork)
            self._requests.end_scoring(state, fork)
