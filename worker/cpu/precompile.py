"""`endstop precompile`: compile the CPU kernels for this machine, and keep them on disk."""

import torch
from transformers import AutoConfig

from endstop.worker.cpu.backend import KernelBackend
from endstop.worker.cpu.kernels.vectors import HAS_AVX2
from endstop.worker.model.batch import Batch
from endstop.worker.model.inspection import state_layout
from endstop.worker.model.modules import ATTENTION
from endstop.worker.options import WorkerOptions
from endstop.worker.weights.random import RandomTensors
from endstop.worker.weights.reader import WeightReader, meta_model_of


@torch.inference_mode()
def precompile() -> None:
    """No kernel depends on a model's shape or on how it is stored, so one tiny model will do."""
    if not HAS_AVX2:
        return
    config = AutoConfig.for_model(
        "llama", vocab_size=8, hidden_size=64, intermediate_size=64, num_hidden_layers=1
    )
    backend, meta_model = KernelBackend(WorkerOptions()), meta_model_of(config, ATTENTION)
    tensors = RandomTensors(meta_model, torch.float32, backend.device)
    backend.read_weights(WeightReader(meta_model, tensors, torch.float32))
    backend.model(state_layout(meta_model), pages=1, slots=0).forward(Batch.dummy(1))
    backend.sampler(8, ())
