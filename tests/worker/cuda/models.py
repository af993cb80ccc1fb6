"""Models on the Triton backend and on plain torch, on a GPU or in Triton's interpreter."""

import pytest
import torch

from endstop.worker.backend import TorchBackend
from endstop.worker.cuda.backend import TritonBackend
from endstop.worker.loading import open_weights
from endstop.worker.model.configs.reading import read_config
from endstop.worker.model.inspection import state_layout
from endstop.worker.options import WorkerOptions

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
INTERPRETED = [
    pytest.mark.usefixtures("interpreter"),
    # NumPy warns of what the kernels compute for padding, and then throw away.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
PAGES, SLOTS = 36, 4


def loaded_backend(kind, folder, dtype=torch.float32, **options):
    backend = kind(WorkerOptions(**options))
    backend.device = DEVICE
    weights = open_weights(folder, read_config(folder, "auto", None), dtype, backend)
    layout = state_layout(weights.module)
    backend.read_weights(weights)
    return backend, layout


def models(folder, dtype=torch.float32, **options):
    """Ours, with no graphs, and the reference in float32."""
    options = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "max_model_len": 64} | options
    ours, layout = loaded_backend(TritonBackend, folder, dtype, **options)
    reference, _ = loaded_backend(TorchBackend, folder, **options)
    return ours.uncaptured_model(layout, PAGES, SLOTS), reference.model(layout, PAGES, SLOTS)
