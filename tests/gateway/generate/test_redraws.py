import pytest

from endstop.contract.request import Sampling
from tests.gateway.rig import EOS, Rig, byte_tokens
from tests.gateway.wire import collected, events, refusal, text_of

NOT_ONE = {"not": {"const": 1}}
either_way = pytest.mark.parametrize("stream", [False, True])


def valid_at_its_own_attempt(request, choice):
    return "22" if request.attempt == choice else "1"


@either_way
def test_only_the_choices_that_fail_are_redrawn_and_none_is_seen_invalid(stream):
    rig = Rig(valid_at_its_own_attempt)
    response = rig.chat(guided_json=NOT_ONE, n=3, stream=stream)
    assert [choice["text"] for choice in collected(response)] == ["22"] * 3
    asked = [(request.attempt, request.choices) for request in rig.source.requests]
    assert asked == [(0, (0, 1, 2)), (1, (1, 2)), (2, (2,))]


def test_usage_counts_discarded_draws_and_the_prompt_once():
    rig = Rig(valid_at_its_own_attempt)
    reply = rig.chat(guided_json=NOT_ONE, n=3, logprobs=True).json()
    assert reply["usage"]["completion_tokens"] == 3 * len("22") + 3 * len("1")
    assert reply["usage"]["prompt_tokens"] == len(rig.source.requests[0].prompt)
    assert [len(choice["logprobs"]["content"]) for choice in reply["choices"]] == [2, 2, 2]


@either_way
def test_a_choice_that_was_redrawn_says_how_often(stream):
    response = Rig(valid_at_its_own_attempt).chat(guided_json=NOT_ONE, n=3, stream=stream)
    bodies = events(response) if stream else [response.json()]
    ends = [each for body in bodies for each in body["choices"] if each["finish_reason"]]
    assert [each.get("redraws") for each in ends] == [None, 1, 2]


def test_a_redraw_samples_as_the_request_asked():
    rig = Rig("1")
    rig.chat(guided_json=NOT_ONE, temperature=0.2, top_p=0.5, top_k=9, seed=7)
    asked = Sampling(0.2, top_p=0.5, top_k=9, seed=7)
    assert [request.sampling for request in rig.source.requests] == [asked] * 5


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}])
def test_a_greedy_request_is_never_drawn_again(fields):
    rig = Rig(lambda request, _: "2" if request.attempt else "1")
    error = refusal(rig.chat(guided_json=NOT_ONE, **fields), 422)
    assert "`not`" in error["message"] and "temperature" in error["message"]
    assert len(rig.source.requests) == 1


@pytest.mark.parametrize("ending", [{}, {"reason": "length", "closed_early": True}])
def test_the_last_failed_draw_is_a_422_that_names_the_keyword(ending):
    rig = Rig("1", ending, max_redraws=2)
    error = refusal(rig.chat(guided_json=NOT_ONE), 422)
    assert "3 attempts" in error["message"] and "`not`" in error["message"]
    assert error["param"] == "guided_json"
    assert len(rig.source.requests) == 3


def test_a_held_stream_that_fails_shows_no_text():
    response = Rig("1").chat(guided_json=NOT_ONE, stream=True)
    role, last = events(response)
    assert text_of(role["choices"][0]) == ""
    assert last["error"]["code"] == "schema_unsatisfied"
    assert ": keep-alive" in response.text


def test_a_flowing_stream_that_fails_ends_in_an_error_and_not_a_finish():
    rig = Rig("12")
    *chunks, last = events(rig.chat(guided_json={"maximum": 5}, stream=True))
    assert [text_of(chunk["choices"][0]) for chunk in chunks] == ["", "1", "2"]
    assert "maximum" in last["error"]["message"]
    assert len(rig.source.requests) == 1


@either_way
def test_a_reply_marked_as_cut_off_is_not_checked(stream):
    [choice] = collected(Rig("[1,", {"reason": "length"}).chat(guided_json=NOT_ONE, stream=stream))
    assert (choice["text"], choice["finish_reason"]) == ("[1,", "length")


@pytest.mark.parametrize(
    ("text", "stop"),
    [("2END", "END"), ("2!", byte_tokens("!")[0]), ("2</s>", EOS)],
)
def test_an_included_stop_is_no_part_of_the_document(text, stop):
    response = Rig(text, {"stop_reason": stop}).chat(
        guided_json=NOT_ONE, include_stop_str_in_output=True
    )
    assert collected(response)[0]["text"] == text


def test_an_echoed_prompt_is_no_part_of_the_document_and_is_scored_once():
    rig = Rig(lambda request, _: "2" if request.attempt else "1")
    response = rig.complete(guided_json=NOT_ONE, echo=True, logprobs=0, stream=True)
    assert collected(response)[0]["text"] == "Hello2"


@pytest.mark.parametrize("stream", [False, True])
def test_invalid_beams_are_left_out_and_a_wider_search_looks_for_more(stream):
    def found(say):
        rig = Rig(lambda _, choice: str(say(choice)))
        schema = {"not": {"const": 0}}
        response = rig.chat(guided_json=schema, use_beam_search=True, n=3, stream=stream)
        return response, [len(request.choices) for request in rig.source.requests]

    response, widths = found(lambda choice: choice)
    assert ([choice["text"] for choice in collected(response)], widths) == (["1", "2"], [3])
    response, widths = found(lambda choice: choice * (choice > 6))
    assert [choice["text"] for choice in collected(response)] == ["7", "8", "9"]
    assert widths == [3, 6, 12]
    assert "schema_unsatisfied" in found(lambda _: 0)[0].text
