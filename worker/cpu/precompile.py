"""Compile the kernels for the commonest kind of model, so that its first start needn't.

Run as `python -m worker.cpu.precompile`, on the kind of CPU that will serve.
"""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from worker.batch import Batch, Span
from worker.cpu.model import kernel_model
from worker.cpu.sampler import KernelSampler
from worker.cpu.vectors import HAS_AVX2


@torch.inference_mode()
def main() -> None:
    config = AutoConfig.for_model(
        "llama", vocab_size=8, hidden_size=64, intermediate_size=64, num_hidden_layers=1
    )
    module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    model = kernel_model(module, pages=1, max_len=16, max_tokens=1, threads=1)
    model.forward(Batch.of([Span([0], 0, [0], 1)]))
    KernelSampler(8, ())


if __name__ == "__main__" and HAS_AVX2:
    main()
