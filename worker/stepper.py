"""One step of the engine: schedule, run the model, sample, and say what came of it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from contract.errors import EndstopError
from contract.events import Event, Logprob, PromptScores
from contract.guide import Grammar
from contract.request import Request
from contract.vocabulary import Vocabulary
from worker.batch import Batch, Model, Span
from worker.reply import Reply
from worker.sampler import FAILED, Row, Sampler
from worker.scheduler import Scheduler

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """A request inside the engine. Its first choice reads the prompt, and the rest fork from it."""

    request: Request
    grammar: Grammar | None = None
    replies: list[Reply] = field(default_factory=list)
    prompt_scores: list[Logprob] = field(default_factory=list)
    failed: bool = False


Outcome = tuple[Job, Event | EndstopError]
_Work = list[tuple[Reply, int]]


class Stepper:
    """Not thread-safe. Whatever goes wrong for one request fails that request alone."""

    def __init__(
        self, model: Model, scheduler: Scheduler[Reply], sampler: Sampler, vocabulary: Vocabulary
    ) -> None:
        self.scheduler = scheduler
        self.model = model
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._jobs: dict[Reply, Job] = {}
        self._outcomes: list[Outcome] = []

    @property
    def idle(self) -> bool:
        return not self._jobs and not self._outcomes

    def add(self, job: Job) -> None:
        with self._alone(job):
            first = self._start(job, job.request.choices[0])
            first.scores_prompt = job.request.score_prompt
            self.scheduler.add(first)

    def cancel(self, job: Job) -> None:
        for reply in job.replies:
            self._retire(reply)

    @torch.inference_mode()
    def step(self) -> list[Outcome]:
        if work := self.scheduler.plan():
            self._run(work)
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _run(self, work: _Work) -> None:
        spans = [_span(reply, count) for reply, count in work]
        try:
            logits = self.model.forward(Batch.of(spans))
        except Exception as error:
            if len(work) == 1:
                self._fail(self._jobs[work[0][0]], error)
                return
            # A pass can be repeated, since it only writes the slots of its own tokens.
            log.warning("A pass failed, so its sequences are run one by one: %r", error)
            for reply, count in work:
                if reply in self._jobs:
                    self._run([(reply, count)])
            return

        drawing: list[tuple[Reply, int]] = []  # with the index of its logits
        end = 0
        for (reply, count), span in zip(work, spans, strict=True):
            end += span.outputs
            if job := self._jobs.get(reply):
                with self._alone(job):
                    self.scheduler.advance(reply, count)
                    if reply.scores_prompt:
                        self._score_prompt(job, reply, span, logits[end - span.outputs : end])
                    if reply.computed == len(reply.tokens):
                        drawing += [(each, end - 1) for each in self._ready(job, reply)]
        self._draw(logits, drawing)

    def _score_prompt(self, job: Job, reply: Reply, span: Span, logits: torch.Tensor) -> None:
        following = reply.tokens[span.start + 1 : reply.computed + 1]
        del job.prompt_scores[span.start :]  # after a preemption
        if following:
            alternatives = [job.request.logprobs or 0] * len(following)
            scores = self._sampler.logprobs(logits[: len(following)], following, alternatives)
            job.prompt_scores += scores
        if reply.computed == len(reply.tokens):
            reply.scores_prompt = False
            self._outcomes.append((job, PromptScores(tuple(job.prompt_scores))))

    def _ready(self, job: Job, reply: Reply) -> list[Reply]:
        """The replies that draw from this one's logits: all of its job's, after the prompt."""
        if len(reply.tokens) > len(job.request.prompt):
            return [reply]
        for choice in reversed(job.request.choices[1:]):
            self.scheduler.fork(reply, self._start(job, choice))
        for each in job.replies:
            self._report(job, each, each.begin())
        return [each for each in job.replies if not each.finished]

    def _draw(self, logits: torch.Tensor, drawing: list[tuple[Reply, int]]) -> None:
        # On a GPU the pass is still running here, so the masks fill while it computes.
        rows: list[tuple[Job, Reply, int, Row]] = []
        for reply, index in drawing:
            if job := self._jobs.get(reply):
                with self._alone(job):
                    rows.append((job, reply, index, reply.row()))
        if not rows:
            return
        indices = [index for _, _, index, _ in rows]
        if indices != list(range(len(logits))):
            logits = logits[indices]
        tokens = self._sampler.sample(logits, [row for *_, row in rows])

        taken: dict[int, int | None] = {}
        wanted: list[tuple[int, int, int]] = []  # a row, its token and how many alternatives
        for index, ((job, reply, _, row), token) in enumerate(zip(rows, tokens, strict=True)):
            with self._alone(job):
                if token == FAILED:
                    raise _why_no_token(row)
                taken[index] = kept = reply.accept(token)
                if kept is not None and job.request.logprobs is not None:
                    wanted.append((index, kept, job.request.logprobs))
        logprobs = {}
        if wanted:
            places, chosen, alternatives = zip(*wanted, strict=True)
            scores = self._sampler.logprobs(logits[list(places)], chosen, alternatives)
            logprobs = dict(zip(places, scores, strict=True))
        for index, kept in taken.items():
            job, reply, _, _ = rows[index]
            if not job.failed:
                with self._alone(job):
                    self._report(job, reply, reply.record(kept, logprobs.get(index)))

    def _start(self, job: Job, choice: int) -> Reply:
        reply = Reply(job.request, choice, self._vocabulary, job.grammar)
        job.replies.append(reply)
        self._jobs[reply] = job
        return reply

    def _report(self, job: Job, reply: Reply, events: list[Event]) -> None:
        self._outcomes += [(job, event) for event in events]
        if reply.finished:
            self._retire(reply)

    def _retire(self, reply: Reply) -> None:
        if self._jobs.pop(reply, None):
            self.scheduler.remove(reply)

    @contextmanager
    def _alone(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        if job.failed:
            return
        job.failed = True
        self.cancel(job)
        if not isinstance(error, EndstopError):
            log.error("Request %r failed", job.request.id, exc_info=error)
            error = EndstopError(f"Generation failed with {type(error).__name__}.")
        self._outcomes.append((job, error))


def _span(reply: Reply, count: int) -> Span:
    end = reply.computed + count
    outputs = count if reply.scores_prompt else int(end == len(reply.tokens))
    return Span(reply.tokens[reply.computed : end], reply.computed, reply.pages, outputs)


def _why_no_token(row: Row) -> EndstopError:
    if row.mask is not None and not row.mask.any():
        return EndstopError("No token of this model can continue the reply within its constraint.")
    return EndstopError("The model gave no finite score to any token that the request allows.")
