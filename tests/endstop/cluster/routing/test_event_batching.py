import asyncio
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop.cluster.routing import event_batching
from endstop.cluster.routing.event_batching import batch_events, scaled_interval
from endstop.contract.batches import BatchReader
from endstop.contract.errors import BadRequest, Unavailable
from endstop.contract.events import Accepted, Delta, Finished, Logprob, PromptScores

PAUSE = "pause"
NEVER = 3600


async def playing(script):
    for step in script:
        if isinstance(step, Exception):
            raise step
        if step == PAUSE:
            for _ in range(20):
                await asyncio.sleep(0)
        else:
            yield step


def every(seconds):
    return None if seconds is None else lambda: seconds


def batched(script, interval):
    async def collect():
        return [batch async for batch in batch_events(playing(script), every(interval))]

    return asyncio.run(collect())


def delta(text, choice=0):
    codes = tuple(map(ord, text))
    return Delta(choice, text, codes, tuple(Logprob(code, -1.0) for code in codes))


END = Finished(0, "stop", 3)
SCRIPT = [Accepted(), PAUSE, delta("a"), PAUSE, delta("b"), PAUSE, delta("c"), END]


def test_a_whole_reply_is_one_batch():
    assert batched(SCRIPT, None) == [[Accepted(), delta("abc"), END]]


def test_a_stream_sends_its_first_text_and_its_end_at_once_and_gathers_between():
    assert batched(SCRIPT, NEVER) == [[Accepted(), delta("a")], [delta("bc"), END]]


def test_with_an_interval_of_zero_nothing_waits():
    assert batched(SCRIPT, 0) == [[Accepted(), delta("a")], [delta("b")], [delta("c"), END]]


def test_many_streams_lengthen_the_interval_and_so_bound_the_batches_a_second():
    assert [scaled_interval(0.05, streams) for streams in (1, 48)] == [0.05, 0.05]
    assert [round(streams / scaled_interval(0.05, streams)) for streams in (96, 5000)] == [960, 960]


def test_a_slow_start_is_accepted_alone_and_its_first_text_still_goes_at_once(monkeypatch):
    monkeypatch.setattr(event_batching, "ACCEPTANCE_SECONDS", 0)
    assert batched(SCRIPT, NEVER) == [[Accepted()], [delta("a")], [delta("bc"), END]]
    assert batched(SCRIPT, None) == [[Accepted()], [delta("abc"), END]]


def test_an_error_crosses_as_itself():
    [[error]] = pickle.loads(pickle.dumps(batched([BadRequest("Too long.", "prompt", "long")], 0)))
    assert (type(error), error.message) == (BadRequest, "Too long.")
    assert (error.param, error.code) == ("prompt", "long")


def test_a_failure_drops_unsent_text_so_that_the_request_can_be_tried_again():
    failure = Unavailable("Stopped.")
    assert batched([Accepted(), delta("a"), END, failure], None) == [[Accepted(), failure]]


def test_reasoning_is_not_merged_with_the_answer():
    thoughts = [Delta(0, text, reasoning=True) for text in ("a", "b", "ab")]
    assert batched([*thoughts[:2], delta("c")], None) == [[thoughts[2], delta("c")]]


def test_a_bug_is_not_taken_for_the_end():
    with pytest.raises(KeyError):
        batched([Accepted(), KeyError()], None)


@pytest.mark.parametrize("interval", [None, NEVER])
def test_closing_it_closes_the_events(interval, monkeypatch):
    monkeypatch.setattr(event_batching, "ACCEPTANCE_SECONDS", 0.01)

    async def run():
        closed = asyncio.Event()

        async def endless():
            try:
                yield Accepted()
                yield delta("a")
                await asyncio.sleep(NEVER)
            finally:
                closed.set()

        stream = batch_events(endless(), every(interval))
        await anext(stream)
        await stream.aclose()
        return await asyncio.wait_for(closed.wait(), 30)

    assert asyncio.run(run())


@given(
    st.lists(st.just(PAUSE) | st.builds(delta, st.text("ab", min_size=1), st.integers(0, 2))),
    st.sampled_from([None, 0, NEVER]),
)
def test_each_choice_keeps_its_text_tokens_and_logprobs_in_order(steps, interval):
    script = [Accepted(), *steps, *(Finished(choice, "stop", 0) for choice in range(3))]
    crossed = [event for batch in batched(script, interval) for event in batch]
    assert crossed[0] == Accepted()
    for choice in range(3):
        *deltas, end = (event for event in crossed[1:] if event.choice == choice)
        assert end == Finished(choice, "stop", 0)
        assert all(each == delta(each.text, choice) for each in deltas)
        sent = [step.text for step in steps if step != PAUSE and step.choice == choice]
        assert "".join(each.text for each in deltas) == "".join(sent)


@pytest.mark.parametrize("interval", [None, 0])
@pytest.mark.parametrize("count", [1, 512, 513, 1024, 5000])
def test_many_logprobs_cross_in_small_batches_and_arrive_whole(count, interval):
    many = tuple(Logprob(at, -1.0) for at in range(count))
    end = Finished(0, "stop", count, logprobs=many[::-1], constrained_logprobs=many)
    script = [Accepted(), PromptScores(many), Delta(0, "a", (1,), many), delta("b", 1), end]
    reader, batches = BatchReader(), batched(script, interval)
    assert [event for batch in batches for event in reader.events(batch)] == script
    assert max(len(pickle.dumps(batch)) for batch in batches) < 50_000
