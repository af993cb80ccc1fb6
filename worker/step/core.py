"""The engine core. A step schedules, runs a forward pass and hands the logits to each decoding."""

import logging
from collections.abc import Sequence
from time import perf_counter

import torch

from endstop.contract.request import Request
from endstop.contract.stats import WorkerStats
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.backend import TorchBackend
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.sampler import Sampler
from endstop.worker.drafts.drafter import Drafter
from endstop.worker.model.batch import Model
from endstop.worker.schedule.scheduler import Scheduler
from endstop.worker.step.adapter_table import no_such_adapter
from endstop.worker.step.beams import BeamDecoding
from endstop.worker.step.decoding import Decoding, Submitted
from endstop.worker.step.model_runner import Drafts, ForwardPass, ModelRunner, Work
from endstop.worker.step.overlap import Overlap
from endstop.worker.step.request_table import ChoiceToSample, Outcome, RequestState, RequestTable
from endstop.worker.step.sampling import SampledDecoding
from endstop.worker.step.scoring import OptionScoring, PromptScoring, QueryScoring
from endstop.worker.step.throttle import Throttle

log = logging.getLogger(__name__)


class EngineCore:
    """The core isn't thread-safe. A fault fails only its request, and only a lost device raises."""

    def __init__(
        self,
        model: Model,
        scheduler: Scheduler[Choice],
        sampler: Sampler,
        vocabulary: Vocabulary,
        drafter: Drafter | None,
        backend: TorchBackend,
    ) -> None:
        self._backend = backend
        self.scheduler = scheduler
        self.model = model
        self.vocabulary = vocabulary
        self.stats = WorkerStats()
        self._requests = RequestTable(scheduler, vocabulary, backend.check_device)
        self._throttle = throttle = Throttle(self._requests)
        self._runner = ModelRunner(model, self._requests, throttle, backend)
        self.adapters = self._runner.adapters
        shared = (self._requests, sampler, self.stats, throttle)
        self.sampling = SampledDecoding(*shared, drafter)
        self._scoring = (PromptScoring(*shared), OptionScoring(*shared), QueryScoring(*shared))
        self._generating = (self.sampling, BeamDecoding(*shared))
        self._decodings: Sequence[Decoding] = (*self._scoring, *self._generating)
        self._overlap = Overlap(scheduler, self._runner, self.sampling)
        self._ahead: ForwardPass | None = None
        """The forward pass that the previous step launched ahead, with overlap scheduling."""
        self._suspects: set[Choice] = set()
        """Sequences rewound after a failed pass. Each runs alone until it has caught up."""
        self._requests.on_retire.append(self._suspects.discard)

    @property
    def idle(self) -> bool:
        return self._requests.idle

    def decodings_for(self, request: Request) -> list[Decoding]:
        """Return each scoring decoding that serves the request, then the last generating one."""
        generating = [each for each in self._generating if each.serves(request)]
        return [*(each for each in self._scoring if each.serves(request)), generating[-1]]

    def add(self, state: RequestState) -> None:
        if not self._requests.live:
            self._ahead = None
            self._overlap.note_idle()
        with self._requests.isolating(state):
            request = state.request
            self.adapters.check(request.adapter)
            state.decodings = decodings = self.decodings_for(request)
            state.allows_drafts = all(each.allows_drafts for each in decodings)
            state.needs_all_logits = any(each.needs_all_logits(request) for each in decodings)
            first = self._requests.start(state, request.choices[0])
            first.repeatable = (
                request.sampling.seed is not None and not self._backend.batch_invariant
            )
            for decoding in decodings:
                decoding.before_prompt(state, first)
            self.scheduler.add(first)

    def cancel(self, state: RequestState) -> None:
        self._requests.cancel(state)

    def fail(self, state: RequestState, error: Exception) -> None:
        self._requests.fail(state, error)

    def running(self) -> set[RequestState]:
        """Return the requests that have been added and haven't ended, queued ones included."""
        return {*self._requests.live.values()}

    def wait_for_device(self) -> None:
        self._backend.wait()

    def remove_adapter(self, name: str) -> None:
        """Any request that still uses the adapter fails."""
        for state in self.running():
            if state.request.adapter == name:
                self._requests.fail(state, no_such_adapter(name))
        self.adapters.remove(name)

    @torch.inference_mode()
    def step(self) -> list[Outcome]:
        self._throttle.begin_step()
        if resumed := self._throttle.resume():
            for each in self._submit_all(*resumed):
                each.record()
        if ahead := self._ahead:
            self._ahead = None
            self._finish(ahead, is_last=True)
        elif work := self.scheduler.plan():
            drafts = self.sampling.propose(work)
            if self._suspects:
                alone = [item for item in work if item[0] in self._suspects]
                work = [item for item in work if item[0] not in self._suspects]
                self._run_each(alone, drafts)
                work = [item for item in work if item[0] in self._requests.live]
            if work:
                self._finish(self._runner.launch(work, drafts), is_last=not self._suspects)
        for decoding in self._decodings:
            decoding.end_step()
        return self._requests.take_outcomes()

    def _run_each(self, work: Work, drafts: Drafts) -> None:
        for choice, count in work:
            if choice in self._requests.live:
                self._finish(self._runner.launch([(choice, count)], drafts), is_last=False)

    def _finish(self, current: ForwardPass, is_last: bool) -> None:
        """Decode a pass's logits. Only a step's last pass may launch the next pass ahead."""
        self._throttle.note_pass()
        if isinstance(logits := current.logits, Exception):
            self._recover(current, logits)
            return
        ready = self._advance(current, logits)
        # On a GPU the pass is still running here, so the masks fill while it computes.
        started = perf_counter()
        items = self._fill_masks(ready, current, logits)
        self._throttle.mask_seconds += perf_counter() - started
        submitted = self._submit_all(items, logits)
        self._overlap.note_masks(current, started)
        if not submitted:
            return
        if is_last and self._backend.asynchronous:
            self._ahead = self._overlap.launch_after(current, submitted)
        for each in submitted:
            each.wait()
        self._overlap.note_results()
        for each in submitted:
            each.record()
        if any(item.state.grammar for each in submitted for item in each.items):
            self.stats.mask.add(self._throttle.mask_seconds)
        self._throttle.mask_seconds = 0.0

    def _recover(self, failed: ForwardPass, error: Exception) -> None:
        requests = self._requests
        requests.check_device(error)
        # A count of 0 stood for a token on the device, which the host has read by now.
        work = [(choice, count or 1) for choice, count in failed.work if choice in requests.live]
        if len(failed.work) == 1 and work:
            requests.fail(requests.live[work[0][0]], error)
            return
        log.warning("A forward pass failed, so its sequences are retried one by one: %r", error)
        self._suspects.update(self.scheduler.rewind([choice for choice, _ in work]))
        self._run_each([item for item in work if item[0] not in self._suspects], failed.drafts)

    def _advance(self, current: ForwardPass, logits: torch.Tensor) -> list[tuple[Choice, int]]:
        """Mark the pass's tokens as computed. Return each choice to sample, with its first row."""
        requests, cache, ready, end = self._requests, self.scheduler.cache, [], 0
        for (choice, count), span in zip(current.work, current.spans, strict=True):
            end += span.outputs
            if not (state := requests.live.get(choice)):
                continue
            try:
                cache.advance(choice, count)
                if not (count or choice.overruled):
                    cache.accept_draft_token(choice)
                if choice.scores_prompt:
                    state.scorers[choice](state, choice, logits[end - span.outputs : end])
                if choice in requests.live and not choice.pending:
                    self._suspects.discard(choice)
                    row = end - 1 - len(current.drafts.get(choice, ()))
                    if choice.is_branch:
                        continue
                    if choice.generated:
                        ready.append((choice, row))
                    else:
                        ready += [(each, row) for each in self._after_prompt(state, choice)]
            except Exception as error:
                requests.fail(state, error)
        return ready

    def _after_prompt(self, state: RequestState, choice: Choice) -> list[Choice]:
        self.stats.prompt_tokens += len(choice.tokens)
        self.stats.prefix_hit_tokens += choice.cached_tokens or 0
        return state.decodings[-1].after_prompt(state, choice)

    def _fill_masks(
        self, ready: list[tuple[Choice, int]], current: ForwardPass, logits: torch.Tensor
    ) -> list[ChoiceToSample]:
        items = []
        for choice, row in ready:
            if state := self._requests.live.get(choice):
                try:
                    draft = current.drafts.get(choice, [])
                    if rows := current.rows.get(choice) or self._throttle.rows(choice, draft):
                        items.append(ChoiceToSample(state, choice, row, draft, rows))
                    else:
                        self._throttle.defer(choice, logits[row])
                except Exception as error:
                    self._requests.fail(state, error)
        return items

    def _submit_all(self, items: list[ChoiceToSample], logits: torch.Tensor) -> list[Submitted]:
        shares = {decoding: list[ChoiceToSample]() for decoding in self._decodings}
        for item in items:
            for decoding in item.state.decodings:
                shares[decoding].append(item)
        return [each for share in shares.items() for each in self._submit(*share, logits)]

    def _submit(
        self, decoding: Decoding, items: list[ChoiceToSample], logits: torch.Tensor
    ) -> list[Submitted]:
        """A failure is most likely a lack of memory, so each half is then retried alone."""
        if not (items := [item for item in items if not item.state.failed]):
            return []
        try:
            return [decoding.submit(logits, items)]
        except Exception as error:
            if len(items) == 1:
                self._requests.fail(items[0].state, error)
                return []
            self._requests.check_device(error)
            log.warning(
                "Sampling %d sequences failed, so each half is retried: %r", len(items), error
            )
        halves = (items[: len(items) // 2], items[len(items) // 2 :])
        return [each for half in halves for each in self._submit(decoding, half, logits)]
