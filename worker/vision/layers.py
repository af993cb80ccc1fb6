"""The products and the attention of a vision tower, in slices between which streams can run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface

from endstop.worker.vision.large_tensors import SlicedOperations

TOWER_ATTENTION = "endstop_tower"
Forward = Callable[..., torch.Tensor]

# A tower is given one image at a time, with no padding, so its attention needs no mask. With
# "flash" in the name transformers builds none, but it would refuse to construct a model with it.
_UNMASKED_ATTENTION = "endstop_tower_flash"
_MLPS = ("mlp", "feed_forward")
# A slice has this many multiplications, which take about 10 ms on a GPU or on each CPU thread.
_GPU_SLICE, _THREAD_SLICE = 2**39, 2**29
_FEWEST_ROWS = 32  # With fewer, a product is bound by reading its weights.


class TowerLayers:
    """The plain path, which runs on any device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.pause: Callable[[], None] = lambda: None
        """This is called after each slice of work. It may run the text model, or raise."""
        self._on_cpu, self._since_pause = device.type == "cpu", 0
        self._slice = _THREAD_SLICE * torch.get_num_threads() if self._on_cpu else _GPU_SLICE

    def slices(self, pause: Callable[[], None]) -> AbstractContextManager[Any]:
        """Return the context in which to run the tower, so that it calls `pause`."""
        operations = SlicedOperations(pause)
        self.pause = operations.pause if self._on_cpu else pause
        return operations if self._on_cpu else nullcontext()

    def weight_bytes(self, stored: torch.dtype) -> float:
        """Return the bytes that `adopt` keeps for each weight that was stored in this dtype."""
        return self.dtype.itemsize

    def adopt(self, module: Any, name: str = "") -> None:
        """Take over transformers' modules, whose tensors are on the device, as they were stored."""
        module.tower_layers = self
        if hasattr(module, "config"):
            module.config._attn_implementation = _UNMASKED_ATTENTION
        if type(module).__name__ == "Gemma4VisionModel":
            module.register_forward_pre_hook(_without_padding, with_kwargs=True)
        if forward := self._fused(module) or self._as_product(module):
            module.forward = forward
            for parameter in module.parameters():  # Transformers still asks for their dtype.
                parameter.data = parameter.new_empty(0, dtype=self.dtype)
            return
        if name in _MLPS:  # An MLP's wide activations then exist for only a slice of the rows.
            weights = max(each.numel() for each in module.parameters())
            module.forward = partial(self._by_rows, module.forward, weights)
        # Buffers keep their dtype, since RoPE's frequencies need all of float32's bits.
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.to(self.dtype)
        for child_name, child in module.named_children():
            self.adopt(child, child_name)

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Tensors are [heads, patches, head size], but the result has patches first."""
        heads, patches, size = q.shape
        if len(k) < heads:
            k, v = (each.repeat_interleave(heads // len(k), 0) for each in (k, v))
        # A slice is several whole heads, or else some rows of one.
        rows = max(_FEWEST_ROWS, self._slice // (2 * patches * size))
        together, out = max(1, rows // patches), q.new_empty(patches, heads, size)
        for head in range(0, heads, together):
            some = slice(head, head + together)
            keys, values = k[None, some].contiguous(), v[None, some].contiguous()
            for top in range(0, patches, rows):
                part = functional.scaled_dot_product_attention(
                    q[None, some, top : top + rows], keys, values, scale=scale
                )
                out[top : top + rows, some] = part[0].transpose(0, 1)
                self._did(2 * patches * part.numel())
        return out

    def _fused(self, module: Any) -> Forward | None:
        """Return a function that replaces this module and all of its children, if there is one."""
        return None

    def _product(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Forward:
        weight, bias = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        product = partial(functional.linear, weight=weight, bias=bias)
        return partial(self._by_rows, product, weight.numel())

    def _as_product(self, module: Any) -> Forward | None:
        if not isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
            return None
        bias = None if module.bias is None else module.bias.detach()
        product = self._product(module.weight.detach().flatten(1), bias)
        if isinstance(module, nn.Linear):
            return product
        return partial(_embed_patches, product, module.kernel_size)

    def _by_rows(self, forward: Forward, weights: int, x: torch.Tensor) -> torch.Tensor:
        """Apply a function of each row, which multiplies it by this many weights."""
        rows, step = x.flatten(0, -2), max(_FEWEST_ROWS, self._slice // weights)
        out = forward(rows[:step])
        if len(rows) > step:
            first, out = out, out.new_empty(len(rows), out.shape[1])
            out[:step] = first
        for top in range(step, len(rows), step):
            self._did(step * weights)
            out[top : top + step] = forward(rows[top : top + step])
        self._did(min(step, len(rows)) * weights)
        return torch.unflatten(out, 0, x.shape[:-1])

    def _did(self, multiplications: int) -> None:
        """A pause waits for a GPU, so there it comes only after half a slice of work."""
        self._since_pause += multiplications
        if self._on_cpu or 2 * self._since_pause >= self._slice:
            self._since_pause = 0
            self.pause()


def _embed_patches(product: Forward, sides: tuple[int, ...], pixels: torch.Tensor) -> torch.Tensor:
    """A convolution whose stride is its size is a product with each patch's pixels."""
    for axis, side in enumerate(sides, 2):
        pixels = pixels.unfold(axis, side, side)
    patches = pixels.movedim(1, 1 + len(sides)).flatten(1 + len(sides))
    return product(patches).movedim(-1, 1)


def _without_padding(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Gemma 4's processor adds patches at position -1, up to a fixed number. Nothing sees them."""
    patches = int((kwargs["pixel_position_ids"][0, :, 0] >= 0).sum())
    names = ("pixel_values", "pixel_position_ids")
    return args, kwargs | {name: kwargs[name][:, :patches] for name in names}


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or len(query) > 1:
        raise ValueError("a tower attends within one image, with no mask")
    return module.tower_layers.attend(query[0], key[0], value[0], scaling)[None], None


for _name in (TOWER_ATTENTION, _UNMASKED_ATTENTION):
    AttentionInterface.register(_name, _attention)
