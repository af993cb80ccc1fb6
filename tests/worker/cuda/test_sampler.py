"""The sampling kernel against transformers' processors, and how often it reads the logits."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpreterBuilder

from endstop.contract.request import Sampling
from endstop.worker.cuda import sampler
from endstop.worker.cuda.sampler import TritonSampler
from endstop.worker.decode.rows import FAILED, SamplingRow
from endstop.worker.decode.sampler import Sampler
from tests.worker.cuda.models import DEVICE, GPU, INTERPRETED
from tests.worker.decode.test_sampler import EXTREMES, WIDTH, check_draws, mask_of, rows

pytestmark = INTERPRETED
QWEN3 = Sampling(0.6, top_p=0.95, top_k=20)


@pytest.fixture(scope="module")
def kernel():
    """A row is several tiles, and a top_k of 900 is more than one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "_TILE", 512)
        yield TritonSampler(WIDTH, [], DEVICE)


@settings(max_examples=200 if GPU else 15)
@given(st.lists(rows(), min_size=1, max_size=3), st.integers(0, 99))
def test_each_row_draws_from_the_reference_distribution(kernel, batch, seed):
    check_draws(kernel, batch, seed, DEVICE)


@pytest.mark.parametrize("sampling", [QWEN3, Sampling(1, top_p=0.3), Sampling(1, top_k=700)])
@pytest.mark.parametrize("levels", [1, 6])
def test_ties_at_the_edge_are_all_kept_as_in_torch(kernel, sampling, levels):
    logits = torch.randint(levels, (6, WIDTH), generator=torch.Generator().manual_seed(0)).float()
    batch = [
        SamplingRow(sampling, number) for number in (0.0, 0.1003, 0.3007, 0.6001, 0.9009, 0.9999)
    ]
    expected = Sampler(WIDTH, [], torch.device("cpu")).sample(logits, batch)
    assert kernel.sample(logits.to(DEVICE), batch).tolist() == expected.tolist()


def test_a_bad_row_fails_alone_and_extreme_options_draw_an_allowed_token(kernel):
    allowed = SamplingRow(QWEN3, 1 - 2**-53, mask_of([3, 1400]), history=[3, 1400], prompt_length=2)
    batch = [SamplingRow(QWEN3), SamplingRow(QWEN3, mask=mask_of([]))]
    batch += [replace(allowed, sampling=each) for each in EXTREMES]
    logits = torch.linspace(-30, 30, WIDTH).repeat(len(batch), 1)
    logits[0, 800] = math.nan
    tokens = kernel.sample(logits.to(DEVICE), batch).tolist()
    assert tokens[:2] == [FAILED, FAILED]
    assert set(tokens[2:]) <= {3, 1400}


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    logits = torch.tensor([[0.0, 1, 9, 0, 9]], device=DEVICE)
    assert TritonSampler(4, [2], DEVICE).sample(logits, [SamplingRow(Sampling(0))]).tolist() == [1]


@pytest.mark.skipif(GPU, reason="counts loads in Triton's interpreter")
@pytest.mark.parametrize(
    ("sampling", "spread", "most_others"),
    [(QWEN3, 3, 0.6), (Sampling(1, top_p=0.95), 3, 1.5), (Sampling(1, top_p=0.95), 0.5, 2.6)],
)
def test_a_real_vocabulary_is_read_in_under_four_passes(sampling, spread, most_others, monkeypatch):
    """The candidates are read too, and a flat row has nearly as many of those as tokens."""
    width, loads, load = 151_936, [], InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *others):
        if pointers.get_element_ty().is_fp32():
            loads.append(pointers.data[mask.data.astype(bool)].ravel())
        return load(builder, pointers, mask, *others)

    monkeypatch.setattr(sampler, "_TILE", 8192)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    logits = torch.randn(1, width, generator=torch.Generator().manual_seed(0)) * spread
    row = SamplingRow(
        replace(sampling, repetition_penalty=1.05), 0.37, history=[5, 9], prompt_length=1
    )
    token = TritonSampler(width, [], DEVICE).sample(logits, [row])
    assert token == Sampler(width, [], DEVICE).sample(logits, [row])
    addresses = np.concatenate(loads)
    reads = np.count_nonzero(addresses - np.uint64(logits.data_ptr()) < logits.nbytes)
    assert 3 * width <= reads <= 3.1 * width
    assert len(addresses) - reads <= most_others * width
