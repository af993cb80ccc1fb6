"""Gives images to transformers' text modules, which know nothing of them, by forward hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from endstop.worker.model.images import ImageInputs
from endstop.worker.model.inspection import by_layer, state_layout
from endstop.worker.model.program import Rope

BIDIRECTIONAL = "endstop_bidirectional"
"""This attribute marks the attention modules in which a token sees up to its `last_seen`."""
Place = Callable[[torch.Tensor, int], None]
"""Does a `program.PlaceImages`, given the hidden states and the level."""


class ImageHooks:
    def __init__(self, module: Any, images: ImageInputs) -> None:
        self._place: Place | None = None
        self._rope_axes: torch.Tensor | None = None
        decoder, layout = module.base_model, state_layout(module)
        sources = [module.get_input_embeddings()]
        if images.depth > 1:
            sources += decoder.layers[: images.depth - 1]
        for level, source in enumerate(sources):
            source.register_forward_hook(partial(self._place_level, level))
        if images.mrope_section:
            axes = images.rope_axes(decoder.rotary_emb.inv_freq)
            decoder.rotary_emb.register_forward_hook(partial(self._rotate, axes))
        for layer, attention in by_layer(module, "Attention").items():
            if images.is_bidirectional(layout.kv[layout.kv_owners[layer]]):
                setattr(attention, BIDIRECTIONAL, True)

    @contextmanager
    def giving(self, place: Place, rope_axes: torch.Tensor) -> Iterator[None]:
        """A forward pass inside this has images. `rope_axes` is as in `Batch`."""
        self._place, self._rope_axes = place, rope_axes
        try:
            yield
        finally:
            self._place = self._rope_axes = None

    def _place_level(self, level: int, _: Any, __: Any, hidden: torch.Tensor) -> None:
        if self._place:
            self._place(hidden[0], level)

    def _rotate(self, axes: torch.Tensor, module: Any, _: Any, cos_sin: Any) -> Any:
        if self._rope_axes is None:
            return cos_sin
        rope = Rope(module.inv_freq.float(), module.attention_scaling, axes)
        angles, dtype = rope.angles(self._rope_axes).repeat(1, 2)[None], cos_sin[0].dtype
        return tuple((each * rope.scaling).to(dtype) for each in (angles.cos(), angles.sin()))
