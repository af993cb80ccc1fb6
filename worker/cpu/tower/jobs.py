"""Describes jobs to the compiled tasks, and runs them on every thread in slices."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types

from endstop.worker.cpu.kernels.jit import (
    Floats,
    Records,
    as_pointer,
    at,
    call,
    compile_apart,
    kernel,
    record,
)
from endstop.worker.cpu.kernels.tickets import next_ticket
from endstop.worker.cpu.kernels.tile import COLUMNS, LINE_WORDS
from endstop.worker.cpu.tower import tasks
from endstop.worker.cpu.tower.product import BLOCK, CHUNK, ROWS, chunks_of, panel_words, tile_words

_SOURCE = hashlib.sha256(
    b"".join(
        Path(__file__).with_name(f"{name}.py").read_bytes()
        for name in ("product", "rounding", "tasks")
    )
).hexdigest()[:12]
_TASKS = ((tasks.pack, tasks.PACK), (tasks.project, tasks.PROJECT), (tasks.attend, tasks.ATTEND))
_SLICE = 2**30  # A thread does this many multiplications in a slice, which takes about 12 ms.
_LEAST_SCRATCH = 2**21  # floats in all, so that NumPy gets huge pages for most of them
_PACKING = 256  # Packing a number takes as long as this many multiplications.


@cache
def _compiled(task: Callable[..., None], job: "np.dtype[np.void]") -> Any:
    task.__qualname__ += f"_{_SOURCE}"  # Numba's cache must notice a change to any of those files.
    arguments = numba.from_dtype(job), types.int64, types.CPointer(types.float32)
    return compile_apart(task, *arguments)


@kernel(parallel=True)
def _share_out(task: int, job: int, counter: Any, stop: int, scratch: Floats) -> None:
    """Threads take tasks as they become free, so one that is descheduled holds up only its own."""
    for thread in numba.prange(len(scratch)):
        number = next_ticket(at(counter, 0))
        while number < stop:
            call(task, (as_pointer(job, np.uint8), number, at(scratch, thread * scratch.shape[1])))
            number = next_ticket(at(counter, 0))


class Panels(NamedTuple):
    """Some packed matrices of one shape, one after another."""

    words: Floats
    columns: int
    inputs: int

    @property
    def address(self) -> int:
        return self.words.ctypes.data


class LayerNorm(NamedTuple):
    gains_and_biases: torch.Tensor
    epsilon: float


class Jobs:
    """The scratch memory is this object's own, so `pause` may run the text model's kernels."""

    def __init__(self, threads: int, pause: Callable[[], None]) -> None:
        self._scratch = _empty(threads, 0)
        self._pause = pause
        for task, job in _TASKS:  # Otherwise the first image would hold up every stream.
            _compiled(task, job)

    def pack(self, x: torch.Tensor, bias: torch.Tensor | None = None, padding: float = 0) -> Panels:
        """`x` is [matrices, columns, inputs], with any strides."""
        x, bias = x.float(), None if bias is None else bias.float().contiguous()
        count, columns, inputs = x.shape
        panels, chunks = count * chunks_of(columns), chunks_of(inputs)
        packed = Panels(_empty(panels, panel_words(chunks)), columns, inputs)
        job = record(tasks.PACK, x=x.data_ptr(), columns=columns, inputs=inputs)
        job["matrix_stride"], job["column_stride"], job["input_stride"] = x.stride()
        job["bias"], job["padding"] = 0 if bias is None else bias.data_ptr(), padding
        job["out"], floats = packed.address, chunks * CHUNK * COLUMNS
        self._run(tasks.pack, job, panels, floats * _PACKING, floats)
        return packed

    def project(
        self,
        x: torch.Tensor,
        first: Panels,
        second: Panels | None = None,
        norm: LayerNorm | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return `second(gelu(first(norm(x)))) + residual`, without the parts that aren't given."""
        rows, width = _rows(x, first.inputs), (second or first).columns
        block = self._block(len(rows))
        out = _empty(-(-len(rows) // ROWS) * ROWS, chunks_of(width) * COLUMNS)
        job = record(tasks.PROJECT, x=rows.data_ptr(), rows=len(rows), block=block)
        job["inputs"], job["out"], job["out_stride"] = first.inputs, out.ctypes.data, out.shape[1]
        job["first"], job["first_panels"] = first.address, chunks_of(first.columns)
        weights, widest = first.columns * first.inputs, first.inputs
        if second:
            job["second"], job["second_panels"] = second.address, chunks_of(width)
            weights, widest = weights + width * second.inputs, max(widest, second.inputs)
        if norm:
            job["norm"], job["epsilon"] = norm.gains_and_biases.data_ptr(), norm.epsilon
        if residual is not None:
            residual = _rows(residual, width)
            job["residual"], job["width"] = residual.data_ptr(), width
        chunks = chunks_of(widest)
        floats = BLOCK * (chunks * CHUNK + LINE_WORDS) + BLOCK // ROWS * tile_words(chunks)
        self._run(tasks.project, job, -(-len(rows) // block), block * weights, floats)
        return torch.from_numpy(out[: len(rows), :width]).contiguous().view(*x.shape[:-1], width)

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Tensors are [heads, patches, head size], but the result has patches first."""
        q = q if q.stride(2) == 1 else q.contiguous()
        (heads, rows, size), keys = q.shape, k.shape[1]
        parts = [
            (self.pack(some, padding=-torch.inf), self.pack(values.mT))
            for some, values in zip(k.split(tasks.KEYS, 1), v.split(tasks.KEYS, 1), strict=True)
        ]
        table = np.array([(a.address, b.address, chunks_of(a.columns)) for a, b in parts], np.int64)
        out = _empty(rows, heads * size)
        job = record(tasks.ATTEND, q=q.data_ptr(), rows=rows, heads=heads, size=size, scale=scale)
        job["head_stride"], job["row_stride"], job["group"] = *q.stride()[:2], heads // len(k)
        job["parts"], job["part_count"], job["out"] = table.ctypes.data, len(parts), out.ctypes.data
        job["block"] = block = self._block(rows)
        floats = BLOCK * (3 + 2 * tasks.SCORES_STRIDE + 2 * (size + CHUNK + LINE_WORDS))
        self._run(tasks.attend, job, heads * -(-rows // block), block * keys * size * 3, floats)
        return torch.from_numpy(out).view(rows, heads, size)

    def _block(self, rows: int) -> int:
        """Return the rows of a task: whole tiles, and few enough that each thread has some."""
        return max(ROWS, min(BLOCK, -(-rows // (len(self._scratch) * ROWS)) * ROWS))

    def _run(
        self, task: Callable[..., None], job: Records, count: int, cost: int, floats: int
    ) -> None:
        """Run `count` tasks, each of `cost` multiplications, with `floats` of scratch memory."""
        threads, address = len(self._scratch), _compiled(task, job.dtype).address
        if floats > self._scratch.shape[1]:
            floats = max(floats, _LEAST_SCRATCH // threads)
            self._scratch = _empty(threads, floats + -floats % LINE_WORDS)
        step = threads * max(1, _SLICE // cost)
        for start in range(0, count, step):
            counter, stop = np.array([start]), min(start + step, count)
            _share_out(address, job.ctypes.data, counter, stop, self._scratch)
            self._pause()


def _rows(x: torch.Tensor, width: int) -> torch.Tensor:
    """The tasks check nothing, so a tensor of another shape or dtype must not reach them."""
    if x.shape[-1] != width or x.dtype != torch.float32:
        raise ValueError(f"expected float32 rows of {width}, not {x.dtype} of {tuple(x.shape)}")
    return x.contiguous().view(-1, width)


def _empty(rows: int, columns: int) -> Floats:
    """Allocate on a cache line. NumPy asks for huge pages, which spare most page faults."""
    memory = np.empty(rows * columns + LINE_WORDS, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + rows * columns].reshape(rows, columns)
