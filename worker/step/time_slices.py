"""Shares the step thread between the vision tower and the running requests.

OpenMP wants all tensor work on one thread, and transformers' `forward` can't be suspended. So the
tower calls back between its slices of work, and the steps run inside that call.
"""

from collections.abc import Callable
from time import perf_counter

_SLICE_SECONDS = 0.02


class TimeSlices:
    def __init__(self, step: Callable[[], bool], wait: Callable[[], None]) -> None:
        """`step` returns False if it had nothing to do, and `wait` waits for the device."""
        self._step, self._wait = step, wait
        self._due = perf_counter() + _SLICE_SECONDS

    def pause(self) -> None:
        self._wait()  # A GPU would otherwise queue the whole tower before the next step.
        if (began := perf_counter()) < self._due:
            return
        while self._step() and perf_counter() < began + _SLICE_SECONDS:
            pass
        # However long the steps are, the tower gets a third of the time.
        now = perf_counter()
        self._due = now + max(_SLICE_SECONDS, (now - began) / 2)
