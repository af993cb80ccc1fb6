import pytest

from loadtest.validity import Outcome, judge

NUMBER = {"type": "number"}


@pytest.mark.parametrize(
    ("schema", "text", "ending", "outcome"),
    [
        (NUMBER, "1", {"finish_reason": "stop"}, Outcome.VALID),
        (NUMBER, "1", {"finish_reason": "length", "closed_early": True}, Outcome.CLOSED_EARLY),
        (NUMBER, "1.", {"finish_reason": "length"}, Outcome.CUT_OFF),
        (NUMBER, "1.", {"finish_reason": "length", "closed_early": True}, Outcome.INVALID),
        (NUMBER, "NaN", {"finish_reason": "stop"}, Outcome.INVALID),
        ({"format": "date"}, '"2021-02-30"', {"finish_reason": "stop"}, Outcome.INVALID),
        ({"pattern": r"\p{L}"}, '"a"', {"finish_reason": "stop"}, Outcome.UNJUDGED),
    ],
)
def test_each_kind_of_reply_is_counted_apart(schema, text, ending, outcome):
    assert judge(schema, {"message": {"content": text}, **ending}).outcome == outcome
