"""Overlap scheduling: launch the next forward pass before the last one's tokens reach the host.

The host then reads tokens, advances guides and fills masks while the device is busy. A draft has
to follow a token that the host knows, so a pass with drafts stalls the device. The drafter is
charged for the stall, and gets such passes only while its drafts save more time than that.
"""

from time import perf_counter

from endstop.worker.decode.choice import Choice
from endstop.worker.schedule.scheduler import Scheduler
from endstop.worker.step.decoding import Submitted
from endstop.worker.step.model_runner import ForwardPass, ModelRunner, Sampled
from endstop.worker.step.sampling import SampledDecoding


class Overlap:
    def __init__(
        self, scheduler: Scheduler[Choice], runner: ModelRunner, sampling: SampledDecoding
    ) -> None:
        self._scheduler, self._runner, self._sampling = scheduler, runner, sampling
        self._stalling = False
        self._results_at = 0.0

    def launch_after(self, last: ForwardPass, submitted: list[Submitted]) -> ForwardPass | None:
        if drafter := self._sampling.drafter_for(last.work):
            tokens = last.tokens
            # The host doesn't know how much of a draft was accepted until it reads the samples.
            self._stalling = bool(last.drafts) or drafter.is_worth_a_stall(tokens)
            if self._stalling:
                return None
            drafter.earn(tokens)
        for items, samples, _, _ in submitted:
            if samples is not None:
                rows = {
                    item.choice: row
                    for row, item in enumerate(items)
                    if item.choice.generated + 1 < item.state.request.max_tokens
                }
                work = self._scheduler.plan(rows)
                return self._runner.launch(work, {}, Sampled(samples, rows)) if work else None
        return None

    def note_results(self) -> None:
        """The device has finished the last pass, so it is idle unless one was launched ahead."""
        self._results_at = perf_counter()

    def note_masks(self, current: ForwardPass, started: float) -> None:
        """Charge the drafter for any stall. The masks of `current` took from `started` to now."""
        if self._stalling and (drafter := self._sampling.drafter):
            before, masking = started - self._results_at, perf_counter() - started
            drafter.charge_stall(current.tokens, before, masking)
        self._stalling = False

    def note_idle(self) -> None:
        self._stalling = False
