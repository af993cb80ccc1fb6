"""Any order of requests, cancels, failures and pauses gives each request what it gets alone."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.contract.request import BeamOptions, Request, Sampling, Stops
from endstop.worker.schedule.layout import NO_WINDOW
from endstop.worker.schedule.pages import PAGE
from endstop.worker.schedule.recurrence import NO_STATE
from endstop.worker.step.request_table import RequestState
from tests.worker.engines import Result, run
from tests.worker.step.hash_model import (
    FULL,
    HYBRID,
    POISON,
    WINDOWED,
    Clock,
    Overruling,
    Prophet,
    hash_core,
    layout_of,
    reference_logprobs,
)

LAYOUTS = {
    "full": FULL,
    "windowed": WINDOWED,
    "only a window": layout_of(16),
    "hybrid": HYBRID,
    "hybrid with a window": layout_of(NO_WINDOW, 17, recurrent=True),
}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.1}
MAX_LEN = 128
MOST_STEPS = 5000


class Scenario:
    def __init__(self, layout, random):
        self.layout, self.random = layout, random
        self.tokens = random.choice([5, 20, 64, 200])
        self.replies, self.results, self.alone = {}, {}, {}
        self.histories = [()]
        self.core = hash_core(
            layout,
            # With no spare pages the pool holds one longest sequence, and no more.
            pages=layout.pages_needed(MAX_LEN, self.tokens) + random.choice([0, 0, 3, 12, 99]),
            slots=random.choice([1, 2, 3, 5, 9, 30]),
            sequences=random.choice([2, 5, 8]),
            tokens=self.tokens,
            cache_prefixes=random.random() < 0.85,
            proposer=random.choice([None, Prophet(self.replies, 0), Prophet(self.replies, 0.3)]),
            asynchronous=random.random() < 0.6,
        )
        if drafter := self.core.sampling.drafter:
            drafter.is_worth_a_stall = lambda tokens: random.random() < 0.4

    def add(self):
        request, grammar = self._request(), self.random.choice([None, None, Overruling()])
        state = RequestState(request, grammar)
        self.results[state] = Result()
        if POISON not in request.prompt:
            roomy = hash_core(self.layout, cache_prefixes=False)
            [self.alone[state]] = run(roomy, RequestState(request, grammar))
            for index, choice in self.alone[state].choices.items():
                self.replies[request.id, index] = choice.tokens
                self.histories.append((*request.prompt, *choice.tokens))
        self.core.add(state)

    def _request(self):
        choice, number = self.random.choice, len(self.results)
        start = choice(self.histories)[: choice([16, 32, 45, 80, 80])]
        more = self.random.choices(range(7), k=choice([0, 0, 1, 15, 16, 40]))
        poison = [POISON] * (self.random.random() < 0.07)
        prompt = (*start, *more, *poison)[: MAX_LEN - 1] or (0,)
        beams = self.random.random() < 0.25
        return Request(
            str(number),
            prompt,
            min(choice([1, 5, 18, 35]), MAX_LEN - len(prompt)),
            choices=tuple(range(choice([2, 4] if beams else [1, 1, 3]))),
            sampling=Sampling(0) if beams else Sampling(seed=number, **choice([{}, PENALTIES])),
            beam_search=BeamOptions() if beams else None,
            stops=Stops(ignore_eos=self.random.random() < 0.8),
            logprobs=0,
            score_prompt=not (beams or poison) and self.random.random() < 0.15,
            group=choice(["", "", "one call"]),
        )

    def cancel(self):
        if self.results:
            self.core.cancel(state := self.random.choice(list(self.results)))
            self.results[state] = None

    def fail(self):
        self.core.model.fail_next = True

    def step(self):
        for state, event in self.core.step():
            self.results[state].add(event)

    def check_memory(self):
        scheduler = self.core.scheduler
        assert len(scheduler.running) <= scheduler.max_sequences
        assert not any(each.tables or each.slot != NO_STATE for each in scheduler.waiting)
        pages = Counter(
            page
            for each in scheduler.running
            for table, window in zip(each.tables, self.layout.windows, strict=True)
            for page in table[max(each.computed + 1 - window, 0) // PAGE :]
        )
        check_pool(scheduler.cache.pool, pages)
        if self.layout.recurrent:
            slots = Counter(s for each in scheduler.running for s in {each.slot, each.target})
            del slots[NO_STATE]
            check_pool(scheduler.cache.slots, slots)

    def finish(self):
        for _ in range(MOST_STEPS):
            if self.core.idle:
                break
            self.step()
            self.check_memory()
        assert self.core.idle, "it must always make progress"
        assert self.core.scheduler.cache.usage == 0
        assert all(sum(spans) <= self.tokens for spans in self.core.model.passes)
        for state, result in self.results.items():
            if result and state in self.alone:
                assert outcome(result) == outcome(self.alone[state])
                check_logprobs(self.layout, state.request, result)
            elif result:
                assert result.error


def check_pool(pool, held):
    assert [pool.ref_count(each) for each in range(pool.size)] == [
        held[each] for each in range(pool.size)
    ]
    assert pool.free == pool.size - len(held)


def outcome(result):
    choices = {
        index: (each.tokens, each.logprobs, replace(each.end, cached_tokens=0, decode_seconds=0))
        for index, each in result.choices.items()
    }
    return result.error, result.prompt_scores, choices


def check_logprobs(layout, request, result):
    for choice in result.choices.values():
        tokens, found = [*request.prompt, *choice.tokens], choice.logprobs
        if request.score_prompt:
            found = [*result.prompt_scores, *found]
        expected = reference_logprobs(layout, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
        skipped = 0 if request.score_prompt else len(request.prompt) - 1
        assert [each.value for each in found] == pytest.approx(expected[skipped:], abs=1e-5)


def play(layout, seed, operations):
    pauses = Random(seed + 1)
    odds = pauses.choice([0, 0.002, 0.05])
    with Clock(lambda: pauses.choice([0.02, 3]) if pauses.random() < odds else 0).in_use():
        scenario = Scenario(layout, Random(seed))
        for name, times in operations:
            for _ in range(times):
                getattr(scenario, name)()
                scenario.check_memory()
        scenario.finish()


SEEDS = st.integers(0, 2**32)
OPERATIONS = st.lists(
    st.sampled_from(
        [("add", 2), ("add", 1), ("step", 1), ("step", 4), ("step", 20), ("cancel", 1), ("fail", 1)]
    ),
    min_size=8,
    max_size=16,
)


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=6)
@given(SEEDS, OPERATIONS)
def test_each_request_gets_what_it_gets_alone_and_nothing_leaks(name, seed, operations):
    play(LAYOUTS[name], seed, operations)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from(list(LAYOUTS)), SEEDS, OPERATIONS)
def test_the_same_holds_for_many_more_orders(name, seed, operations):
    play(LAYOUTS[name], seed, operations)
