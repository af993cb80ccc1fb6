"""Atomic counters that threads share, to hand out tasks and to wait for them."""

from typing import Any

from llvmlite import ir
from numba import types

from endstop.worker.cpu.kernels.jit import Pointer, at, routine, simple_primitive
from endstop.worker.cpu.kernels.tile import LINE_WORDS, emit_prefetch

_LINES_AT_ONCE = 8
_PATIENCE = 2**15  # A thread spins this many times (tens of microseconds) before it yields.


def _emit_increment(builder: Any, counter: Any) -> Any:
    return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "acq_rel")


def _emit_read(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8, typ=ir.IntType(64))


next_ticket = simple_primitive(_emit_increment, types.int64, types.CPointer(types.int64))
"""Adds one to a counter, and returns its previous value."""
_read = simple_primitive(_emit_read, types.int64, types.CPointer(types.int64))
_prefetch = simple_primitive(emit_prefetch, types.none, types.CPointer(types.uint32))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


@routine
def claim(counter: Pointer) -> bool:
    """Return True only to the first thread that asks."""
    return bool(_read(counter) == 0 and next_ticket(counter) == 0)


@routine
def wait_for(counter: Pointer, count: int, ahead: Pointer, words: int) -> None:
    """Wait until the counter reaches `count`, and meanwhile fetch up to `words` from `ahead`."""
    fetched = readings = 0
    while _read(counter) < count:
        if fetched < words:
            for _ in range(_LINES_AT_ONCE):
                _prefetch(at(ahead, fetched))
                fetched += LINE_WORDS
        elif readings < _PATIENCE:
            readings += 1
        else:
            _sched_yield()  # The awaited thread may have been descheduled.
