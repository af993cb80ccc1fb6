import json

import httpx
import pytest

from loadtest.soak.judging import DecisionJudge, judge

BODY = {
    "stream": True,
    "messages": [{"role": "user", "content": "A list"}],
    "response_format": {"json_schema": {"schema": {"type": "array"}}},
}


def chunk(content, **ending):
    choice = {"index": 0, "delta": {"content": content}, **ending}
    return json.dumps({"choices": [choice]}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        ([chunk("["), chunk("]", finish_reason="stop"), "[DONE]"], "ok"),
        ([chunk('["\x85\u2028"]', finish_reason="stop"), "[DONE]"], "ok"),
        ([chunk("[", finish_reason="length"), "[DONE]"], "ok"),
        ([chunk("[", finish_reason="length", closed_early=True), "[DONE]"], "invalid document"),
        ([chunk("{}", finish_reason="stop"), "[DONE]"], "invalid document"),
        ([chunk("[]"), "[DONE]"], "choice missing"),
        ([chunk("["), '{"error": {}}', "[DONE]"], "error in a stream"),
        ([chunk("[]", finish_reason="stop")], "stream cut short"),
    ],
)
def test_each_way_that_a_stream_can_go_wrong_is_counted(events, outcome):
    stream = "".join(f"data: {event}\n\n" for event in events)
    response = httpx.Response(200, headers={"content-type": "text/event-stream"}, text=stream)
    assert judge(BODY, response) == outcome


def test_a_decision_must_not_change_when_it_is_asked_again():
    body, decisions = {"questions": [{"type": "predicate"}]}, DecisionJudge()

    def outcome(subject, *probabilities):
        answers = [{"type": "predicate", "probability": each} for each in probabilities]
        return decisions.judge(body, httpx.Response(200, json={"answers": answers}), subject)

    assert [outcome("a", 0.3), outcome("b", 0.6), outcome("a", 0.301)] == ["ok"] * 3
    assert [outcome(None, 0.1), outcome(None, 0.9)] == ["ok"] * 2
    assert outcome("a", 0.6) == "answer changed"
    assert (outcome("c", 1.2), outcome("c")) == ("invalid probabilities", "answer missing")
