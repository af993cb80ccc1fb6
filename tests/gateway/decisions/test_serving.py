"""Answers, priors, keys, limits and errors, with made-up logprobs in place of a model's."""

import asyncio
import json
from dataclasses import replace

import pytest

from endstop.contract.errors import Overloaded
from endstop.contract.events import LOWEST_LOGPROB
from tests.gateway.decisions.questions import DECISIONS, choice, decided, post, predicate, score
from tests.gateway.rig import CONTEXT, Call, Rig, until
from tests.gateway.wire import refusal, samples

COLOURS = choice("red", "green", True, "true", name="colour")


def shares(answer):
    return [each.probability for each in answer.probabilities]


def test_answers_come_in_order_with_their_names_and_typed_values():
    reply = decided(Rig(), score("low", "mid", "high", name="size"), predicate(), COLOURS)
    size, urgent, colour = reply.answers
    assert [each.name for each in reply.answers] == ["size", None, "colour"]
    assert 0 < urgent.probability < 1
    assert [each.value for each in colour.probabilities] == ["red", "green", True, "true"]
    assert colour.choice == max(colour.probabilities, key=lambda each: each.probability).value
    assert [(each.value, each.label) for each in size.probabilities][2] == (2, "high")
    assert size.score == pytest.approx(shares(size)[1] + 2 * shares(size)[2])
    for answer in (size, colour):
        assert (sum(shares(answer)), answer.confidence) == (pytest.approx(1), max(shares(answer)))


def test_a_choice_between_booleans_agrees_with_the_predicate():
    either = choice(False, True, instructions="Is it urgent?")
    chosen, urgent = decided(Rig(), either, predicate("Is it urgent?")).answers
    assert shares(chosen) == pytest.approx([1 - urgent.probability, urgent.probability])


def test_a_whole_prior_leaves_a_blank_input_with_no_favourite():
    [answer] = decided(Rig(), COLOURS, input="", prior_weight=1).answers
    assert shares(answer) == pytest.approx([0.25] * 4)
    assert decided(Rig(), predicate(), input="", prior_weight=1).answers[0].probability == 0.5


def test_a_prior_is_scored_once_for_each_key_salt_and_adapter():
    rig = Rig(api_key=("one", "two"), adapters={"lora": None})

    def requests(key="one", questions=(COLOURS,), **fields):
        rig.source.requests.clear()
        body = {"input": "Hello", "questions": questions} | fields
        reply = rig.send("POST", DECISIONS, json=body, headers={"authorization": f"Bearer {key}"})
        assert reply.status_code == 200, reply.text
        return list(rig.source.requests), reply.json()

    (first, prior), reply = requests()
    assert (first.group, first.cache_salt) == (prior.group, prior.cache_salt)
    [_], again = requests()
    assert again == reply
    assert len(requests(input="Other", questions=[predicate(), COLOURS])[0]) == 1
    assert len(requests(questions=[choice("a", "b")], prior_weight=0)[0]) == 1
    others = ({"key": "two"}, {"prompt_cache_key": "a"}, {"cache_salt": "b"}, {"model": "lora"})
    caches = {(each.cache_salt, each.adapter) for own in others for each in requests(**own)[0][1:]}
    assert len(caches - {(first.cache_salt, "")}) == len(others)
    refusal(post(rig, COLOURS), 401)


def test_usage_counts_the_input_once_and_goes_to_the_metrics():
    rig, text = Rig(named_api_key=("team=key",)), "é" * 60
    headers, counts = {"authorization": "Bearer key"}, []
    for count in (1, 2, 3):
        body = {"input": text, "questions": [predicate("a")] * count}
        counts.append(rig.send("POST", DECISIONS, json=body, headers=headers).json()["usage"])
    one, two, three = (each["input_tokens"] for each in counts)
    assert three - two == two - one < 60 < one
    found = samples(rig.send("GET", "/metrics", headers=headers).text)
    assert found["endstop_key_prompt_tokens_total{team}"] == one + two + three
    assert found[f"endstop_http_requests_total{{{DECISIONS},200}}"] == 3


def _with(*items):
    return {"input": list(items)}


def _asking(*questions):
    return {"questions": questions}


_IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,AA"}]
_OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "1"}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (_asking(), "questions", "at least 1"),
        (_asking(*[predicate()] * 401), "questions", "at most 400"),
        (_asking(choice("a")), "questions[0].choices", "at least 2"),
        (_asking(choice(*map(str, range(256)))), "questions[0].choices", "at most 255"),
        (_asking(predicate(), choice("a", "b", "a")), "questions[1]", "'a' is given twice"),
        (_asking(choice("a", 1)), "questions[0].choices[1].value", "a string or a boolean"),
        (_asking(score("a", "b") | {"type": "choice"}), "questions[0]", "needs choices"),
        (_asking(choice("a", "b") | {"type": "predicate"}), "questions[0]", "has no choices"),
        (_asking(predicate(description="a")), "questions[0].description", "not permitted"),
        (_asking(predicate(_IMAGE)), "questions[0].instructions", "Put the image in input"),
        (_asking(predicate(), predicate("é" * CONTEXT)), "questions[1]", "maximum context"),
        ({"input": "é" * CONTEXT}, "input", "maximum context"),
        (_with({"role": "user", "content": _IMAGE}), "input[0].content[0]", "can't read images"),
        (_with({"role": "user"}), "input[0]", "needs content"),
        (_with(_OUTPUT), "input[0].call_id", "an earlier function_call"),
        ({"stream": True}, "stream", "aren't streamed"),
        ({"prior_weight": 2}, "prior_weight", "less than or equal to 1"),
        ({"reasoning_effort": "high"}, "reasoning_effort", "not supported"),
    ],
)
def test_a_bad_request_names_its_cause_and_reaches_no_worker(fields, param, cause):
    rig = Rig()
    error = refusal(post(rig, predicate(), **fields))
    assert (error["param"], cause in error["message"], rig.source.requests) == (param, True, [])


def test_an_unknown_model_is_a_404_and_a_field_with_no_effect_is_named():
    assert refusal(post(Rig(), COLOURS, model="other"), 404)["code"] == "model_not_found"
    part = {"type": "input_text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit"}}
    extras = {"safety_identifier": "a", "prompt_cache_options": {"ttl": "30m"}}
    reply = post(Rig(), COLOURS, **_with({"role": "user", "content": [part]}), **extras)
    assert reply.headers["x-endstop-ignored"].split(", ") == [*extras, "prompt_cache_breakpoint"]


def test_too_many_options_are_refused_before_any_is_tokenised():
    rig = Rig(max_model_len=8192)
    rig.pipeline.encoder.encode_options = None
    error = refusal(post(rig, *[choice(*map(str, range(255)))] * 400))
    assert (error["code"], error["param"]) == ("too_many_question_tokens", "questions")


def test_the_limit_on_question_tokens_leaves_the_input_out():
    rig, asked = Rig(max_question_tokens=100, max_model_len=8192), predicate("a")
    decided(rig, asked, input="é" * 2000)
    assert "--max-question-tokens" in refusal(post(rig, *[asked] * 20))["message"]


def test_a_workers_refusal_or_its_broken_logits_give_no_answer():
    rig = Rig()
    rig.source.refusal = lambda request: request.id.endswith("-1") and Overloaded("Full.")
    refusal(post(rig, COLOURS), 429)
    assert rig.source.running == 0
    rig, generate = Rig(), rig.source.generate

    async def broken(request):
        async for event in generate(request):
            yield (
                replace(event, options=[LOWEST_LOGPROB] * 2) if hasattr(event, "options") else event
            )

    rig.source.generate = broken
    assert "NaN" in refusal(post(rig, predicate()), 500)["message"]


def test_a_client_that_leaves_cancels_the_question_and_its_prior():
    async def check():
        rig = Rig()
        rig.source.before_text = asyncio.Event()
        call = Call(rig, {"input": "a", "questions": [COLOURS]}, path=DECISIONS)
        await until(lambda: rig.source.running == 2)
        await call.leave()
        assert rig.source.running == 0

    asyncio.run(check())


def test_half_a_character_in_a_value_is_refused_since_the_answer_must_repeat_it():
    body = json.dumps({"input": "a\ud83d", "questions": [choice("a\ud83d", "b")]})
    error = refusal(Rig().send("POST", DECISIONS, content=body))
    assert error["param"] == "questions[0].choices[0].value"
