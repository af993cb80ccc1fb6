import pickle
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from endstop.contract.stats import SECONDS_BUCKETS, Durations, WorkerStats
from endstop.gateway.metrics.aggregator import GAUGE_STALE_SECONDS, MAX_REPORTERS, Aggregator
from endstop.gateway.metrics.families import Metrics
from tests.gateway.rig import Rig
from tests.gateway.wire import samples


def test_requests_are_counted_by_what_happened_to_them():
    rig = Rig(
        lambda request, _: "2" if request.attempt else "1",
        {"reason": "length", "closed_early": True},
    )
    rig.chat(guided_json={"not": {"const": 1}}, n=2)
    rig.complete(stream=True)
    rig.chat(n=0)
    rig.chat(guided_json={"not": {}})
    rig.send("GET", "/nowhere")
    found = samples(rig.send("GET", "/metrics").text)
    expected = {
        "request_success_total{length}": 3,
        "request_success_total{stop}": 0,
        "early_closes_total": 3,
        "redraws_total": 2 + 4,
        "refusals_total{400}": 1,
        "refusals_total{404}": 1,
        "refusals_total{422}": 1,
        "grammar_cache_requests_total{compiled}": 2,
        "grammar_compile_seconds_sum": 2 * 0.25,
        "http_requests_total{/v1/chat/completions,200}": 1,
        "e2e_request_latency_seconds_count": 2,
        "time_to_first_token_seconds_count": 3,
        "num_requests_in_flight{rig}": 0,
    }
    assert {name: found[f"endstop_{name}"] for name in expected} == expected


def test_a_cutoff_is_counted_only_under_a_constraint():
    rig = Rig('{"a', {"reason": "length"})
    rig.chat(guided_json={"type": "object"}, n=2)
    rig.chat()
    assert samples(rig.send("GET", "/metrics").text)["endstop_constrained_cutoffs_total"] == 2


@given(st.lists(st.sampled_from(SECONDS_BUCKETS) | st.floats(0, 1000)))
def test_a_histogram_is_what_prometheus_client_would_make(values):
    name, registry = "e2e_request_latency_seconds", CollectorRegistry()
    reference = Histogram(name, "", buckets=SECONDS_BUCKETS, registry=registry)
    metrics, aggregator = Metrics(), Aggregator("")
    for value in values:
        reference.observe(value)
        metrics.observe(name, value)
    aggregator.report_gateway("one", pickle.loads(pickle.dumps(metrics.snapshot())))
    expected = samples(generate_latest(registry).decode())
    del expected[f"{name}_created"]
    assert expected.items() <= samples(aggregator.render().decode()).items()


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 50), st.booleans()), max_size=5))
def test_a_total_is_the_sum_of_each_reporters_highest_in_any_order_and_across_a_restore(reports):
    aggregator, highest = Aggregator(""), {}
    for name, tokens, restored in reports:
        aggregator = pickle.loads(pickle.dumps(aggregator)) if restored else aggregator
        steps = replace(Durations(), counts=(tokens, *Durations().counts[1:]))
        aggregator.report_worker(name, WorkerStats(generation_tokens=tokens, inter_token=steps))
        highest[name] = max(tokens, highest.get(name, 0))
        found = samples(aggregator.render().decode())
        assert found["generation_tokens_total"] == sum(highest.values())
        assert found["inter_token_latency_seconds_count"] == sum(highest.values())


def test_a_silent_workers_gauges_vanish_but_its_counts_stay_and_resume(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.time", lambda: now[0])
    aggregator = Aggregator("")
    aggregator.report_worker("old", WorkerStats(running=3, generation_tokens=10))
    assert samples(aggregator.render().decode())["num_requests_running{old}"] == 3
    now[0] += GAUGE_STALE_SECONDS + 1
    found = samples(aggregator.render().decode())
    assert "num_requests_running{old}" not in found
    assert found["generation_tokens_total"] == 10
    aggregator.report_worker("old", WorkerStats(generation_tokens=11))
    assert samples(aggregator.render().decode())["generation_tokens_total"] == 11


def test_churn_neither_grows_the_aggregator_nor_loses_a_count():
    aggregator, sizes = Aggregator(""), []
    for wave in "abc":
        for number in range(MAX_REPORTERS):
            aggregator.report_worker(f"{wave}{number}", WorkerStats(generation_tokens=1))
            aggregator.report_worker("steady", WorkerStats(generation_tokens=5))
        sizes.append(len(pickle.dumps(aggregator)))
    assert sizes[1] == sizes[2]
    assert b"\ngeneration_tokens_total %d.0\n" % (3 * MAX_REPORTERS + 5) in aggregator.render()
