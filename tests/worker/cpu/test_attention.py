"""The CPU's attention against plain torch, at sizes that cross every tile, block and slab."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from endstop.worker.cpu.modules import CpuState, KernelLinears, shared_prefixes
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.model.state import FP8, AttentionParams, TorchState
from endstop.worker.schedule.layout import NO_WINDOW, KvShape, StateLayout
from endstop.worker.schedule.pages import PAGE, pages_for
from tests.worker.model.images import in_images

DTYPES = [torch.float32, torch.float16, FP8]


def kernel_state(layout, pages, dtype, threads=2):
    state = CpuState(layout, pages, 0, KernelLinears(threads, 1), dtype)
    state.pages[:] = 255  # the NaNs that a failed request may leave behind
    return state


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=30)
@example([(1100, 70), (511, 2)], 2, 3, 64, 530, 5.0, True, 0)
@example([(500, 70), (3, 40)], 1, 3, 8, 20, 0.0, True, 33)
@given(
    st.lists(st.tuples(st.integers(0, 1200), st.integers(1, 70)), min_size=1, max_size=3),
    st.integers(1, 3),
    st.sampled_from([1, 3, 7]),
    st.sampled_from([8, 64, 80, 256, 512]),
    st.sampled_from([1, 20, 530, NO_WINDOW]),
    st.sampled_from([0.0, 2.0]),
    st.booleans(),
    st.sampled_from([0, 0, 7, 70]),
)
def test_attention_matches_torch(
    dtype, sequences, kv_heads, group, size, window, softcap, has_sinks, image
):
    torch.manual_seed(size)
    needs = [pages_for(past + new) for past, new in sequences]
    free = random.Random(0).sample(range(sum(needs)), sum(needs))
    tables = [[free.pop() for _ in range(need)] for need in needs]
    layout, lost = StateLayout.of({0: KvShape(kv_heads, size, window)}, {}), sum(needs)
    layout = replace(layout, kv_scales={0: (2**-8, 4.0)})  # Keys saturate, and values underflow.
    kernel = kernel_state(layout, lost + 1, dtype)
    reference = TorchState(layout, lost, 0, FP8 if dtype == FP8 else torch.float32, "cpu")
    heads = (kv_heads * group, kv_heads, kv_heads)
    sinks = torch.randn(heads[0]) * 3 if has_sinks else None
    params = AttentionParams(3 / size**0.5, softcap, sinks, bidirectional=image > 0)

    def still_held(table, past):
        gone = max(past + 1 - window, 0) // 16
        return [lost] * gone + table[gone:]

    pairs = list(zip(sequences, tables, strict=True))
    for spans in (
        [TokenSpan([0] * past, 0, [table], 0) for (past, _), table in pairs if past],
        [TokenSpan([0] * new, past, [still_held(table, past)], 0) for (past, new), table in pairs],
    ):
        if spans:
            batch = in_images(Batch.of(spans), image or 5)
            query, *kv = (torch.randn(len(batch.tokens), count, size) for count in heads)
            kernel.begin(batch).write(0, *kv)
            rounded = (each.half().float() if dtype == torch.float16 else each for each in kv)
            reference.begin(batch).write(0, *rounded)
            results = [state.begin(batch).attend(0, query, params) for state in (kernel, reference)]
            torch.testing.assert_close(*results, atol=5e-5, rtol=0)


@settings(max_examples=60)
@example([(0, 70, 3, 1)] * 16, 3, NO_WINDOW, torch.float16, 1)
@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 70), st.integers(0, 40), st.integers(1, 20)),
        min_size=2,
        max_size=16,
    ),
    st.sampled_from([1, 3]),
    st.sampled_from([600, NO_WINDOW, NO_WINDOW]),
    st.sampled_from(DTYPES),
    st.integers(1, 2),
)
def test_sharing_a_prefix_changes_no_bit(sequences, group, window, dtype, threads):
    """Each sequence has some pages of one of two prompts, then its own past, then new tokens."""
    torch.manual_seed(0)
    layout = StateLayout.of({0: KvShape(2, 24, window)}, {})
    state = kernel_state(layout, 140 + 4 * len(sequences), dtype, threads)
    prompts = [list(range(70)), list(range(70, 140))]
    written = [TokenSpan([0] * 70 * PAGE, 0, [table], 0) for table in prompts]
    spans = []
    for index, (prompt, shared, past, new) in enumerate(sequences):
        table = prompts[prompt][:shared] + list(range(140 + 4 * index, 144 + 4 * index))
        written.append(TokenSpan([0] * (past + new), shared * PAGE, [table], 0))
        spans.append(TokenSpan([0] * new, shared * PAGE + past, [table], 0))
    batch = Batch.of(written)
    state.begin(batch).write(0, *torch.randn(2, len(batch.tokens), 2, 24))

    queries = [torch.randn(len(span.tokens), 2 * group, 24) for span in spans]
    params = AttentionParams(0.5)
    together = state.begin(Batch.of(spans)).attend(0, torch.cat(queries), params)
    alone = [
        state.begin(Batch.of([span])).attend(0, query, params)
        for span, query in zip(spans, queries, strict=True)
    ]
    assert torch.equal(together, torch.cat(alone))


def test_sequences_with_the_same_prompt_become_neighbours():
    tables = np.array([[[1, 2, 3, 4, 5], [1, 6, 7, 8, 9], [1, 2, 3, 4, 10], [1, 6, 7, 8, 9]]])
    [order] = shared_prefixes(tables, np.array([70, 70, 70, 40]))
    assert order[:, 0].tolist() == [0, 2, 1, 3]
    assert order[[1, 3], 1].tolist() == [64, 32]
    assert order[2, 1] <= PAGE
