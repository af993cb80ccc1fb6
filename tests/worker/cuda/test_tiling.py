"""How attention is cut: it covers each token's context once, and no block is left to run long."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from endstop.worker.cuda.inputs import padded_size
from endstop.worker.cuda.shared_prefixes import shared_prefixes
from endstop.worker.cuda.tiling import MOST_SPLITS, BlockPlanner
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.schedule.layout import NO_WINDOW, KvShape
from endstop.worker.schedule.pages import PAGE, pages_for
from loadtest.gpu.attention import pages_read
from tests.worker.model.images import in_images


def table_of(number, path, past, new):
    """A path is the (branch, pages) of each stretch that the sequence may share with others."""
    table = np.arange(pages_for(past + new)) + (number + 1 << 40)
    start, owner = 0, 0
    for branch, pages in path:
        end, owner = min(start + pages, past // PAGE), hash((owner, branch, pages)) % 2**24
        table[start:end] = np.arange(start, end) + (owner << 14)
        start = end
    return table


def planned(sequences, kv_heads=8, group=4, window=NO_WINDOW, shares=True, image=0):
    """Each sequence is its cached tokens, its new tokens and the stretches of its path."""
    batch = Batch.of(
        [
            TokenSpan([0] * new, past, [table_of(number, path, past, new)], 1)
            for number, (past, new, *path) in enumerate(sequences)
        ]
    )
    batch = in_images(batch, image) if image else batch
    shape, size = KvShape(kv_heads, 128, window), padded_size(len(batch.tokens))
    planner = BlockPlanner(shape, kv_heads * group, torch.bfloat16, size, len(sequences), image > 0)
    prefixes = shared_prefixes(batch, [NO_WINDOW]) if shares else ()
    return batch, planner, *planner.plan(batch, prefixes)


SEQUENCES = st.builds(
    lambda past, new, path: (past, new, *path),
    st.integers(0, 900) | st.integers(0, 10**5),
    st.sampled_from([1, 1, 1, 2, 5, 9, 150]),
    st.lists(st.sampled_from([(0, 9), (0, 9), (1, 40), (2, 2000)]), max_size=4),
)


@example(
    [(10**5, 1, (0, 2000), (n % 2, 2000), (n % 4, 2000)) for n in range(16)], 1, 1, NO_WINDOW, 0
)
@example([(999, 7, (0, 9), (n % 2, 9), (n % 128, 9)) for n in range(256)], 32, 4, NO_WINDOW, 0)
@example([(900 + 9 * n, 2, (0, 9), (1, 40)) for n in range(30)], 8, 4, 1024, 0)
@example([(900, 1120), (0, 300), (903, 5)], 1, 4, 1024, 1120)
@given(
    st.lists(SEQUENCES, min_size=1, max_size=40),
    st.sampled_from([1, 8, 32]),
    st.sampled_from([1, 4, 7, 20]),
    st.sampled_from([1, 1024, NO_WINDOW]),
    st.sampled_from([0, 0, 256]),
)
def test_blocks_cover_each_context_once_within_a_graphs_bounds(
    sequences, kv_heads, group, window, image
):
    plan = planned(sequences, kv_heads, group, window, image=image)
    batch, planner, by_tiling, merges, readers = plan
    splits_of = [[] for _ in batch.tokens]
    for tiling, most, blocks in zip(planner.tilings, planner.most_blocks, by_tiling, strict=True):
        assert len(blocks) <= most
        for top, count, origin, span, begin, end, part, splits in blocks.tolist():
            assert 0 < count <= tiling.block_tokens
            if splits:
                assert batch.bounds[span] <= top < top + count <= batch.bounds[span + 1]
                rows = [(top + step, origin + step, step * splits) for step in range(count)]
            else:
                rows, pages = readers[top : top + count].tolist(), slice(begin // PAGE, end // PAGE)
                for owner in batch.bounds.searchsorted([row[0] for row in rows], "right") - 1:
                    assert np.array_equal(*(batch.tables[n][0][pages] for n in (owner, span)))
            assert begin > batch.positions[batch.bounds[span]] - window  # The span holds the pages.
            for token, position, row in rows:
                assert position == batch.positions[token]
                splits_of[token].append((begin, end, None if splits == 1 else part + row))
    parts = {}
    for token, position in enumerate(batch.positions.tolist()):
        begins, ends, rows = zip(*sorted(splits_of[token]), strict=True)
        first = max(position + 1 - window, 0)
        assert begins[0] <= first <= batch.last_seen[token] < ends[-1]
        assert np.maximum(ends[:-1], first).tolist() == np.maximum(begins[1:], first).tolist()
        parts |= {} if rows == (None,) else {token: list(rows)}
    assert parts == {token: [*range(at, at + count)] for token, at, count in merges.tolist()}
    rows = [row for each in parts.values() for row in each]
    assert len(merges) <= planner.most_merges
    assert len(readers) <= planner.most_readers
    assert merges[:, 2].max(initial=0) <= MOST_SPLITS
    assert len(set(rows)) == len(rows)
    assert max(rows, default=0) < planner.most_parts


def test_one_long_context_in_a_full_batch_is_split_and_the_rest_are_not():
    _, _, (blocks, _), merges, _ = planned([(100_000, 1)] + [(1000, 1)] * 255)
    assert merges.tolist() == [[0, 0, 32]]
    assert np.max(blocks[:, 5] - blocks[:, 4]) < 3200


def test_sixteen_tokens_of_a_prompts_chunk_share_each_read_beside_single_tokens():
    _, _, (narrow, wide), *_ = planned([(8000, 64)] + [(1000, 1)] * 100)
    assert (set(narrow[:, 1]), set(wide[:, 1])) == ({1}, {16})
    assert np.sum(wide[:, 5] - wide[:, 4]) <= 4 * 8064


@pytest.mark.parametrize(
    ("sequences", "window", "together", "apart"),
    [
        ([(1499, 1, (0, 87))] * 256, NO_WINDOW, 16 * 87 + 256 * 108 / PAGE, 256 * 1500 / PAGE),
        ([(1499, 1, (0, 87))] * 256, 1024, (16 * 916 + 256 * 108) / PAGE, 256 * 1024 / PAGE),
        # Sixteen requests have an instruction of 87 pages, a document of 40 and four beams each.
        ([(2047, 1, (0, 87), (n // 4, 40)) for n in range(64)], NO_WINDOW, 348 + 640 + 64, 8192),
        # A sequence that leaves the instruction early doesn't shorten it for the others.
        ([(1599, 1, (0, 10), (n > 0, 77)) for n in range(32)], NO_WINDOW, 20 + 154 + 493, 3200),
        ([(1599, 1, (0, 7))] * 64, NO_WINDOW, 6400, 6400),
    ],
)
def test_shared_pages_are_read_once_for_sixteen_tokens(sequences, window, together, apart):
    plans = [planned(sequences, window=window, shares=shares) for shares in (True, False)]
    assert [pages_read(by_tiling) for _, _, by_tiling, *_ in plans] == [together, apart]
