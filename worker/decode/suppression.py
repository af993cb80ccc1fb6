"""Applies `suppress_tokens` and `begin_suppress_tokens` from a model's generation config."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from endstop.worker.decode.rows import Row

_NONE = frozenset[int]()


def suppressed(row: Row, width: int) -> frozenset[int]:
    """Return the tokens to ban in a row, besides those that its mask rules out.

    No token is banned if the mask allows no other token, so a constrained reply can always go on.
    """
    options = row.sampling
    tokens = options.suppress_tokens
    if options.begin_suppress_tokens and len(row.history) + len(row.draft) == row.prompt_length:
        tokens |= options.begin_suppress_tokens
    if row.mask is None or not tokens:
        return tokens
    mask = row.mask.view(np.uint32)[: -(-width // 32)]
    others = mask & mask_without(tokens, len(mask))
    # Grammars seldom allow the control tokens that models suppress, and then need no ban.
    return _NONE if np.array_equal(others, mask) or not others.any() else tokens


@lru_cache(maxsize=16)
def mask_without(tokens: frozenset[int], words: int) -> NDArray[np.uint32]:
    bits = np.ones(32 * words, bool)
    bits[[token for token in tokens if 0 <= token < len(bits)]] = False
    return np.packbits(bits, bitorder="little").view(np.uint32)
