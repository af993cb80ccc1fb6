"""Work that grows with a request runs in a thread, so that the event loop goes on streaming.

The work must be Python, or native code that is brief or releases the GIL.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

LARGE_BYTES = 32 * 1024
"""Below this size, handing work to a thread costs about as much as doing it."""
_HUGE_BYTES = 512 * 1024
"""Above this size, work takes so much memory that it is done for one request at a time."""

request_bytes: ContextVar[int] = ContextVar("request_bytes", default=0)
hold_bytes: ContextVar[Callable[[int], None]] = ContextVar("hold_bytes", default=lambda _: None)
"""Counts what a request loads with the bodies in memory, until it ends. May raise `Overloaded`."""

_huge = ThreadPoolExecutor(1, "huge")


async def offload(work: Callable[[], T], size: int | None = None) -> T:
    """`size` is in bytes. Its default is the size of the current request's body."""
    if (size := request_bytes.get() if size is None else size) < LARGE_BYTES:
        return work()
    executor = _huge if size > _HUGE_BYTES else None
    # The context is copied so that the work can read `caller`.
    return await asyncio.get_running_loop().run_in_executor(executor, copy_context().run, work)
