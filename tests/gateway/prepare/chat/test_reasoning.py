import pytest

from tests.gateway.rig import HELLO, TEMPLATE
from tests.gateway.tools.test_tools import TOOLS, TWO_CALLS, either_way, rig
from tests.gateway.wire import collected
from tests.tokenizers import with_markers

THINKER = TEMPLATE + (
    "{% if start == 'open' %}<think>\n"
    "{% elif start == 'closed' %}<think>\n\n</think>\n\n{% endif %}"
)


def thinking(server, **fields):
    return server.request(server.chat(**fields)).thinking


def test_the_prompt_says_whether_the_block_is_open_closed_or_yet_to_come():
    server = rig(chat_template=THINKER)
    unopened = thinking(server, thinking_token_budget=7)
    marks = map(with_markers().decode, (unopened.opening, unopened.closing, unopened.gap))
    assert (*marks, unopened.budget) == ("<think>", "\n</think>", "\n\n", 7)
    assert thinking(server, chat_template_kwargs={"start": "open"}).opening == ()
    assert thinking(server, chat_template_kwargs={"start": "closed"}) is None


@pytest.mark.parametrize(
    ("begun", "reasons"), [("<think>So", True), ("<think>a</think>So", False), ("So", False)]
)
def test_a_continued_message_reasons_only_if_it_is_in_the_block(begun, reasons):
    messages = [*HELLO, {"role": "assistant", "content": begun}]
    found = thinking(rig(chat_template=THINKER), messages=messages, continue_final_message=True)
    assert bool(found) == reasons


def test_the_flag_overrides_the_template_and_plain_completions_never_reason():
    assert thinking(rig()) is None
    assert thinking(rig(chat_template=THINKER, reasoning_parser="none")) is None
    server = rig(reasoning_parser="mistral")
    assert thinking(server).end == "[/THINK]"
    assert server.request(server.complete()).thinking is None


@either_way
def test_reasoning_is_returned_apart_and_is_neither_checked_nor_parsed(stream):
    server = rig(f"{TWO_CALLS}</think>12", {"reasoning_tokens": 5})
    response = server.chat(guided_json={"type": "integer"}, tools=TOOLS, stream=stream)
    [choice] = collected(response)
    assert (choice["reasoning"], choice["text"], "calls" in choice) == (TWO_CALLS, "12", False)
    if not stream:
        assert response.json()["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}
