"""These tests run on a GPU, or else in Triton's interpreter on the CPU."""

from dataclasses import replace
from functools import cache

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime import interpreter as interpreting

from endstop.worker.cuda import tiling


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def skip_idle_work(patch):
    """The interpreter spends half its time on two things that change no result."""
    builder, executor = interpreting.interpreter_builder, interpreting.GridExecutor
    # It computes overflow checks, and drops them unless it is debugging.
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    # It patches the language at each call of a helper, where once in a launch is enough.
    patch.setattr(interpreting, "_patch_lang", once := cache(interpreting._patch_lang))

    def launch(*args, real=executor.__call__, **named):
        once.cache_clear()
        return real(*args, **named)

    patch.setattr(executor, "__call__", launch)


@pytest.fixture(scope="module")
def interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            skip_idle_work(patch)
            # The interpreter runs a launch's programs one by one.
            patch.setattr(tiling, "_WANTED_PROGRAMS", 8)
            patch.setattr(tiling, "_FEWEST_KEYS", 16)
        yield
