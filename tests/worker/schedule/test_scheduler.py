"""The scheduler and the page pool, with memory that records whose tokens each slot holds."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)

from endstop.worker.schedule.cache import CacheManager
from endstop.worker.schedule.layout import KvShape, StateLayout
from endstop.worker.schedule.pages import PAGE
from endstop.worker.schedule.scheduler import Scheduler
from endstop.worker.schedule.sequence import Sequence

LAYOUT = StateLayout.of({0: KvShape(1, 1)}, {})


class Paging(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(3, 12), sequences=st.integers(1, 6), tokens=st.sampled_from([3, 20, 99])
    )
    def start(self, pages, sequences, tokens):
        self.memory = [[None] * PAGE for _ in range(pages)]
        self.scheduler = Scheduler(CacheManager(LAYOUT, pages, 0, self.copy, tokens), sequences)
        self.pool = self.scheduler.cache.pool
        self.budget = tokens
        self.salts = {}

    def copy(self, source, target):
        self.memory[target] = list(self.memory[source])

    def context(self, sequence, position):
        return self.salts[sequence], sequence.tokens[: position + 1]

    @rule(
        runs=st.lists(
            st.tuples(st.integers(0, 1), st.sampled_from([1, 7, 16])), min_size=1, max_size=3
        ),
        salt=st.sampled_from(["", "tenant"]),
    )
    def add(self, runs, salt):
        sequence = Sequence([token for token, count in runs for _ in range(count)], salt, str(runs))
        self.salts[sequence] = salt
        self.scheduler.add(sequence)

    @precondition(lambda self: self.salts)
    @rule(data=st.data())
    def cancel(self, data):
        self.finish(data.draw(st.sampled_from(list(self.salts))))

    def finish(self, sequence):
        self.scheduler.remove(sequence)
        del self.salts[sequence]

    @rule(forks=st.integers(0, 3), steps=st.sampled_from([1, 2, 17]))
    def step(self, forks, steps):
        for _ in range(steps):
            work = self.scheduler.plan()
            assert bool(work) == bool(self.salts), "it must always make progress"
            assert sum(count for _, count in work) <= self.budget
            for sequence, count in work:
                assert count > 0
                for position in range(sequence.computed, sequence.computed + count):
                    page = sequence.tables[0][position // PAGE]
                    self.memory[page][position % PAGE] = self.context(sequence, position)
            for sequence, count in work:
                self.scheduler.cache.advance(sequence, count)
                if sequence.computed == len(sequence.tokens):
                    self.draw(sequence, forks)
                    forks = 0

    def draw(self, parent, forks):
        children = [Sequence(parent.tokens, self.salts[parent], parent.group) for _ in range(forks)]
        for child in children:
            self.salts[child] = self.salts[parent]
            self.scheduler.fork(parent, child)
        for token, sequence in enumerate([parent, *children]):
            sequence.tokens.append(token)
            if len(sequence.tokens) >= self.pool.size * PAGE:
                self.finish(sequence)

    @invariant()
    def every_sequence_reads_its_own_context(self):
        for sequence in self.salts:
            for position in range(sequence.computed):
                page = sequence.tables[0][position // PAGE]
                assert self.memory[page][position % PAGE] == self.context(sequence, position)

    @invariant()
    def every_page_is_free_or_held_by_those_that_list_it(self):
        held = Counter(page for each in self.salts for table in each.tables for page in table)
        assert all(self.pool.ref_count(page) == held[page] for page in range(self.pool.size))
        assert self.pool.free == self.pool.size - len(held)

    @invariant()
    def no_sequence_is_lost(self):
        listed = [*self.scheduler.running, *self.scheduler.waiting]
        assert Counter(listed) == Counter(list(self.salts))
        assert len(self.scheduler.running) <= self.scheduler.max_sequences


TestPaging = Paging.TestCase
TestPaging.settings = settings(max_examples=200, stateful_step_count=25)


def scheduler_with(pages=100, max_tokens=32):
    return Scheduler(CacheManager(LAYOUT, pages, 0, lambda source, target: None, max_tokens), 8)


def step(scheduler):
    work = scheduler.plan()
    for sequence, count in work:
        scheduler.cache.advance(sequence, count)
        if sequence.computed == len(sequence.tokens):
            sequence.tokens.append(0)
    return [count for _, count in work]


def test_a_long_prompt_is_chunked_beside_a_running_reply():
    scheduler = scheduler_with()
    scheduler.add(Sequence([1, 2]))
    scheduler.add(Sequence([3] * 70))
    assert [step(scheduler) for _ in range(4)] == [[2, 30], [1, 31], [1, 9], [1, 1]]


def test_the_youngest_is_preempted_when_pages_run_out():
    scheduler = scheduler_with(pages=3)
    old, young = Sequence([1] * 16), Sequence([2] * 16)
    scheduler.add(old)
    scheduler.add(young)
    assert [step(scheduler), step(scheduler)] == [[16, 16], [1]]
    assert (scheduler.running, list(scheduler.waiting)) == ([old], [young])


def test_a_prefix_is_reused_only_under_its_own_salt():
    scheduler = scheduler_with(max_tokens=64)
    computed = []
    for salt in ("a", "b", "a"):
        scheduler.add(sequence := Sequence([5] * 32, salt))
        computed += step(scheduler)
        scheduler.remove(sequence)
    assert computed == [32, 32, 1]


def test_a_short_prompt_does_not_wait_for_long_ones():
    scheduler = scheduler_with()
    for token in (1, 2):
        scheduler.add(Sequence([token] * 500, group=str(token)))
    assert step(scheduler) == [32]
    scheduler.add(Sequence([3] * 10, group="short"))
    assert step(scheduler) == [22, 10]


@pytest.mark.parametrize("pages", [100, 16], ids=["no place", "no pages"])
def test_a_large_group_gives_way_to_a_small_one(pages):
    scheduler = scheduler_with(pages)
    for token in range(40):
        scheduler.add(Sequence([token], group="large"))
    for _ in range(20):
        step(scheduler)
    assert len(scheduler.running) == 8
    scheduler.add(small := Sequence([99] * 5, group="small"))
    for _ in range(3):
        step(scheduler)
    assert len(small.tokens) == 8


def test_a_prompt_that_needs_the_whole_pool_is_overtaken_only_for_a_while():
    scheduler = scheduler_with(pages=6, max_tokens=128)
    scheduler.add(Sequence([1], group="first"))
    step(scheduler)
    scheduler.add(large := Sequence([2] * 90, group="large"))
    for turn in range(100):
        scheduler.add(Sequence([3], group=str(turn)))
        step(scheduler)
        if large.computed:
            break
        scheduler.remove(scheduler.running[0])
    assert 10 < turn < 99
