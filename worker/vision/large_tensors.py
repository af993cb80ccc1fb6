"""Slices the norms, RoPE and residual sums of a large image, inside transformers' own code.

A tower's activations can have 300 MB, and a CPU takes a tenth of a second for one sum of those.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_SLICE = 2**21  # elements
_ELEMENTWISE = {"add", "mul", "neg", "pow", "clamp", "gelu", "silu", "layer_norm"}
_ALONG_A_DIMENSION = {"cat", "stack", "sum", "mean"}


class SlicedOperations(TorchFunctionMode):
    """Within this context, torch's operations on large tensors run by rows, with pauses."""

    def __init__(self, pause: Callable[[], None]) -> None:
        super().__init__()
        self._pause = pause

    def pause(self) -> None:
        """The text model's steps run outside the context."""
        with torch._C.DisableTorchFunction():
            self._pause()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        axis, rows, size = _rows_of(func.__name__, args, kwargs)
        if size <= 4 * _SLICE:
            out = func(*args, **kwargs)
            if isinstance(out, torch.Tensor) and out.numel() > _SLICE // 4:
                self.pause()
            return out
        step, dimensions = max(1, rows * _SLICE // size), _widest(args, func.__name__).ndim
        for top in range(0, rows, step):
            count = min(step, rows - top)
            cut = _cut(
                args[:1] if func.__name__ == "embedding" else args, axis - dimensions, top, count
            )
            part = func(*cut, *args[len(cut) :], **kwargs)
            if not top:
                out = _empty((*part.shape[:axis], rows, *part.shape[axis + 1 :]), part.dtype)
            out.narrow(axis, top, count).copy_(part)
            self.pause()
        return out


def _widest(args: Any, name: str) -> torch.Tensor:
    inputs = (
        args[0] if isinstance(args[0], list | tuple) else args[: 1 if name == "embedding" else 2]
    )
    tensors = (each for each in inputs if isinstance(each, torch.Tensor))
    return max(tensors, key=lambda each: (each.ndim, each.numel()))


def _rows_of(name: str, args: Any, kwargs: Any) -> tuple[int, int, int]:
    """Return the axis to cut, its length and the operation's elements, or 0s if it can't be cut."""
    if not (args and (name in _ELEMENTWISE | _ALONG_A_DIMENSION or name == "embedding")):
        return 0, 0, 0
    x = _widest(args, name)
    axes, size = x.ndim - 1, x.numel() * (args[1].shape[1] if name == "embedding" else 1)
    if name in _ALONG_A_DIMENSION:
        dimension = kwargs.get("dim", args[1] if len(args) > 1 else 0)
        axes = min(axes, dimension % x.ndim) if isinstance(dimension, int) and x.ndim else 0
    if axes < 1:
        return 0, 0, 0
    axis = max(range(axes), key=x.size)
    return axis, x.size(axis), size


def _cut(value: Any, axis: int, top: int, count: int) -> Any:
    """`axis` counts from the end. A tensor that is broadcast along it stays whole."""
    if isinstance(value, list | tuple):
        return [_cut(each, axis, top, count) for each in value]
    if isinstance(value, torch.Tensor) and value.ndim >= -axis and value.size(axis) > 1:
        return value.narrow(axis, top, count)
    return value


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """NumPy asks for huge pages. Freeing small ones would itself outlast a slice."""
    return torch.from_numpy(np.empty((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(
        dtype
    )
