import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from endstop.contract.request import Sampling
from endstop.worker.cpu.sampler import KernelSampler
from endstop.worker.decode.rows import FAILED, SamplingRow, uniform
from endstop.worker.decode.sampler import Sampler

WIDTH = 1500
SAMPLER = Sampler(WIDTH, [], torch.device("cpu"))
tokens = st.integers(0, WIDTH - 1)


def mask_of(allowed):
    bits = np.zeros(-(-WIDTH // 32) * 32, np.uint8)
    bits[list(allowed)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def reference(logits, row):
    """Probabilities by transformers' processors, and OpenAI's formula for its penalties."""
    options, scores = row.sampling, logits[None, :WIDTH].double()
    for token, bias in options.logit_bias:
        scores[0, token] += bias
    seen = torch.tensor([[*row.history, *row.draft]], dtype=torch.int64)
    scores = RepetitionPenaltyLogitsProcessor(options.repetition_penalty)(seen, scores)
    for token, count in Counter(seen[0, row.prompt_length :].tolist()).items():
        scores[0, token] -= options.presence_penalty + options.frequency_penalty * count
    for token in range(WIDTH):
        masked = row.mask is not None and not int(row.mask[token // 32]) >> token % 32 & 1
        if masked or token in row.banned:
            scores[0, token] = -math.inf
    if options.temperature == 0:
        return (scores == scores.max()).double()[0]
    for warper in (
        TemperatureLogitsWarper(options.temperature),
        MinPLogitsWarper(options.min_p),
        TopKLogitsWarper(options.top_k or WIDTH),
        TopPLogitsWarper(options.top_p),
    ):
        scores = warper(seen, scores)
    return scores.softmax(1)[0]


@st.composite
def rows(draw):
    sampling = Sampling(
        temperature=draw(st.sampled_from([0.0, 0.3, 1.0, 2.0])),
        top_p=draw(st.sampled_from([1.0, 0.99, 0.5, 0.01])),
        top_k=draw(st.sampled_from([0, 1, 7, 900, 5000])),
        min_p=draw(st.sampled_from([0.0, 0.05])),
        presence_penalty=draw(st.sampled_from([0.0, 2.0, -1.0])),
        frequency_penalty=draw(st.sampled_from([0.0, 0.7, -2.0])),
        repetition_penalty=draw(st.sampled_from([1.0, 1.8, 0.5])),
        logit_bias=tuple(draw(st.dictionaries(tokens, st.floats(-9, 9), max_size=5)).items()),
    )
    reply, draft = (draw(st.lists(st.integers(0, 20), max_size=most)) for most in (30, 3))
    allowed = draw(st.none() | st.sets(tokens, min_size=3, max_size=40))
    return SamplingRow(
        sampling,
        draw(st.floats(0, 1, exclude_max=True)),
        allowed and mask_of(allowed),
        draw(st.sets(tokens, max_size=2)),
        [*range(15, 600), *reply],
        585,
        draft,
    )


def check_draws(sampler, batch, seed, device="cpu"):
    logits = torch.randn(len(batch), WIDTH + 9, generator=torch.Generator().manual_seed(seed)) * 2
    logits[:, WIDTH:] = 50  # padding
    given = logits.to(device, copy=True)
    for index, token in enumerate(sampler.sample(given, batch).tolist()):
        row = batch[index]
        chances = reference(logits[index], row)
        assert chances[token] > 0
        assert chances[:token].sum() - 1e-4 <= row.uniform <= chances[: token + 1].sum() + 1e-4
        assert sampler.sample(given[index, None], [row]).tolist() == [token]
    assert torch.equal(given.cpu(), logits)


@settings(max_examples=150)
@given(st.lists(rows(), min_size=1, max_size=5), st.integers(0, 99))
def test_each_row_draws_from_the_reference_distribution_whatever_its_batch(batch, seed):
    check_draws(SAMPLER, batch, seed)


def test_seeded_numbers_are_uniform_and_depend_on_every_part():
    numbers = [uniform(7, 0, 0, position) for position in range(20_000)]
    assert np.histogram(numbers, 10, (0, 1))[0] == pytest.approx([2000] * 10, abs=150)
    keys = [(1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1), (-1, 0, 0, 0)]
    assert len({uniform(*key) for key in keys}) == 5


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(1, top_p=0.5, top_k=3, min_p=0.1)])
def test_a_nan_or_an_empty_mask_fails_that_row_alone(sampling):
    logits = torch.zeros(3, WIDTH)
    logits[0, 800] = math.nan
    batch = [
        SamplingRow(sampling),
        SamplingRow(sampling, mask=mask_of([])),
        SamplingRow(sampling, mask=mask_of([9])),
    ]
    assert SAMPLER.sample(logits, batch).tolist() == [FAILED, FAILED, 9]


EXTREMES = [
    Sampling(1e-30),
    Sampling(1e-5),
    Sampling(1e300),
    Sampling(1, top_p=1e-300),
    Sampling(1, min_p=1),
    Sampling(1, repetition_penalty=1e-300),
    Sampling(1, repetition_penalty=1e300),
]


@pytest.mark.parametrize("sampling", EXTREMES)
def test_extreme_options_still_draw_an_allowed_token(sampling):
    logits = torch.linspace(-30, 30, WIDTH)[None]
    for number in (0, 1 - 2**-53):
        row = SamplingRow(sampling, number, mask_of([3, 1400]), history=[3, 1400], prompt_length=2)
        assert SAMPLER.sample(logits, [row]).item() in (3, 1400)


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    sampler = Sampler(4, [2], torch.device("cpu"))
    assert sampler.sample(torch.tensor([[0.0, 1, 9, 0, 9]]), [SamplingRow(Sampling(0))]).item() == 1


def test_logprobs_are_finite():
    logits = torch.full((1, WIDTH), -math.inf)
    logits[0, 4] = 0
    (entry,) = SAMPLER.logprobs(logits, [5], [2])
    assert (entry.value, [value for _, value in entry.top]) == (-9999, [0, -9999])


@settings(max_examples=150)
@given(st.lists(st.tuples(rows(), st.booleans()), min_size=1, max_size=5), st.integers(0, 9))
def test_the_cpu_kernel_draws_what_torch_does(drawn, seed):
    batch = [
        replace(row, sampling=Sampling(row.sampling.temperature)) if plain else row
        for row, plain in drawn
    ]
    logits = torch.randn(len(batch), WIDTH + 40, generator=torch.Generator().manual_seed(seed)) * 3
    logits[:, 3] = 50  # which is unused
    logits[0, 9] = (0, torch.nan, torch.inf, -torch.inf)[seed % 4]
    if batch[0].mask is not None:
        batch[0].mask[0] |= 1 << 9
    # Rounding can move a draw only at an edge, and the extremes are edges.
    batch = [replace(row, uniform=0.001 + row.uniform * 0.99) for row in batch]
    ours, theirs = KernelSampler(WIDTH, [3]), Sampler(WIDTH, [3], torch.device("cpu"))
    assert ours.sample(logits[:, :-7], batch).tolist() == theirs.sample(logits, batch).tolist()
