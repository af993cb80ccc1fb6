"""A value is overruled if the mask took most of its probability, and not just of its layout's."""

import pytest

from endstop.contract.events import ConstrainedLogprob
from endstop.gateway.generate.reports import overruling
from endstop.gateway.generate.reports.answer_tokens import AnswerTokens
from tests.grammar_cache.grammars import smol


def is_overruled(pieces, value, at, wanted, share=0.9):
    """At step `at`, the model gave `share` to the text `wanted`, which the mask took."""
    vocabulary = smol().vocabulary
    ids = smol().compiler.tokens.speller.ids
    logprobs = [ConstrainedLogprob(ids[piece.encode()], 0.0) for piece in pieces]
    logprobs[at] = ConstrainedLogprob(
        logprobs[at].token, 0.0, (), 1 - share, ((ids[wanted.encode()], share),)
    )
    start = "".join(pieces).rindex(value)
    span = (start, start + len(value)) if "{" in pieces[0] else None
    return overruling.is_overruled(AnswerTokens(logprobs, vocabulary), span)


WORD = ['{"', "a", '":', ' "', "red", '"}']
NUMBER = ['{"', "a", '":', " ", "1", ".", "5", "}"]
NULL = ['{"', "a", '":', " null", "}"]


@pytest.mark.parametrize(
    ("pieces", "value", "at", "wanted", "expected"),
    [
        (WORD, '"red"', 4, "blue", True),
        (WORD, '"red"', 5, " wine", True),
        (WORD, '"red"', 3, " null", True),
        (WORD, '"red"', 4, "Red", False),
        (WORD, '"red"', 5, '",', False),
        (WORD, '"red"', 3, "\n", False),
        (WORD, '"red"', 1, "b", False),
        (NUMBER, "1.5", 4, "2", True),
        (NUMBER, "1.5", 3, " -", True),
        (NUMBER, "1.5", 7, "5", True),
        (NUMBER, "1.5", 7, "0", False),
        (NUMBER, "1.5", 7, ",", False),
        (NUMBER, "1.5", 3, ' "', False),
        (NULL, "null", 3, ' "', True),
        (NULL, "null", 3, " None", False),
        (["red"], "red", 0, "blue", True),
        (["red"], "red", 0, " Red", False),
    ],
)
def test_only_a_masked_token_that_would_change_the_value_counts(
    pieces, value, at, wanted, expected
):
    assert is_overruled(pieces, value, at, wanted) == expected
    assert not is_overruled(pieces, value, at, wanted, share=0.4)
