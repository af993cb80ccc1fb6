"""Slices the norms, RoPE and residual sums of a large image, inside transformers' own code.

One of a tower's activations can have 300 MB, and a CPU takes a tenth of a second to add two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_SLICE = 2**21  # elements
_ALONG_A_DIMENSION = {"cat", "stack", "sum", "mean"}
_BY_ROWS = _ALONG_A_DIMENSION | {
    "add",
    "mul",
    "neg",
    "pow",
    "clamp",
    "gelu",
    "layer_norm",
    "embedding",
}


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
        if not (rows := _rows_of(func.__name__, args, kwargs)):
            out = func(*args, **kwargs)
            if isinstance(out, torch.Tensor) and out.numel() > _SLICE // 4:
                self.pause()
            return out
        x, axis, step, operands = rows
        for top in range(0, x.size(axis), step):
            count = min(step, x.size(axis) - top)
            part = func(
                *_cut(args[:operands], axis - x.ndim, top, count), *args[operands:], **kwargs
            )
            if not top:
                out = _empty(
                    (*part.shape[:axis], x.size(axis), *part.shape[axis + 1 :]), part.dtype
                )
            out.narrow(axis, top, count).copy_(part)
            self.pause()
        return out


class _Rows(NamedTuple):
    widest: torch.Tensor
    axis: int
    step: int
    operands: int
    """How many of the first arguments have rows."""


def _rows_of(name: str, args: Any, kwargs: Any) -> _Rows | None:
    """Return how to cut an operation, unless it is small or might mix its rows."""
    if not (args and name in _BY_ROWS):
        return None
    operands = 1 if name == "embedding" else 2
    inputs = args[0] if isinstance(args[0], list | tuple) else args[:operands]
    x = max(filter(torch.is_tensor, inputs), key=lambda each: (each.ndim, each.numel()))
    axes, size = x.ndim - 1, x.numel() * (args[1].shape[1] if name == "embedding" else 1)
    if size <= 4 * _SLICE:
        return None
    if name in _ALONG_A_DIMENSION:
        dimension = kwargs.get("dim", args[1] if len(args) > 1 else 0)
        axes = min(axes, dimension % x.ndim) if isinstance(dimension, int) else 0
    axis = max(range(axes), key=x.size, default=None)
    if axis is None or x.size(axis) == 1:
        return None
    return _Rows(x, axis, max(1, x.size(axis) * _SLICE // size), operands)


def _cut(value: Any, axis: int, top: int, count: int) -> Any:
    """`axis` counts from the end. A tensor that is broadcast along it stays whole."""
    if isinstance(value, list | tuple):
        return [_cut(each, axis, top, count) for each in value]
    if isinstance(value, torch.Tensor) and value.ndim >= -axis and value.size(axis) > 1:
        return value.narrow(axis, top, count)
    return value


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """NumPy asks for huge pages. Freeing small ones would itself outlast a slice."""
    memory = np.empty((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
    return torch.from_numpy(memory).view(dtype)
