"""What the worker knows of each token of an answer, for `field_report`."""

from dataclasses import dataclass

from endstop.contract.events import Logprob


@dataclass(frozen=True)
class ConstrainedLogprob(Logprob):
    """`value` and `top` are among the tokens that the mask allowed. Other fields are unmasked."""

    allowed: float = 1.0
    """The model's probability of all the tokens that the mask allowed."""
    masked: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens that it didn't allow, with their probabilities."""
