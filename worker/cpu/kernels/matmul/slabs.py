"""The product of one slab of inputs and one panel of a matrix, in any storage."""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from endstop.worker.cpu.kernels.jit import Pointer, as_pointer, at, compile_apart, variable
from endstop.worker.cpu.kernels.matmul.matrix import BFLOAT16, BFLOAT16_DOT, FLOAT16, FLOAT32
from endstop.worker.cpu.kernels.matmul.quantised import multiply_groups
from endstop.worker.cpu.kernels.tile import COLUMNS, multiply
from endstop.worker.cpu.kernels.vectors import LANES


def _multiply_slab(
    x: Pointer,
    target: Pointer,
    w: Pointer,
    ahead: Pointer,
    ahead_words: int,
    target_stride: int,
    rows: int,
    depth: int,
    storage: int,
    group: int,
    add: int,
) -> None:
    """With quantised weights, the product is added to `target` whatever `add` says."""
    out, more = (target, target_stride), add != 0
    if storage == BFLOAT16:
        multiply(x, (w, w, variable(LANES)), out, rows, depth, more, (ahead,))
    elif storage == FLOAT16:
        w16, ahead16 = as_pointer(w, np.uint16), as_pointer(ahead, np.uint16)
        halves16 = (w16, at(w16, LANES), variable(COLUMNS))
        multiply(x, halves16, out, rows, depth, more, (ahead16,))
    elif storage == FLOAT32:
        w32, ahead32 = as_pointer(w, np.float32), as_pointer(ahead, np.float32)
        halves32 = (w32, at(w32, LANES), variable(COLUMNS))
        multiply(x, halves32, out, rows, depth, more, (ahead32, at(ahead32, LANES)))
    elif storage == BFLOAT16_DOT:
        pairs, next_pairs = as_pointer(w, np.int32), as_pointer(ahead, np.int32)
        both = (pairs, at(pairs, LANES), variable(COLUMNS))
        fetch = (next_pairs, at(next_pairs, LANES))
        multiply(x, both, out, rows, (depth + 1) // 2, more, fetch)
    else:
        multiply_groups(storage, x, w, out, rows, depth, group, (ahead, ahead_words))


@cache
def multiply_slab() -> Any:
    floats, words = types.CPointer(types.float32), types.CPointer(types.uint32)
    return compile_apart(_multiply_slab, floats, floats, words, words, *[types.int64] * 7)
