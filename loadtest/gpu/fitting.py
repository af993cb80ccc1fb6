"""Models and batches, cut down to what the card holds."""

from collections.abc import Callable
from typing import Any

from loadtest.shapes import SHAPES, config_of, weight_bytes

SHORT = 128
_WEIGHTS_SHARE = 0.75  # The rest is for working memory and KV pages.
_LAYER_STEP = 4  # A hybrid has attention in every fourth layer.


def fitted_config(shape: str, weights: str, free: int, **fields: Any) -> Any:
    """The shape, with fewer layers if its weights wouldn't fit."""
    published = SHAPES[shape]["num_hidden_layers"]
    for layers in range(published, _LAYER_STEP - 1, -_LAYER_STEP):
        fields["num_hidden_layers"] = layers
        config = config_of(**SHAPES[shape] | fields)
        if weight_bytes(config, weights) <= _WEIGHTS_SHARE * free:
            if layers < published:
                print(f"This card holds only {layers} of {shape}'s {published} layers.")
            return config
    raise SystemExit(f"error: {free / 2**30:.1f} GiB is too little memory for {shape}")


def fitted_batch(lengths: list[int], fits: Callable[[list[int]], bool]) -> list[int]:
    """The prompts' lengths. Long prompts are halved first, and then the number of prompts."""
    while lengths != [1] and not fits(lengths):
        if len(lengths) == 1:
            lengths = [lengths[0] // 2]
        elif max(lengths) >= 8 * SHORT:
            lengths = [max(length // 2, SHORT) for length in lengths]
        else:
            lengths = lengths[: len(lengths) // 2]
    return lengths
