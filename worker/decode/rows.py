"""The sampler's inputs for one row of logits: parameters, mask, history and random number."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from endstop.contract.request import Sampling

FAILED = -1
"""The sampler returns this in place of a token if none is allowed or a logit is NaN."""
GREEDY_BELOW = 1e-5
HUGE = 1e9
"""Temperatures and penalty factors are clamped to this, so that no score overflows."""


def uniform(seed: int, choice: int, attempt: int, position: int) -> float:
    """Return a random number in [0, 1) from the arguments alone, so batching can't change it."""
    digest = hashlib.blake2b(f"{seed} {choice} {attempt} {position}".encode(), digest_size=8)
    return (int.from_bytes(digest.digest()) >> 11) / 2**53


@dataclass(slots=True)
class Row:
    sampling: Sampling
    uniform: float = 0.0
    mask: NDArray[np.int32] | None = None
    banned: Collection[int] = ()
    history: Sequence[int] = ()
    """The tokens of the prompt and reply. The list may only grow, since the device keeps a copy."""
    prompt_length: int = 0
    draft: Sequence[int] = ()
    """The draft tokens between `history` and this row's position."""

    def allows(self, token: int) -> bool:
        if self.mask is None:
            return token not in self.banned
        return bool(int(self.mask[token // 32]) >> token % 32 & 1)
