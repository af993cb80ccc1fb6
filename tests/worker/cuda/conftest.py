"""These tests run on a GPU, or else in Triton's interpreter on the CPU."""

from dataclasses import replace
from functools import cache

import pytest
import torch

pytest.importorskip("triton")

from triton import language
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


def remember_types(patch):
    """It spends much of the rest describing the same few types, again for each operation."""
    blocks, tensors, in_numpy = {}, {}, {}

    def block(self, element_ty, shape, real=language.block_type.__init__):
        key = (element_ty.name, type(shape), *[getattr(side, "value", side) for side in shape])
        if key not in blocks:
            real(self, element_ty, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key].copy()

    def tensor(self, handle, type, real=language.tensor.__init__):
        if type.name not in tensors:
            real(self, None, type)
            tensors[type.name] = vars(self)
        self.__dict__ = tensors[type.name] | {"handle": handle}

    def numpy_type(type, real=interpreting._get_np_dtype):
        if type.name not in in_numpy:
            in_numpy[type.name] = real(type)
        return in_numpy[type.name]

    patch.setattr(language.block_type, "__init__", block)
    patch.setattr(language.tensor, "__init__", tensor)
    patch.setattr(interpreting, "_get_np_dtype", numpy_type)


@pytest.fixture(scope="module")
def interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            skip_idle_work(patch)
            remember_types(patch)
            # The interpreter runs a launch's programs one by one.
            patch.setattr(tiling, "_WANTED_PROGRAMS", 8)
            patch.setattr(tiling, "_FEWEST_KEYS", 16)
        yield
