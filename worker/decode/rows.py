"""The sampler's inputs for one row of logits: parameters, mask, history and random number."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from endstop.contract.request import Sampling

FAILED = -1
"""The sampler returns this in place of a token if none is allowed or a logit is NaN."""
GREEDY_BELOW = 1e-5
HUGE = 1e9
"""Temperatures and penalty factors are clamped to this, so that no score overflows."""
_NONE = frozenset[int]()


def uniform(seed: int, choice: int, attempt: int, position: int) -> float:
    """Return a random number in [0, 1) from the arguments alone, so batching can't change it."""
    digest = hashlib.blake2b(f"{seed} {choice} {attempt} {position}".encode(), digest_size=8)
    return (int.from_bytes(digest.digest()) >> 11) / 2**53


@dataclass(slots=True)
class SamplingRow:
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

    def suppressed(self, width: int) -> frozenset[int]:
        """Return the tokens that the model's generation config bans, besides the masked ones.

        No token is banned if the mask allows no other, so a constrained reply can always go on.
        """
        tokens, at_start = self.sampling.suppress_tokens, self.sampling.begin_suppress_tokens
        if at_start and len(self.history) + len(self.draft) == self.prompt_length:
            tokens |= at_start
        if self.mask is None or not tokens:
            return tokens
        mask = self.mask.view(np.uint32)[: -(-width // 32)]
        others = mask & mask_without(tokens, len(mask))
        # Grammars seldom allow the control tokens that models suppress, and then need no ban.
        return _NONE if np.array_equal(others, mask) or not others.any() else tokens


@lru_cache(maxsize=16)
def mask_without(tokens: frozenset[int], words: int) -> NDArray[np.uint32]:
    bits = np.ones(32 * words, bool)
    bits[[token for token in tokens if 0 <= token < len(bits)]] = False
    return np.packbits(bits, bitorder="little").view(np.uint32)
