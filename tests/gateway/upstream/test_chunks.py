"""Reading an upstream's server-sent events, with no server."""

import json

import pytest

from endstop.contract.errors import BadRequest
from endstop.gateway.upstream.client.chunks import EventStream

# Besides CR and LF, `str.splitlines` splits at these. An event stream doesn't.
SEPARATORS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"
chunk_sizes = pytest.mark.parametrize("size", [1, 2, 7, 10_000])


def data_line(text):
    """JSON escapes the control characters, and leaves the other separators raw."""
    return "data: " + json.dumps({"choices": [{"delta": {"content": text}}]}, ensure_ascii=False)


def texts(stream, size):
    """What is read from a stream that arrives `size` bytes at a time."""
    body, events = stream.encode(), EventStream()
    chunks = (body[start : start + size] for start in range(0, len(body), size))
    return [piece.text for chunk in chunks for piece in events.feed(chunk)]


@chunk_sizes
@pytest.mark.parametrize("separator", "\r\n" + SEPARATORS, ids=ascii)
def test_a_line_separator_in_a_reply_is_text(separator, size):
    text = f"a{separator}b"
    assert texts(f"{data_line(text)}\n\ndata: [DONE]\n\n", size) == [text]


@chunk_sizes
@pytest.mark.parametrize("separator", SEPARATORS, ids=ascii)
def test_a_line_separator_does_not_end_a_comment(separator, size):
    assert texts(f": {separator}{data_line('no')}\n\n{data_line('yes')}\n\n", size) == ["yes"]


@chunk_sizes
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=ascii)
def test_lines_end_at_cr_or_lf_and_events_without_data_are_skipped(end, size):
    lines = ["id: 1", data_line("a"), "", ": hello", "", "event: ping", "", data_line("b"), "", ""]
    assert texts(end.join(lines), size) == ["a", "b"]


OVERFLOW, NO_MODEL = (400, "context_length_exceeded"), (404, "model_not_found")


# Their beginnings, from the sources of present and earlier versions.
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("This model's maximum context length is 8 tokens. However,", OVERFLOW),
        ("'max_tokens' or 'max_completion_tokens' is too large: 9.", OVERFLOW),
        ("max_completion_tokens=9 cannot be greater than max_model_len=8.", OVERFLOW),
        ("max_tokens must be at least 1, got 0.", OVERFLOW),
        ("The decoder prompt (length 9) is longer than the maximum model length of 8.", OVERFLOW),
        ("Input length (9) exceeds model's maximum context length (8).", OVERFLOW),
        ("Input length (9 tokens) exceeds the maximum allowed length (8 tokens).", OVERFLOW),
        ("The input (9 tokens) is longer than the model's context length (8 tokens).", OVERFLOW),
        ("Requested token count exceeds the model's maximum context length.", OVERFLOW),
        ("Multimodal prompt is too long after expanding multimodal tokens.", OVERFLOW),
        ("The model `a\nb` does not exist.", NO_MODEL),
        ("Got LoRA adapter that has never been loaded: a", NO_MODEL),
        ("LoRA adapter 'a' was requested, but LoRA is not enabled.", NO_MODEL),
        ("model 'a' not found", NO_MODEL),
        ("1 validation error: {'input': \"This model's maximum context length is\"}", (400, None)),
    ],
)
def test_an_upstreams_words_become_the_gateways_codes(message, expected):
    event = json.dumps({"error": {"message": message, "code": 400}})
    with pytest.raises(BadRequest) as raised:
        texts(f"data: {event}\n\n", 10_000)
    assert (raised.value.status, raised.value.code) == expected
    assert message in raised.value.message
