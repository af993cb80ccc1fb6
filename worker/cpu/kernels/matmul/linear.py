"""Linear layers over packed weights, summed in float32, with a LoRA term for each run of rows."""

import numba
import numpy as np

from endstop.worker.cpu.kernels.elementwise import Norm, glu
from endstop.worker.cpu.kernels.jit import (
    Floats,
    Pointer,
    Record,
    Records,
    as_pointer,
    at,
    call,
    kernel,
    routine,
    variable,
)
from endstop.worker.cpu.kernels.matmul.staging import stage
from endstop.worker.cpu.kernels.tile import BLOCK, COLUMNS, SLAB, SLAB_FLOATS, STRIDE
from endstop.worker.cpu.kernels.vectors import LANES, load, splat, store
from endstop.worker.model.batch import Indices

NO_NORM: Norm = (np.empty(0, np.float32), 0.0)
Lora = tuple[Indices, Floats]
"""(start, stop, adapter) per run of up to BLOCK rows, and `x @ down.T` [slabs, rows, STRIDE]."""


@routine
def share_of(count: int, thread: int, threads: int) -> tuple[int, int]:
    return count * thread // threads, count * (thread + 1) // threads


@routine
def _multiply_panel(
    x: tuple[Pointer, int],
    matrix: Record,
    panel: int,
    following: int,
    out: tuple[Pointer, int],
    rows: int,
    add: bool,
) -> None:
    """`x` is the staged slabs and their stride. The panel `following` is prefetched."""
    words, storage = as_pointer(matrix.address, np.uint32), matrix.storage
    if storage >= 0 and not add:
        for row in range(rows):
            for lane in range(0, COLUMNS, LANES):
                store(at(out[0], row * out[1] + lane), splat(0.0))
    for part in range((matrix.inputs + SLAB - 1) // SLAB):
        slab, depth = at(x[0], part * x[1]), min(SLAB, matrix.inputs - part * SLAB)
        start, more = part * matrix.slab_words, np.int64(add or part > 0)
        w = at(words, panel * matrix.panel_words + start)
        ahead = at(words, following * matrix.panel_words + start)
        length = min(matrix.slab_words, matrix.panel_words - start)
        call(
            matrix.multiply,
            (slab, out[0], w, ahead, length, out[1], rows, depth, storage, matrix.group, more),
        )


@routine
def reduce_share(
    x: Floats, norm: Norm, records: Records, lora: Lora, work: Floats, thread: int
) -> None:
    """Compute LoRA's shrink, `x @ down.T`, for this thread's share of the runs."""
    runs, reduced = lora
    scratch = at(work, thread * work.shape[1])
    slabs = at(scratch, SLAB_FLOATS)
    for run in range(thread, len(runs), len(work)):
        top, rows, down = runs[run, 0], runs[run, 1] - runs[run, 0], records[2 * runs[run, 2] - 1]
        for row in range(rows):
            stage(at(x, (top + row) * x.shape[1]), norm, down, at(slabs, row * STRIDE), scratch)
        for panel in range(down.panels):
            slab, column = divmod(panel * COLUMNS, SLAB)
            target = (
                at(reduced, (slab * reduced.shape[1] + top) * STRIDE + column),
                variable(STRIDE),
            )
            staged = (slabs, variable(SLAB_FLOATS))
            _multiply_panel(staged, down, panel, panel + 1, target, rows, variable(False))


@routine
def linear_share(
    x: Floats,
    norm: Norm,
    records: Records,
    lora: Lora,
    out: Floats,
    add: bool,
    work: Floats,
    thread: int,
) -> None:
    """Compute this thread's share of the panels, for all the rows."""
    matrix, (runs, reduced), out_stride = records[0], lora, out.shape[1]
    first, last = share_of(matrix.panels, thread, len(work))
    sums = at(work, thread * work.shape[1])
    slabs = at(sums, SLAB_FLOATS)
    blocks = (len(x) + BLOCK - 1) // BLOCK
    for block in range(blocks):
        top = len(x) * block // blocks
        rows = len(x) * (block + 1) // blocks - top
        for row in range(rows if first < last else 0):
            stage(at(x, (top + row) * x.shape[1]), norm, matrix, at(slabs, row * STRIDE), sums)
        for index in range(first, last):
            panel = index
            following = index + 1 if index + 1 < last else first if block + 1 < blocks else index
            if matrix.chosen:
                chosen = as_pointer(matrix.chosen, np.int64)
                panel, following = chosen[index], chosen[following]
            if matrix.gated:
                target = (sums, variable(COLUMNS))
            else:
                target = (at(out, top * out_stride + panel * COLUMNS), out_stride)
            staged = (slabs, variable(SLAB_FLOATS))
            _multiply_panel(staged, matrix, panel, following, target, rows, add)
            for run in range(len(runs) if len(records) > 1 else 0):
                start, stop = max(runs[run, 0], top), min(runs[run, 1], top + rows)
                if start < stop:
                    _multiply_panel(
                        (at(reduced, start * STRIDE), reduced.shape[1] * STRIDE),
                        records[2 * runs[run, 2]],
                        panel,
                        following,
                        (at(target[0], (start - top) * target[1]), target[1]),
                        stop - start,
                        variable(True),
                    )
            if matrix.bias:
                bias = at(as_pointer(matrix.bias, np.float32), panel * COLUMNS)
                for row in range(rows):
                    for lane in range(0, COLUMNS, LANES):
                        total = at(target[0], row * target[1] + lane)
                        store(total, load(total) + load(at(bias, lane)))
            if matrix.gated:
                for row in range(rows):
                    gate, up = load(at(sums, row * COLUMNS)), load(at(sums, row * COLUMNS + LANES))
                    store(at(out, (top + row) * out_stride + panel * LANES), glu(gate, up, matrix))


@kernel(parallel=True)
def linear(
    x: Floats, norm: Norm, records: Records, lora: Lora, out: Floats, add: bool, work: Floats
) -> None:
    """Normalise and multiply, then set `out` to the result or its GLU, or add to `out`.

    Rows of `x` may be longer than the matrix's inputs. Rows of `out` must hold whole panels.
    """
    (gain, epsilon), (runs, reduced) = norm, lora
    if len(runs) and len(records) > 1:
        for thread in numba.prange(len(work)):
            reduce_share(x, (gain, epsilon), records, (runs, reduced), work, variable(thread))
    for thread in numba.prange(len(work)):
        linear_share(x, (gain, epsilon), records, (runs, reduced), out, add, work, variable(thread))
