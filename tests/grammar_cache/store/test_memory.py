import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.store import memory
from endstop.grammar_cache.store.memory import REFUSAL_SECONDS, MemoryTier


@given(st.lists(st.tuples(st.integers(0, 6), st.none() | st.integers(1, 120))))
def test_it_holds_the_most_recently_used_entries_that_fit(operations):
    tier, recent = MemoryTier(100, lambda _: 0), []
    for key, size in operations:
        held = dict(recent).get(key)
        if size is None:
            assert tier.get(key) == held
        else:
            tier.put(key, size, size)
        if size or held:
            recent = [entry for entry in recent if entry[0] != key] + [(key, size or held)]
        while sum(size for _, size in recent) > 100 and len(recent) > 1:
            del recent[0]
        assert tier.size_bytes == sum(size for _, size in recent)


def test_a_refusal_is_raised_afresh_for_each_caller_until_it_expires(monkeypatch):
    now = 0
    monkeypatch.setattr(memory, "monotonic", lambda: now)
    tier = MemoryTier(100, len)
    tier.refuse("key", BadRequest("No.", code="no"), 10)
    for _ in range(2):
        with pytest.raises(BadRequest) as raised:
            tier.get("key")
        assert (raised.value.message, raised.value.code, raised.value.param) == ("No.", "no", None)
        raised.value.param = "this caller's field"
    now = REFUSAL_SECONDS
    assert tier.get("key") is None
    assert tier.size_bytes == 0


def test_a_new_entry_is_measured_without_all_the_others(monkeypatch):
    monkeypatch.setattr(memory, "monotonic", lambda: 0)
    measured = []
    tier = MemoryTier(1000, lambda value: measured.append(value) or 1)
    for key in range(100):
        tier.put(key, key, 1)
    assert measured == list(range(100))


def test_what_an_entry_gathers_in_use_counts_against_the_bound(monkeypatch):
    now = 0
    monkeypatch.setattr(memory, "monotonic", lambda: now)
    tier = MemoryTier(100, len)
    for key in "abc":
        tier.put(key, [], 10)
    tier.get("b").extend(range(75))
    now = 1
    tier.get("b")
    assert (tier.get("a"), tier.get("c"), tier.size_bytes) == (None, [], 95)
