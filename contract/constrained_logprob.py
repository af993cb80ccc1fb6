"""A token's logprob under the grammar's mask, for `field_report`."""

from dataclasses import dataclass

from endstop.contract.events import Logprob


@dataclass(frozen=True)
class ConstrainedLogprob(Logprob):
    """`value` and `top` are normalised over the allowed tokens. The fields below are not."""

    allowed: float = 1.0
    """The model's total probability of the tokens that the mask allowed."""
    masked: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens that the mask ruled out, with their probabilities."""
