"""Pools for real models' shapes, in 16 bits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop.contract.errors import StartupError
from endstop.worker.schedule.hybrid_cache import HybridCacheManager
from endstop.worker.schedule.layout import NO_WINDOW, DeltaShape, KvShape, StateLayout
from endstop.worker.schedule.pages import PAGE
from endstop.worker.sizing import PoolSizer

KIB, GIB = 2**10, 2**30
LLAMA_8B = StateLayout.of(dict.fromkeys(range(32), KvShape(8, 128)), {})
GEMMA_3_27B = StateLayout.of(
    {layer: KvShape(16, 128, NO_WINDOW if layer % 6 == 5 else 1024) for layer in range(62)}, {}
)
QWEN_3_5_9B = StateLayout.of(
    dict.fromkeys(range(3, 32, 4), KvShape(4, 256)),
    {layer: DeltaShape(16, 32, 128, 128, 4) for layer in range(32) if layer % 4 != 3},
)


def page_bytes(layout):
    return layout.page_size(lambda shape: 2 * PAGE * shape.kv_heads * shape.head_size * 2)


def sequence_bytes(layout, max_len, max_tokens):
    return layout.pages_needed(max_len, max_tokens) * page_bytes(layout) + layout.slot_bytes


def sized(layout, room, max_len, sequences=64, asked=False):
    return PoolSizer(layout, page_bytes(layout), max_len, sequences, 2048).divide(room, asked, list)


def test_gemma_3_27b_pays_for_only_its_full_layers_as_the_context_grows():
    half, whole = (sequence_bytes(GEMMA_3_27B, tokens, 1) for tokens in (2**16, 2**17))
    assert (whole - half) / 2**16 == 80 * KIB
    assert whole / 2**17 < 84 * KIB
    assert sized(GEMMA_3_27B, 12 * GIB, 2**17).max_len == 2**17


def test_a_llama_has_one_page_table_and_no_slots():
    assert len(LLAMA_8B.groups) == 1
    assert sized(LLAMA_8B, 2 * GIB, 8192) == (2 * GIB // (128 * KIB * PAGE), 0, 8192)


def test_a_hybrid_with_room_runs_a_full_batch_beside_snapshots():
    pages, slots, max_len = sized(QWEN_3_5_9B, 40 * GIB, 2**18)
    cache = HybridCacheManager(QWEN_3_5_9B, pages, slots, None, 2048)
    assert (max_len, cache.max_sequences >= 64, slots > cache.max_sequences) == (2**18, True, True)


def test_slots_give_way_to_a_context_only_if_it_was_asked_for():
    room = sequence_bytes(QWEN_3_5_9B, 2**18, 2048)
    assert sized(QWEN_3_5_9B, room, 2**18, asked=True)[1:] == (1, 2**18)
    default = sized(QWEN_3_5_9B, room, 2**18)
    assert default.slots > 16
    assert 2**17 < default.max_len < 2**18


@pytest.mark.parametrize("layout", [LLAMA_8B, GEMMA_3_27B, QWEN_3_5_9B])
def test_too_little_room_is_an_error_that_names_the_setting(layout):
    with pytest.raises(StartupError, match="lower --max-model-len"):
        sized(layout, GIB, 2**17, asked=True)
    with pytest.raises(StartupError, match="room for 0 tokens"):
        sized(layout, KIB, 2**17)


@given(
    st.sampled_from([LLAMA_8B, GEMMA_3_27B, QWEN_3_5_9B]),
    st.integers(GIB // 8, 80 * GIB),
    st.integers(1, 2**18),
    st.integers(1, 256),
)
def test_the_pools_fit_their_room_and_hold_a_longest_sequence(layout, room, context, sequences):
    pages, slots, max_len = sized(layout, room, context, sequences)
    assert pages * page_bytes(layout) + slots * layout.slot_bytes <= room
    assert pages >= layout.pages_needed(max_len, 2048)
    assert bool(slots) == bool(layout.recurrent)
    assert 0 < max_len <= context
    if room >= PoolSizer(layout, page_bytes(layout), context, sequences, 2048).wanted_bytes():
        assert max_len == context
