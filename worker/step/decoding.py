"""The interface between the step loop and each way of using a request's logits.

A request has one decoding that generates its tokens, by sampling or by beam search. It may also
have decodings that score known tokens. A new decoding is a subclass, listed in `EngineCore`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from endstop.contract.request import Request
from endstop.contract.stats import WorkerStats
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.sampler import Sampler
from endstop.worker.step.request_table import ChoiceToSample, RequestState, RequestTable
from endstop.worker.step.throttle import Throttle


class Submitted(NamedTuple):
    """Work that has been queued on the device. The core calls `wait`, and then `record`."""

    items: list[ChoiceToSample]
    samples: torch.Tensor | None = None
    """A token for each of the items' rows, still on the device. Only sampling has these."""
    wait: Callable[[], object] = lambda: None
    record: Callable[[], None] = lambda: None


@dataclass(eq=False)
class Decoding:
    """The hooks are in the order in which a request meets them."""

    _requests: RequestTable
    _sampler: Sampler
    _stats: WorkerStats
    _throttle: Throttle

    allows_drafts = False

    def serves(self, request: Request) -> bool:
        return True

    def check(self, request: Request, max_model_len: int, vocab_size: int) -> None:
        """Raise `BadRequest` if the request can't be run. This is called on the event loop."""

    def needs_all_logits(self, request: Request) -> bool:
        """If False, the model may skip the logits that a mask rules out."""
        return True

    def before_prompt(self, state: RequestState, first: Choice) -> None:
        """Prepare the sequence that is about to compute the prompt."""

    def after_prompt(self, state: RequestState, first: Choice) -> list[Choice]:
        """Return the choices that continue the prompt. Scoring decodings aren't asked."""
        return [first]

    def submit(self, logits: torch.Tensor, items: list[ChoiceToSample]) -> Submitted:
        """Queue the device's work. The core retries a failure, so it must change no choice."""
        return Submitted(items)

    def end_step(self) -> None:
        """Do any work that needs the results of the whole step."""

    def forget(self, state: RequestState, sequence: Choice) -> None:
        """Drop whatever is kept for a sequence that has ended or was cancelled."""
