"""What the core asks of a way to choose tokens: sampling, or beam search."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from endstop.worker.decode.choice import Choice
from endstop.worker.decode.rows import Row
from endstop.worker.step.jobs import Job


@dataclass(slots=True)
class ChoiceToSample:
    """A choice that gets its next tokens from this pass."""

    state: Job
    choice: Choice
    first_row: int
    """In the pass's logits."""
    draft: list[int]
    rows: list[Row]
    """One for the next token, and one after each draft token that the constraint allows."""


class Submitted(NamedTuple):
    """Draws that the device is working on."""

    items: list[ChoiceToSample]
    samples: torch.Tensor | None
    """A token for each of their rows, on the device. None if the host will choose them."""
    wait: Callable[[], object]
    record: Callable[[], None]


class Decoding(Protocol):
    def begin(self, state: Job, first: Choice) -> list[Choice]:
        """`first` has read the prompt. Return the choices that draw from its last logits."""

    def submit(self, logits: torch.Tensor, items: list[ChoiceToSample]) -> Submitted:
        """Queue the device's share of the work. If this raises, no choice has changed."""
