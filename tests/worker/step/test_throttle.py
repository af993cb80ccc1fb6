"""A slow grammar or search waits its turn, and its reply is what it would have been."""

import json
import math
from dataclasses import replace

import pytest

from endstop.contract.constraint import Constraint, GrammarText, JsonSchema
from endstop.contract.events import Finished
from endstop.contract.request import BeamOptions, Sampling, Stops
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.worker.step import throttle
from endstop.worker.step.request_table import RequestState
from tests.grammar_cache.grammars import record
from tests.worker.engines import BYTES, Result, core_for, greedy, run
from tests.worker.step.hash_model import FULL, HYBRID, Clock, Overruling, Prophet, hash_core

KEYS = {"type": "object", "properties": {f"k{at}": {"type": "boolean"} for at in range(70)}}
SHAPES = [
    JsonSchema(json.dumps(KEYS)),
    JsonSchema(json.dumps(record(a={"type": "string", "x-quote": True}, b=KEYS))),
    GrammarText('start: a "."\na: a a | /[a-z ]/'),
]


class Dawdling(Overruling):
    """Each mask is ready at the third try, or not until `waits` is over."""

    def __init__(self, waits=lambda: False):
        self.waits, self.tries = waits, 0

    def prepare(self, deadline):
        self.tries += 1
        return deadline == math.inf or not (self.waits() or self.tries % 3)


class Costly(Overruling):
    """Following a token takes ten seconds."""

    def __init__(self, clock):
        self.clock = clock

    def advance(self, token):
        self.clock.now += 10
        return token


def outcome(results):
    assert [each.error for each in results] == [None] * len(results)
    return [[choice.tokens for _, choice in sorted(each.choices.items())] for each in results]


def test_a_stream_runs_to_its_end_while_another_s_mask_is_not_ready():
    core, results = hash_core(FULL), [Result(), Result()]
    plain = RequestState(greedy([1, 2], 30))
    slow = RequestState(greedy([3], 5), Dawdling(lambda: not results[0].choices[0].end))
    for state in (plain, slow):
        core.add(state)
    for _ in range(200):
        for state, event in core.step():
            results[state is slow].add(event)
    assert [each.choices[0].end.completion_tokens for each in results] == [30, 5]


def ends_in_order(core, states, steps):
    for state in states:
        core.add(state)
    events = [each for _ in range(steps) for each in core.step()]
    return [
        (state, event.completion_tokens) for state, event in events if isinstance(event, Finished)
    ]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("way", [{}, {"beam_search": BeamOptions()}], ids=["sampled", "beams"])
@pytest.mark.parametrize(
    "shortage",
    [{"sequences": 1}, {"pages": 3}, {"layout": HYBRID, "slots": 1}],
    ids=["places", "pages", "slots"],
)
def test_a_request_in_debt_goes_on_when_the_others_wait_for_what_it_holds(
    shortage, way, asynchronous
):
    with Clock().in_use() as clock:
        core = hash_core(**{"layout": FULL, **shortage}, asynchronous=asynchronous)
        slow, queued = (
            RequestState(greedy([1] * 33, 5, **way), Costly(clock)),
            RequestState(greedy([2] * 33, 5)),
        )
        assert ends_in_order(core, [slow, queued], 40) == [(slow, 5), (queued, 5)]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_request_in_debt_waits_for_as_long_as_another_can_run(asynchronous):
    with Clock().in_use() as clock:
        core = hash_core(FULL, asynchronous=asynchronous)
        slow, plain = RequestState(greedy([1], 3), Costly(clock)), RequestState(greedy([2], 100))
        assert ends_in_order(core, [slow, plain], 120) == [(plain, 100), (slow, 3)]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("layout", [FULL, HYBRID], ids=["full", "hybrid"])
@pytest.mark.parametrize("pages", [4, 5, 7, 300])
def test_a_choice_that_is_deferred_gives_the_same_token(layout, asynchronous, pages):
    def replies(grammar, proposer=None):
        sampled = {"sampling": Sampling(seed=1), "choices": (0, 1, 2)}
        beams = {"beam_search": BeamOptions(), "choices": (0, 1)}
        ways = (sampled, beams, {"id": "drafted"})
        states = [RequestState(greedy([1, 2] * 9, 20, **each), grammar()) for each in ways]
        core = hash_core(layout, pages, proposer=proposer, asynchronous=asynchronous)
        return outcome(run(core, *states))

    expected = replies(Overruling)
    assert replies(Dawdling) == expected
    assert replies(Dawdling, Prophet({("drafted", 0): expected[2][0]}, 0.2)) == expected


@pytest.mark.parametrize("shape", SHAPES, ids=["own masks", "quotes", "lark"])
def test_real_masks_and_searches_are_the_same_when_paused_at_every_chance(
    tiny_llama, shape, monkeypatch
):
    core, compiler = core_for(tiny_llama), Compiler(BYTES)
    plan = compiler.plans(Constraint(shape))[0]

    def replies():
        grammar = compiler.load(plan, compiler.compile(plan))
        grammar = grammar.bind("one two, three") if plan.quotes else grammar
        request = greedy(b"Hi", 24, plan=plan, close=True, choices=(0, 1), stops=Stops())
        ways = ({"sampling": Sampling(seed=2)}, {"beam_search": BeamOptions()})
        return outcome(run(core, *(RequestState(replace(request, **way), grammar) for way in ways)))

    unhurried = replies()
    monkeypatch.setattr(throttle, "MOST_CREDIT", 2e-5)
    monkeypatch.setattr(throttle, "FREE_SECONDS", 0)
    assert replies() == unhurried


def test_many_biases_and_stop_tokens_act_as_a_few_do(tiny_llama):
    core, bias, stops = core_for(tiny_llama), {97: 3.5, 98: 3.0}, set(range(97, 105))

    def reply(bias, stops):
        sampling = Sampling(seed=3, logit_bias=tuple(bias.items()), presence_penalty=1)
        ending = Stops(token_ids=frozenset(stops), min_tokens=12)
        [result] = run(core, greedy(b"Hi", 60, sampling=sampling, stops=ending))
        return result.choices[0].tokens, result.choices[0].logprobs

    tokens, logprobs = reply(dict.fromkeys(range(258), 0.0) | bias, stops | set(range(300, 330)))
    assert (tokens, logprobs) == reply(bias, stops)
    assert 12 < len(tokens) < 60
