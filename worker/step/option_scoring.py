"""The probability of each option of a `choice`, from the one reading of its prompt.

Where the answer starts, each option gets a fork that reads its tokens, as a prompt is scored. The
reply goes on beside them, but its events wait until they are done.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from endstop.contract.events import LOWEST_LOGPROB
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.sampler import Sampler
from endstop.worker.step.jobs import Job, RequestTable


@dataclass(eq=False)
class _Option:
    tokens: tuple[int, ...]
    deciding: Sequence[int]
    """The tokens after it that tell whether the reply ends with it."""
    continues: bool
    """They are those with which it would go on. Otherwise they are the end tokens."""
    scores: list[float]
    index: int
    terms: dict[int, float] = field(default_factory=dict)
    """By offset, since a fork that is preempted reads its tokens again."""

    def read(self, first: int, logits: torch.Tensor, sampler: Sampler) -> None:
        """Row 0 of `logits` is for the token at offset `first`."""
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


class OptionScoring:
    def __init__(self, requests: RequestTable, sampler: Sampler) -> None:
        self._requests = requests
        self._sampler = sampler
        self._forks: dict[Choice, _Option] = {}
        requests.on_retire.append(lambda _, choice: self._forks.pop(choice, None))

    def __contains__(self, sequence: Choice) -> bool:
        return sequence in self._forks

    def begin(self, ready: list[tuple[Choice, int]], logits: torch.Tensor) -> None:
        """Choices that draw from one row of the logits share their scores."""
        scores: dict[int, list[float]] = {}
        for choice, row in ready:
            if not (
                choice.request.options and choice.starts_answer and choice in self._requests.live
            ):
                continue
            # After reasoning, the scores from before it no longer hold.
            if choice.drawn or not choice.option_scores:
                with self._requests.isolating(state := self._requests.live[choice]):
                    scores[row] = scores.get(row) or self._start(state, choice, logits[row, None])
                    choice.option_scores = scores[row]

    def read(self, state: Job, fork: Choice, logits: torch.Tensor) -> None:
        """`logits` has a row for each of the option's tokens that was just computed."""
        if len(logits):
            first = fork.computed - len(logits) - fork.scored_from + 1
            self._forks[fork].read(first, logits, self._sampler)
        if not fork.pending:
            self._requests.end_side_sequence(state, fork)

    def _start(self, state: Job, choice: Choice, logits: torch.Tensor) -> list[float]:
        request, requests = choice.request, self._requests
        scores = [LOWEST_LOGPROB] * len(request.options)
        # A base model's text goes on after a label, so no end token is asked of it.
        continues = request.continues_prompt or not requests.vocabulary.eos
        table = logits.log_softmax(1)
        for index, tokens in enumerate(request.options):
            if choice.drawn and choice.drawn + len(tokens) > request.max_tokens:
                continue
            size = len(tokens)
            longer = (each for each in request.options if each[:size] == tokens != each)
            deciding = {each[size] for each in longer} if continues else requests.vocabulary.eos
            option = _Option(tokens, sorted(deciding), continues, scores, index)
            option.read(0, table, self._sampler)
            if tokens:
                fork = choice.fork()
                fork.tokens += tokens
                fork.scores_prompt, fork.scored_from = True, len(choice.tokens)
                self._forks[fork] = option
                requests.start_side_sequence(state, choice, fork)
        return scores
