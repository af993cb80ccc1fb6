"""Returns freed memory to the system. Otherwise glibc keeps what a large request once used."""

import ctypes
import platform
import threading
import time
from collections import deque

import psutil

_PERIOD_SECONDS = 2
_GROWTH_BYTES = 16 * 2**20
_HISTORY_SAMPLES = 30


def start_trimming() -> None:
    if platform.libc_ver()[0] == "glibc":
        threading.Thread(target=_trim, name="endstop-trim", daemon=True).start()


def _trim() -> None:
    """Calls `malloc_trim` whenever the process's RSS is well above its recent minimum."""
    libc, process, held = ctypes.CDLL(None), psutil.Process(), deque[int](maxlen=_HISTORY_SAMPLES)
    while True:
        held.append(process.memory_info().rss)
        if held[-1] > min(held) + _GROWTH_BYTES:
            libc.malloc_trim(0)
        time.sleep(_PERIOD_SECONDS)
