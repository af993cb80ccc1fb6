"""Each part has a process of its own, and shares independent work among more.

A process gives all of the card back when it ends, and a fault of the device ends only that one.
Triton compiles in one thread, and its cache on disk is shared by all.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from time import perf_counter
from typing import Any, TypeVar

import psutil
import torch

from endstop.worker.resources import free_memory, usable_cores

T = TypeVar("T")


def run_part(name: str, part: Callable[[], None], seconds: float) -> bool:
    """Run one part, and return whether it passed in time."""
    print(f"\n## {name}\n", flush=True)
    started, process = perf_counter(), get_context("spawn").Process(target=part)
    process.start()
    process.join(seconds)
    verdict = "passed" if process.exitcode == 0 else "FAILED"
    if process.is_alive():
        verdict = "RAN OUT OF TIME"
        parent = psutil.Process(process.pid)
        for each in (*parent.children(recursive=True), parent):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.join()
    print(f"\n{name} {verdict} after {perf_counter() - started:.0f} s.", flush=True)
    return verdict == "passed"


def free_bytes(device: str) -> int:
    return torch.cuda.mem_get_info()[0] if device == "cuda" else free_memory()


def room_for(size: int, device: str) -> int:
    """How many processes can run at once, if each needs this much of the device and of the host."""
    return max(min(min(free_bytes(device), free_memory()) // size, usable_cores()), 1)


def in_parallel(work: Callable[[Any], T], items: Sequence[Any], processes: int) -> Iterator[T]:
    with ProcessPoolExecutor(processes, get_context("spawn"), max_tasks_per_child=1) as pool:
        yield from pool.map(work, items)
