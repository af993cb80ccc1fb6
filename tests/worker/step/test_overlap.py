"""On a device, a pass is launched before the host has read the last one's tokens."""

from dataclasses import replace

import pytest

from endstop.contract.request import Request, Sampling, Stops
from endstop.worker.decode.choice import Choice
from endstop.worker.drafts.drafter import Drafter
from endstop.worker.step.request_table import RequestState
from tests.worker.engines import run
from tests.worker.step.hash_model import FULL, HYBRID, WINDOWED, Overruling, Prophet, hash_core
from tests.worker.step.test_any_order import outcome

REQUEST = Request("r", (1, 2, 3), 30, sampling=Sampling(seed=1), stops=Stops(ignore_eos=True))


def test_the_next_pass_is_launched_before_a_token_is_recorded(monkeypatch):
    core, launched, record = hash_core(FULL, asynchronous=True), [], Choice.record
    passes = core.model.passes
    monkeypatch.setattr(Choice, "record", lambda *a: launched.append(len(passes)) or record(*a))
    run(core, REQUEST)
    # None is launched for a token past the budget.
    assert launched == [*range(2, 31), 30]


@pytest.mark.parametrize("layout", [FULL, HYBRID])
@pytest.mark.parametrize("stops", [Stops(ignore_eos=True), Stops(strings=("gg",)), Stops()])
def test_overruled_tokens_and_stops_give_the_same_reply_with_nothing_recomputed(layout, stops):
    request = replace(REQUEST, stops=stops, choices=(0, 1, 2), logprobs=2)
    [expected] = run(hash_core(layout), RequestState(request, Overruling()))
    core = hash_core(layout, asynchronous=True)
    [result] = run(core, RequestState(request, Overruling()))
    assert (result.error, outcome(result)) == (None, outcome(expected))
    assert core.model.pending_tokens
    assert max(map(max, core.model.passes[1:])) == 1


@pytest.mark.parametrize(("wrong", "least", "most"), [(0, 0.9, 1), (1, 0.001, 0.04)])
def test_the_device_is_stalled_for_drafts_only_while_they_pay(wrong, least, most, monkeypatch):
    """Each reading of the clock takes half as long as a pass."""
    ticks = iter(range(10**6))
    for module in ("overlap", "core"):
        monkeypatch.setattr(
            f"endstop.worker.step.{module}.perf_counter", lambda: next(ticks) * 500.0
        )
    request = replace(REQUEST, max_tokens=1200)
    replies = {("r", 0): run(hash_core(FULL), request)[0].choices[0].tokens}
    core = hash_core(FULL, asynchronous=True)
    core.sampling.drafter = Drafter(Prophet(replies, wrong), [1000.0] * 257)
    assert run(core, request)[0].choices[0].tokens == replies["r", 0]
    assert least <= 1 - core.model.pending_tokens / len(core.model.passes) <= most


@pytest.mark.parametrize("layout", [FULL, WINDOWED, HYBRID])
@pytest.mark.parametrize("length", [1, 5, 16, 17, 48, 70, 300, 512])
def test_a_seeded_request_that_runs_alone_repeats_its_passes(layout, length):
    """A GPU rounds by the size of a pass, which neither drafts nor the prefix cache may change."""
    request = replace(REQUEST, prompt=tuple(n % 7 for n in range(length)), max_tokens=20)
    reply = run(hash_core(layout), request)[0].choices[0].tokens
    proposer = Prophet({("r", 0): reply}, 0)
    core = hash_core(layout, proposer=proposer, asynchronous=True, batch_invariant=False)
    passes, runs = core.model.passes, []
    for _ in range(3):
        passes.clear()
        assert run(core, request)[0].choices[0].tokens == reply
        runs.append(passes.copy())
    cold, warm, again = runs
    assert warm == again == cold[-len(warm) :]
    assert (len(warm), core.model.pending_tokens) == (20, 3 * 19)


@pytest.mark.parametrize("seeds", [(None,), (1, 2)])
def test_other_requests_keep_their_drafts(seeds):
    proposer = Prophet({("r", 0): [1] * 30}, 0)
    core = hash_core(FULL, proposer=proposer, asynchronous=True, batch_invariant=False)
    run(core, *(replace(REQUEST, sampling=Sampling(seed=seed)) for seed in seeds))
    assert core.stats.draft_tokens


def test_a_pass_never_has_more_rows_of_logits_than_the_memory_trial_had():
    core = hash_core(FULL, tokens=2048, proposer=Prophet({("r", 0): [1] * 30}, 0))
    forward, rows = core.model.forward, []
    core.model.forward = lambda batch: rows.append(len(batch.outputs)) or forward(batch)
    scored = [Request(str(n), (n,) * 700, 1, logprobs=0, score_prompt=True) for n in range(2)]
    _, *results = run(core, REQUEST, *scored)
    assert [len(each.prompt_scores) for each in results] == [699, 699]
    assert max(rows) == core.scheduler.max_outputs == 512


def test_each_of_many_streams_gets_a_chunk_in_every_step():
    core = hash_core(FULL, sequences=100, tokens=512, pages=500)
    request = replace(REQUEST, stream=True, sampling=Sampling(seed=1, logit_bias=((7, -100),)))
    [alone] = run(core, request)
    assert len(alone.choices[0].deltas) == 30
    for result in run(core, *[replace(request, id=str(n)) for n in range(100)]):
        assert result.choices[0].deltas == alone.choices[0].deltas
