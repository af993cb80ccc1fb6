"""Requests beside each other: seeds, forks, failures, cancelling and the queue."""

import asyncio
import math
import threading
from dataclasses import replace

import pytest
import torch

from endstop.contract.constraint import Constraint, Regex
from endstop.contract.errors import BadRequest, EndstopError, Overloaded, Unavailable
from endstop.contract.events import Accepted, Finished, Health
from endstop.contract.request import BeamOptions, Sampling
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.worker.backend import TorchBackend
from endstop.worker.cpu.program import ProgramModel
from endstop.worker.cuda import card
from endstop.worker.decode.sampler import Sampler
from endstop.worker.loading import load_engine
from endstop.worker.model.transfer import Download
from endstop.worker.options import WorkerOptions
from endstop.worker.step.request_table import RequestState
from tests.worker.engines import BYTES, core_for, empty_cache, greedy, run
from tests.worker.model.agreement import reference_logprobs, reference_model

SEEDED = Sampling(1.3, top_p=0.95, repetition_penalty=1.2, frequency_penalty=0.4, seed=5)


def tokens(result):
    return {index: choice.tokens for index, choice in result.choices.items()}


def test_a_seeded_reply_is_the_same_in_any_batch_down_to_its_logprobs(tiny_llama):
    request = greedy(range(37), 30, sampling=SEEDED, choices=(0, 1, 2, 3))
    (alone,) = run(core_for(tiny_llama, cpu_kernels="on"), request)
    assert len({tuple(each) for each in tokens(alone).values()}) == 4

    crowded = core_for(tiny_llama, cpu_kernels="on", max_num_seqs=3, max_num_batched_tokens=7)
    empty_cache(crowded, 7)
    others = [greedy([token] * 9, 20, sampling=Sampling()) for token in range(3)]
    *_, beside, third = run(crowded, *others, request, replace(request, choices=(2,)))
    assert crowded.scheduler.preemptions
    for index, choice in alone.choices.items():
        assert beside.choices[index].logprobs == choice.logprobs
    assert tokens(third) == {2: tokens(alone)[2]}


def test_a_redraw_and_an_unseeded_request_differ(tiny_llama):
    seeded = greedy(range(5), 20, sampling=SEEDED)
    unseeded = replace(seeded, sampling=Sampling())
    results = run(core_for(tiny_llama), seeded, replace(seeded, attempt=1), unseeded, unseeded)
    assert len({tuple(tokens(result)[0]) for result in results}) == 4


def test_choices_share_one_reading_of_the_prompt(tiny_llama, monkeypatch):
    core = core_for(tiny_llama, enable_prefix_caching=False)
    forward, sizes = core.model.forward, []
    monkeypatch.setattr(
        core.model, "forward", lambda batch: sizes.append(len(batch.tokens)) or forward(batch)
    )
    run(core, greedy(range(50), 3, choices=tuple(range(8))))
    assert sizes == [50, 8, 8]


def test_a_field_report_has_the_model_s_own_probability_of_the_allowed_tokens(tiny_llama):
    """The CPU's head can skip the logits that a mask rules out, but the report needs them."""
    compiler = Compiler(BYTES)
    plan = compiler.plans(Constraint(Regex("[0-9]{5}")))[0]
    request = greedy(b"Hi", plan=plan, field_report=True, logprobs=None)
    grammar = compiler.load(plan, compiler.compile(plan))
    [result] = run(core_for(tiny_llama, cpu_kernels="on"), RequestState(request, grammar))
    choice = result.choices[0]
    table = reference_logprobs(reference_model(tiny_llama), [*b"Hi", *choice.tokens])
    probabilities = table[1:-1, : len(BYTES)].softmax(1)
    expected = probabilities[:, list(b"0123456789")].sum(1).tolist()
    found = [each.allowed for each in choice.end.constrained_logprobs]
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("fault", ["exception", "nan", "guide"])
def test_a_request_that_fails_fails_alone(fault, tiny_llama, monkeypatch):
    core = core_for(tiny_llama)
    good = greedy(range(20), choices=(0, 1))
    (expected,) = run(core, good)
    forward = core.model.forward

    def poisoned(batch):
        if fault == "exception" and 257 in batch.tokens:
            raise RuntimeError("out of memory")
        logits = forward(batch)
        if fault == "nan":
            logits[batch.tokens[batch.outputs] == 257] = math.nan
        return logits

    class BrokenGrammar:
        exhausted = False

        def prepare(self, deadline):
            return True

        def guide(self, budget, stop_repetition):
            return self

        def mask(self):
            raise ValueError("a caller's secret")

    monkeypatch.setattr(core.model, "forward", poisoned)
    bad = RequestState(
        greedy([1, 257], choices=(0, 1)), BrokenGrammar() if fault == "guide" else None
    )
    before, failed, after = run(core, good, bad, good)
    assert type(failed.error) is EndstopError
    assert "secret" not in failed.error.message
    assert tokens(before) == tokens(after) == tokens(expected)


def test_a_sampler_that_runs_out_of_memory_is_given_less_at_a_time(tiny_llama, monkeypatch):
    requests = [greedy([token] * 5, sampling=SEEDED) for token in range(7)]
    requests.append(greedy([9], choices=(0, 1, 2), beam_search=BeamOptions()))
    expected, scores = run(core_for(tiny_llama), *requests), Sampler._scores

    def small(sampler, logits, rows):
        if len(rows) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return scores(sampler, logits, rows)

    monkeypatch.setattr(Sampler, "_scores", small)
    results = run(core_for(tiny_llama), *requests)
    assert list(map(tokens, results)) == list(map(tokens, expected))


@pytest.mark.parametrize("part", [(ProgramModel, "forward"), (Download, "wait"), (Sampler, "pick")])
def test_an_error_of_the_device_ends_the_worker(part, tiny_llama, monkeypatch):
    def lost(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(TorchBackend, "check_device", lambda _, error: card.check_device(error))
    engine = load_engine(tiny_llama, BYTES, None, WorkerOptions(device="cpu", cpu_kernels="on"))
    monkeypatch.setattr(*part, lost)
    with pytest.raises(Unavailable):
        asyncio.run(finish(engine.generate(greedy([1]))))
    assert asyncio.run(engine.health()) == Health(alive=False, ready=False)


@pytest.fixture
def engine(tiny_llama):
    options = WorkerOptions(device="cpu", max_num_seqs=2, max_queue=1, step_timeout=3)
    engine = load_engine(tiny_llama, BYTES, None, options)
    yield engine
    engine.close()


def pace(engine):
    """Let the step loop run a pass only each time that the returned semaphore is released."""
    passes, forward = threading.Semaphore(0), engine.core.model.forward
    engine.core.model.forward = lambda batch: passes.acquire(timeout=1) is None or forward(batch)
    return passes


async def finish(events):
    return [event async for event in events][-1]


def test_closing_the_iterator_frees_its_pages_before_the_next_pass(engine):
    passes, pool = pace(engine), engine.core.scheduler.cache.pool

    async def scenario():
        letters = Sampling(0, logit_bias=((65, 100),))
        events = engine.generate(greedy(range(99), 900, sampling=letters, stream=True))
        assert await anext(events) == Accepted()
        passes.release()
        assert (await anext(events)).text == "A"
        assert pool.free < pool.size
        await events.aclose()
        passes.release(2)  # the pass under way, and the next request's
        await finish(engine.generate(greedy([1], 1)))
        assert pool.free == pool.size

    asyncio.run(scenario())


def test_a_full_queue_refuses_before_accepting_and_then_recovers(engine):
    passes = pace(engine)

    async def scenario():
        *admitted, extra = (engine.generate(greedy([1], 4)) for _ in range(4))
        assert [await anext(events) for events in admitted] == [Accepted()] * 3
        with pytest.raises(Overloaded):
            await anext(extra)
        passes.release(100)
        for events in (*admitted, engine.generate(greedy([1], 4))):
            assert isinstance(await finish(events), Finished)

    asyncio.run(scenario())


@pytest.mark.parametrize(("prompt", "budget"), [([], 1), ([275], 1), ([-1], 1), ([1] * 1000, 25)])
def test_a_prompt_that_the_model_cannot_take_is_refused(prompt, budget, engine):
    with pytest.raises(BadRequest):
        asyncio.run(finish(engine.generate(greedy(prompt, budget))))


@pytest.mark.parametrize("option", [(275,), (-1,), (1,) * 25])
def test_an_option_that_the_model_cannot_score_is_refused(option, engine):
    with pytest.raises(BadRequest):
        asyncio.run(finish(engine.generate(greedy([1] * 1000, 1, options=((1,), option)))))


def test_the_last_position_of_the_context_can_be_used(engine):
    assert asyncio.run(finish(engine.generate(greedy([1] * 1000, 24)))).completion_tokens == 24


@pytest.mark.parametrize("fault", ["dies", "sticks"])
@pytest.mark.slow
def test_a_broken_step_loop_answers_everyone_and_fails_the_health_check(fault, engine):
    unstuck = threading.Event()

    async def scenario():
        assert await engine.health() == Health(alive=True, ready=True)
        engine.core.scheduler.plan = lambda: 1 / 0 if fault == "dies" else unstuck.wait(60) and []
        for _ in range(2):
            with pytest.raises(Unavailable):
                await finish(engine.generate(greedy([1])))
        assert await engine.health() == Health(alive=False, ready=False)

    asyncio.run(scenario())
    unstuck.set()


def test_stats_count_what_was_done(engine):
    for _ in range(2):
        asyncio.run(finish(engine.generate(greedy(range(40), 5, choices=(0, 1)))))
    stats = engine.stats()
    assert (stats.prompt_tokens, stats.prefix_hit_tokens, stats.generation_tokens) == (80, 32, 20)
    assert (sum(stats.inter_token.counts), sum(stats.mask.counts)) == (16, 0)
    assert (stats.running, stats.waiting, stats.sequences, stats.kv_usage) == (0, 0, 0, 0)

    asyncio.run(finish(engine.generate(greedy(range(40), 5))))
    assert (stats.generation_tokens, sum(stats.inter_token.counts)) == (20, 16)  # a snapshot
