"""How attention is cut: it covers each token's context once, and no block is left to run long."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from endstop.worker.cuda.inputs import padded_size
from endstop.worker.cuda.tiling import BlockPlanner
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.schedule.layout import NO_WINDOW, KvShape
from endstop.worker.schedule.pages import pages_for


def planned(sequences, kv_heads=8, group=4, window=NO_WINDOW):
    batch = Batch.of(
        [TokenSpan([0] * n, past, [range(pages_for(past + n))], 1) for past, n in sequences]
    )
    shape, size = KvShape(kv_heads, 128, window), padded_size(len(batch.tokens))
    planner = BlockPlanner(shape, kv_heads * group, torch.bfloat16, size, len(sequences))
    return batch, planner, *planner.plan(batch)


@given(
    st.lists(
        st.tuples(st.integers(0, 900) | st.integers(0, 10**5), st.sampled_from([1, 1, 5, 9, 150])),
        min_size=1,
        max_size=40,
    ),
    st.sampled_from([1, 8, 32]),
    st.sampled_from([1, 4, 7, 20]),
    st.sampled_from([1, 1024, NO_WINDOW]),
)
def test_blocks_cover_each_context_once_within_a_graphs_bounds(sequences, kv_heads, group, window):
    batch, planner, by_tiling, merges = planned(sequences, kv_heads, group, window)
    ranges, parts = [[] for _ in batch.tokens], {}
    for tiling, most, blocks in zip(planner.tilings, planner.most_blocks, by_tiling, strict=True):
        assert len(blocks) <= most
        for top, count, origin, span, begin, end, part, splits in blocks.tolist():
            assert batch.bounds[span] <= top < top + count <= batch.bounds[span + 1]
            assert (origin, count <= tiling.block_tokens) == (batch.positions[top], True)
            for step in range(count):
                ranges[top + step].append((begin, end))
                if splits > 1:
                    parts.setdefault(top + step, []).append(part + step * splits)
    for position, each in zip(batch.positions.tolist(), ranges, strict=True):
        assert each[0][0] <= max(position + 1 - window, 0) <= position < each[-1][1]
        assert [end for _, end in each[:-1]] == [begin for begin, _ in each[1:]]
    assert parts == {token: [*range(at, at + count)] for token, at, count in merges.tolist()}
    rows = [row for each in parts.values() for row in each]
    assert len(merges) <= planner.most_merges
    assert len(set(rows)) == len(rows)
    assert max(rows, default=0) < planner.most_parts


def test_one_long_context_in_a_full_batch_is_split_and_the_rest_are_not():
    _, _, (blocks, _), merges = planned([(100_000, 1)] + [(1000, 1)] * 255)
    assert merges.tolist() == [[0, 0, 32]]
    assert np.max(blocks[:, 5] - blocks[:, 4]) < 3200


def test_sixteen_tokens_of_a_prompts_chunk_share_each_read_beside_single_tokens():
    _, _, (narrow, wide), _ = planned([(8000, 64)] + [(1000, 1)] * 100)
    assert (set(narrow[:, 1]), set(wide[:, 1])) == ({1}, {16})
    assert np.sum(wide[:, 5] - wide[:, 4]) <= 4 * 8064
