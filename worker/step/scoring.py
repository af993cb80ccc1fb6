"""Decodings that score known tokens: a prompt's own, a `choice`'s options, or queries."""

from functools import partial

import torch

from endstop.contract.errors import BadRequest
from endstop.contract.events import LOWEST_LOGPROB, Logprob, PromptScores
from endstop.contract.request import Query, Request
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.option_tree import option_tree, query_tree
from endstop.worker.step.decoding import Decoding, Submitted
from endstop.worker.step.request_table import ChoiceToSample, RequestState
from endstop.worker.step.tree_scoring import TreeScoring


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


class OptionScoring(TreeScoring):
    """Scores a `choice`'s options from the answer's start, which may come after reasoning.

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
        _check_token_ids(Query((), request.options), vocab_size)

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
        request = choice.request
        scores, fitting = [LOWEST_LOGPROB] * len(request.options), []
        for index, tokens in enumerate(request.options):
            if not choice.generated or choice.generated + len(tokens) <= request.max_tokens:
                scores[index] = 0.0
                fitting.append((index, tokens))
        # A completion goes on after a label, so its score can't depend on an end token.
        ends = [] if request.continues_prompt else sorted(self._requests.vocabulary.eos)
        self._walk(state, choice, logits, option_tree(fitting, ends), scores)
        return scores


class QueryScoring(TreeScoring):
    """Scores a request's queries from the end of its prompt."""

    def serves(self, request: Request) -> bool:
        return bool(request.queries)

    def check(self, request: Request, max_model_len: int, vocab_size: int) -> None:
        for query in request.queries:
            if len(request.prompt) + query.longest > max_model_len:
                raise BadRequest(
                    f"An option to score doesn't fit in the context of {max_model_len} tokens.",
                    "prompt",
                    "context_length_exceeded",
                )
            _check_token_ids(query, vocab_size)

    def before_prompt(self, state: RequestState, first: Choice) -> None:
        self._requests.start_scoring(state, first, len(first.tokens) - 1, self._start)

    def _start(self, state: RequestState, first: Choice, logits: torch.Tensor) -> None:
        if not first.pending:
            queries = state.request.queries
            first.output.option_scores = scores = [0.0] * sum(len(q.options) for q in queries)
            self._walk(state, first, logits, query_tree(queries), scores)
            self._requests.end_scoring(state, first)


def _check_token_ids(query: Query, vocab_size: int) -> None:
    for tokens in (query.suffix, query.ends, *query.options):
        if tokens and (min(tokens) < 0 or max(tokens) >= vocab_size):
            raise BadRequest("An option has a token outside the model's vocabulary.", "prompt")
