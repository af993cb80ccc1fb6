import re
from random import Random

import pytest

from loadtest import compare
from loadtest.client import Reply, drive, is_valid_document
from loadtest.workloads import extraction, free_text
from tests.servers import smol_server


def test_streamed_and_whole_requests_are_counted_alike():
    bodies = [extraction(Random(0)), free_text(Random(0)) | {"max_tokens": 5, "seed": 1}]
    streamed, whole = (drive(smol_server().url, bodies, 2, stream) for stream in (True, False))
    assert [(r.text, r.tokens) for r in streamed.replies] == [
        (r.text, r.tokens) for r in whole.replies
    ]
    assert is_valid_document(bodies[0], streamed.replies[0])
    assert streamed.replies[1].tokens == 5


@pytest.mark.parametrize(("text", "reason"), [("{", "stop"), ("[]", "stop"), ("{}", "length")])
def test_a_broken_wrong_or_closed_document_is_not_counted_as_valid(text, reason):
    body = {"response_format": {"json_schema": {"schema": {"type": "object"}}}}
    assert not is_valid_document(body, Reply(text, 1, 0.1, reason))


def test_a_comparison_has_a_row_for_each_server_and_a_ratio_to_the_last(capsys):
    url = smol_server().url
    size = ["--clients", "1", "--requests", "1", "--rounds", "1", "--seed", "0"]
    compare.main([f"a={url}", f"b={url}/v1", "--workloads", "extraction", *size])
    *_, first, last = capsys.readouterr().out.splitlines()
    assert re.match(r"\| extraction \| 1 \| a \| [\d.]+ \| [\d.]+ \(.*\(1 of 1\)", first)
    assert re.match(r"\| extraction \| 1 \| b \| [\d.]+ \|  \|", last)


def test_a_failed_request_ends_the_measurement_with_its_cause():
    with pytest.raises(SystemExit, match="temperature"):
        drive(smol_server().url, [free_text(Random(0)) | {"temperature": -1}], 1)
