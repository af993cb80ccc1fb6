"""Logprobs for a prompt's own tokens, gathered chunk by chunk."""

import torch

from endstop.contract.events import PromptScores
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.sampler import Sampler
from endstop.worker.step.jobs import Job


def score_chunk(
    state: Job, choice: Choice, logits: torch.Tensor, sampler: Sampler
) -> list[PromptScores]:
    """`logits` has a row for each token that was just computed. The last chunk gives the event."""
    start = choice.computed - len(logits)
    del state.prompt_scores[start:]  # A preempted prompt is read again.
    if following := choice.tokens[start + 1 : choice.computed + 1]:
        alternatives = [state.request.logprobs or 0] * len(following)
        state.prompt_scores += sampler.logprobs(logits[: len(following)], following, alternatives)
    if choice.pending:
        return []
    choice.scores_prompt = False
    return [PromptScores(tuple(state.prompt_scores))]
