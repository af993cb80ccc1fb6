import re
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.contract.stops import StopMatcher

texts = st.text("ab \0é🦔", max_size=24)
stop_lists = st.lists(st.text("ab \0é🦔", min_size=1, max_size=5), max_size=4)


def naive_stop(text, stops, include=False, may_begin=lambda before: True):
    """The specification, slowly: the match that ends first, and of those the longest."""
    for end in range(1, len(text) + 1):
        for start in range(end):
            if text[start:end] in stops and may_begin(text[:start]):
                return text[: end if include else start], text[start:end]
    return text, None


def naive_hold(text, stops, may_begin=lambda before: True):
    for start in range(len(text)):
        if may_begin(text[:start]) and any(stop.startswith(text[start:]) for stop in stops):
            return text[start:]
    return ""


@st.composite
def pieces(draw):
    text = draw(texts)
    cuts = sorted(draw(st.lists(st.integers(0, len(text)))))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def reader(predicate):
    read = []
    return lambda piece: (read.append(piece), predicate("".join(read)))[1]


@settings(max_examples=1500)
@given(pieces(), stop_lists, st.booleans(), st.sampled_from([".*", "(..)*", ".*a", "b+", ""]))
def test_any_split_gives_the_naive_result_and_holds_back_no_more(parts, stops, include, pattern):
    def complete(before):
        return re.fullmatch(pattern, before) is not None

    matcher = StopMatcher(stops, include, None if pattern == ".*" else reader(complete))
    fed = sent = ""
    for part in parts:
        fed += part
        sent += matcher.feed(part)
        if matcher.match:
            break
        assert sent + naive_hold(fed, stops, complete) == fed
    sent += matcher.flush()
    assert (sent, matcher.match) == naive_stop("".join(parts), stops, include, complete)


def test_the_match_that_completes_first_wins_whatever_the_order():
    for stops in (["abcd", "bc", "c"], ["c", "bc", "abcd"]):
        matcher = StopMatcher(stops)
        assert (matcher.feed("xabcd"), matcher.match) == ("xa", "bc")


def test_a_long_stop_holds_back_nothing_that_cannot_begin_it():
    assert StopMatcher(["z" * 1000]).feed("Hello") == "Hello"


def test_a_match_passed_over_while_unarmed_can_overlap_a_later_one():
    matcher = StopMatcher(["aa"])
    assert matcher.feed("aa", armed=False) == "a"
    assert (matcher.feed("ab"), matcher.match) == ("", "aa")


def test_hidden_text_matches_but_is_never_sent():
    matcher = StopMatcher(["<s>user"])
    sent = [matcher.feed("<s>", shown=False), matcher.feed("us"), matcher.feed("!")]
    assert sent == ["", "", "us!"]
    sent = [matcher.feed("<s>", shown=False), matcher.feed("user")]
    assert (sent, matcher.match) == (["", ""], "<s>user")


def test_the_work_for_a_character_does_not_grow_with_the_text():
    matcher = StopMatcher(["a" * 1000 + "b"])

    def lines_run_by(text):
        lines = 0

        def count(frame, event, argument):
            nonlocal lines
            # The garbage collector may run other files' callbacks and finalisers meanwhile.
            lines += frame.f_code.co_filename == StopMatcher.feed.__code__.co_filename
            return count

        previous = sys.gettrace()
        sys.settrace(count)
        matcher.feed(text)
        sys.settrace(previous)
        return lines

    matcher.feed("a" * 2_000)
    early = lines_run_by("a" * 50)
    matcher.feed("a" * 20_000)
    assert lines_run_by("a" * 50) == early > 0
