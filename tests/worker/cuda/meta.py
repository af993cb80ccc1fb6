"""The Triton backend on the meta device, where reading a value, and so any sync, is an error."""

import pytest
import torch
from triton.runtime.jit import KernelInterface

from endstop.worker.cuda.backend import TritonBackend
from endstop.worker.cuda.matmul import products
from endstop.worker.cuda.matmul.checks import Checks
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.model.inspection import state_layout
from endstop.worker.options import WorkerOptions
from endstop.worker.schedule.pages import pages_for


def divert_launches(patch: pytest.MonkeyPatch, launch):
    """`launch` is given each kernel and its arguments. What needs values is taken to be true."""

    def bind(kernel, grid):
        return lambda *args, **named: launch(kernel, *args, **named)

    patch.setattr(KernelInterface, "__getitem__", bind)
    patch.setattr(Checks, "passes", lambda *_: True)
    patch.setattr("endstop.worker.cuda.state.can_chunk", lambda *_: True)
    patch.setattr(products, "torch_gives_float32", lambda *_: True)


def meta_model(weights, images=None):
    backend = TritonBackend(WorkerOptions(max_model_len=4096))
    backend.device, layout = torch.device("meta"), state_layout(weights.module)
    fill = weights.fill_small_tensors

    def fill_with_scalars(device):
        """Loading reads these, and no pass does."""
        fill(device)
        for layer in weights.module.modules():
            if hasattr(layer, "layer_scalar"):
                layer.layer_scalar = torch.tensor(0.5)

    weights.fill_small_tensors = fill_with_scalars
    backend.read_weights(weights, images)
    return backend.uncaptured_model(layout, 1024, 64)


def batch_of(model, spans, tokens):
    tables = [range(pages_for(900 + tokens))] * len(model.state.layout.groups)
    return Batch.of([TokenSpan([0] * tokens, 900, tables, 1)] * spans)
