import numpy as np
import pytest
import torch

from endstop.contract.request import Sampling
from endstop.worker.cpu.sampler import KernelSampler
from endstop.worker.decode.rows import SamplingRow
from endstop.worker.decode.sampler import Sampler, constrained_logprob_of


@pytest.mark.parametrize("share", [0.003, 0.5, 1])
def test_the_kernel_s_logprobs_are_those_of_plain_torch(share):
    random, width = np.random.default_rng(0), 3001
    logits = torch.from_numpy(random.normal(0, 5, (4, width + 7)).astype(np.float32))
    allowed = random.random((4, 3008)) < share
    allowed[:, 9] = True
    masks = np.packbits(allowed, 1, "little").view(np.int32)
    rows, tokens = [SamplingRow(Sampling(), mask=mask) for mask in masks], torch.full((4,), 9)

    def odds(sampler):
        tables = (each.tolist() for each in sampler.constrained_tables(logits, rows, tokens))
        return [constrained_logprob_of(9, *row) for row in zip(rows, *tables, strict=True)]

    reference = odds(Sampler(width, [5], torch.device("cpu")))
    for found, wanted in zip(odds(KernelSampler(width, [5])), reference, strict=True):
        assert found.value == pytest.approx(wanted.value, abs=1e-4)
        assert list(dict(found.top)) == list(dict(wanted.top))
        assert dict(found.top) == pytest.approx(dict(wanted.top), abs=1e-4)
