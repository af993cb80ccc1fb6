"""Times forward passes of each size on this device. The times decide how long drafts may be."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from endstop.worker.model.batch import Batch, Model

_TRIALS = 3
# A token's cost goes on falling for a while after passes become compute-bound, and drafts for many
# sequences pay only by that fall. So larger sizes are timed too, as long as that is quick.
_FEWEST_TIMED, _FEWEST_IF_QUICK = 16, 64
_SLOW_SECONDS = 0.25  # The first trial may compile a kernel. Later trials stop at this total.
_VERY_SLOW_SECONDS = 1.0  # If one token takes this long, fewer sizes are timed.


def measure_passes(
    model: Model, wait: Callable[[], None], max_tokens: int, largest: int
) -> list[float]:
    """Return a pass's seconds for 0 to `max_tokens` tokens. Call it before any KV page is used.

    Passes are timed at growing sizes until they are compute-bound, and no longer memory-bound, or
    until they reach `largest`. From there on, each token costs the same.
    """
    sizes, seconds = [1], [_time(model, wait, 1)]
    growth = 2 if seconds[0] < _VERY_SLOW_SECONDS else 8
    while (size := growth * sizes[-1]) <= min(max_tokens, largest):
        fewest = _FEWEST_IF_QUICK if seconds[-1] < _SLOW_SECONDS else _FEWEST_TIMED
        if size > fewest and min(seconds[-2:]) >= 2 * min(seconds):
            break
        sizes.append(size)
        seconds.append(_time(model, wait, size))
    # Other work on the machine only ever adds time, and no pass takes longer than a larger one.
    seconds = [min(seconds[index:]) for index in range(len(sizes))]
    counts = np.arange(max_tokens + 1)
    passes = np.interp(counts, sizes, seconds) * np.maximum(counts / sizes[-1], 1)
    table: list[float] = passes.tolist()
    return table


def _time(model: Model, wait: Callable[[], None], tokens: int) -> float:
    batch = Batch.dummy(tokens, len(model.state.layout.groups))
    trials: list[float] = []
    while len(trials) < _TRIALS and sum(trials[1:]) < _SLOW_SECONDS:
        started = perf_counter()
        model.forward(batch)
        wait()
        trials.append(perf_counter() - started)
    return min(trials)
