"""Atomic counters that threads share, to hand out tasks and to wait for them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from endstop.worker.cpu.kernels.jit import Pointer, at, primitive, routine
from endstop.worker.cpu.kernels.tile import LINE_WORDS, emit_prefetch

_LINES_AT_ONCE = 8
_PATIENCE = 2**15  # A thread spins this many times (tens of microseconds) before it yields.


@primitive
def next_ticket(_: Any, counter: Any) -> Any:
    """Add one to a counter, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), emit


@primitive
def _read(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8, typ=ir.IntType(64))

    return types.int64(counter), emit


@primitive
def _prefetch(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, args[0])
        return context.get_dummy_value()

    return types.none(pointer), emit


@primitive
def _sched_yield(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.int32(), emit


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
