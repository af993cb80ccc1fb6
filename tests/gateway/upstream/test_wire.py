"""Reading an upstream's server-sent events, with no server."""

import json

import pytest

from endstop.gateway.upstream import wire

# Besides CR and LF, `str.splitlines` splits at these. An event stream doesn't.
SEPARATORS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"
chunk_sizes = pytest.mark.parametrize("size", [1, 2, 7, 10_000])


def data_line(text):
    """JSON escapes the control characters, and leaves the other separators raw."""
    return "data: " + json.dumps({"choices": [{"delta": {"content": text}}]}, ensure_ascii=False)


def texts(stream, size):
    """What is read from a stream that arrives `size` bytes at a time."""
    body, events = stream.encode(), wire.EventStream()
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
