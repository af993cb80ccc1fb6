"""What windows and recurrent layers reuse, and how little memory they hold."""

from dataclasses import replace
from random import Random

import pytest

from endstop.contract.request import BeamOptions
from endstop.worker.schedule.layout import LOGGED_TOKENS
from endstop.worker.schedule.pages import pages_for
from endstop.worker.step.request_table import RequestState
from tests.worker.engines import greedy, run
from tests.worker.step.hash_model import HYBRID, POISON, WINDOWED, Prophet, hash_core

both_kinds = pytest.mark.parametrize("layout", [WINDOWED, HYBRID], ids=["windowed", "hybrid"])


def text(seed, length):
    return Random(seed).choices(range(7), k=length)


def cached(core, *prompts):
    return [each.choices[0].end.cached_tokens for each in run(core, *map(greedy, prompts))]


def replies(results):
    return [[choice.tokens for choice in each.choices.values()] for each in results]


def test_a_window_gives_back_the_pages_that_it_has_left():
    core = hash_core(WINDOWED, pages=WINDOWED.pages_needed(600, 32), tokens=32)
    pool = core.scheduler.cache.pool
    assert pool.size < 1.5 * pages_for(600)
    core.add(RequestState(greedy(text(0, 500), 100)))
    while core.stats.generation_tokens < 99:
        core.step()
    # Windows of 20 and 33 tokens each touch three pages at most.
    assert pool.size - pool.free <= pages_for(600) + 3 + 3
    assert core.scheduler.preemptions == 0


@pytest.mark.parametrize(
    ("layout", "hits"), [(WINDOWED, [0, 128, 192]), (HYBRID, [0, 96, 160])], ids=["window", "slot"]
)
def test_an_agents_next_turn_goes_on_from_the_last(layout, hits):
    core, prompt, found = hash_core(layout, slots=2), text(0, 100), []
    for turn in range(3):
        choice = run(core, greedy(prompt, 40))[0].choices[0]
        found.append(choice.end.cached_tokens)
        prompt += choice.tokens + text(turn, 25)
    assert found == hits


def test_conversations_that_take_turns_need_two_slots_each():
    core, prompts = hash_core(HYBRID, slots=2 * 6 + 1), [text(each, 40) for each in range(6)]
    for turn in range(4):
        for prompt in prompts:
            choice = run(core, greedy(prompt, 20))[0].choices[0]
            assert choice.end.cached_tokens == (48 * turn - 16 if turn else 0)
            prompt += choice.tokens + text(turn, 28)


def test_a_prompts_last_window_outlives_those_of_its_reply():
    core = hash_core(WINDOWED, pages=WINDOWED.pages_needed(400, 16) + 8, tokens=16)
    run(core, greedy(text(0, 100), 300))
    assert cached(core, text(0, 100) + text(1, 30)) == [96]


@pytest.mark.parametrize(
    ("layout", "hits"), [(WINDOWED, [0, 64, 64]), (HYBRID, [0, 0, 64])], ids=["window", "slot"]
)
def test_a_shared_system_prompt_hits_once_it_is_known_where_prompts_diverge(layout, hits):
    core = hash_core(layout)
    assert [cached(core, text(0, 70) + text(user, 50))[0] for user in (1, 2, 3)] == hits


def test_prompts_that_come_together_read_their_system_prompt_once():
    prompts = [text(0, 70) + text(user, 50) for user in (1, 2, 3, 4)]
    assert cached(hash_core(HYBRID), *prompts) == [0, 64, 64, 64]


def test_a_snapshot_that_prompts_share_outlives_the_others():
    core = hash_core(HYBRID, slots=4)
    cached(core, text(0, 70) + text(1, 50), text(0, 70) + text(2, 50))
    for other in range(10, 20):
        cached(core, text(other, 40))
    assert cached(core, text(0, 70) + text(3, 50)) == [64]


@both_kinds
def test_nothing_is_reused_under_another_salt(layout):
    core = hash_core(layout)
    results = [run(core, greedy(text(0, 70), cache_salt=salt))[0] for salt in "aba"]
    assert [each.choices[0].end.cached_tokens for each in results] == [0, 0, 64]


@both_kinds
@pytest.mark.parametrize("beams", [None, BeamOptions()], ids=["forks", "beams"])
def test_choices_share_one_reading_of_the_prompt_and_each_pass(layout, beams):
    core = hash_core(layout, cache_prefixes=False)
    run(core, greedy(text(0, 50), 4, choices=(0, 1, 2), beam_search=beams))
    assert core.model.passes == [[50], [1, 1, 1], [1, 1, 1], [1, 1, 1]]


def test_a_hybrids_drafts_are_as_long_as_its_log():
    request = greedy(text(0, 10), 1 + 3 * (1 + LOGGED_TOKENS))
    [[expected]] = replies(run(hash_core(HYBRID), request))
    core = hash_core(HYBRID, slots=1, proposer=Prophet({(request.id, 0): expected}, 0))
    assert replies(run(core, request)) == [[expected]]
    assert core.model.passes == [[10], *[[1 + LOGGED_TOKENS]] * 3]


@both_kinds
def test_a_preempted_sequence_goes_on_as_it_would_have(layout):
    requests = [greedy(text(seed, 20), 70) for seed in range(3)]
    core = hash_core(layout, pages=layout.pages_needed(90, 16) + 3, tokens=16)
    assert replies(run(core, *requests)) == replies(run(hash_core(layout), *requests))
    assert core.scheduler.preemptions


def test_a_failed_pass_that_overwrote_slots_fails_only_its_culprit():
    good = greedy(text(0, 5), 20, choices=(0, 1))
    bad = replace(good, id="bad", prompt=(*text(1, 60), POISON))
    *survivors, culprit = run(hash_core(HYBRID, tokens=16), good, bad)
    assert culprit.error
    assert replies(survivors) == replies(run(hash_core(HYBRID), good))
