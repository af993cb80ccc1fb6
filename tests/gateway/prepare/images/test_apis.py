"""Images reach the worker from every API, and in every request that a reply takes."""

from dataclasses import replace

import pytest

import endstop
from tests.api.caller import record
from tests.gateway.decisions.questions import choice, decided, predicate
from tests.gateway.decisions.questions import post as decide
from tests.gateway.messages.callers import COUNT, MESSAGES, result, sdk, text, use
from tests.gateway.prepare.images.parts import FIRST, SECOND, data_url, prompt_text, said, seeing
from tests.gateway.wire import refusal
from tests.vision_models import noise, tiny_vision_model

RESPONSES = "/v1/responses"
CALL = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}


def parts(*given):
    """Texts and files, as /v1/responses and /v1/decisions take them."""
    return [
        {"type": "input_text", "text": each}
        if isinstance(each, str)
        else {"type": "input_image", "image_url": data_url(each)}
        for each in given
    ]


def user(*given):
    return {"role": "user", "content": parts(*given)}


def output(*given):
    return {"type": "function_call_output", "call_id": "a", "output": parts(*given)}


def block(data):
    encoded = data_url(data).partition(",")[2]
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded},
    }


def files(request):
    return [each.data for each in request.images]


def test_a_stored_conversation_keeps_its_images_and_counts_them():
    rig = seeing(store_responses=True)
    first = rig.post(RESPONSES, input=[user("Look", FIRST)]).json()
    fields = {"previous_response_id": first["id"], "input": [CALL, output("Here", SECOND)]}
    second = rig.post(RESPONSES, **fields)
    assert files(request := rig.request(second)) == [FIRST, SECOND]
    assert "<tool_response>\nHere<|vision_start|>{1}" in prompt_text(rig, request)
    counted = rig.post(f"{RESPONSES}/input_tokens", **fields).json()["input_tokens"]
    assert counted == second.json()["usage"]["input_tokens"] == len(request.prompt)
    path = f"{RESPONSES}/{first['id']}/input_items?include=message.input_image.image_url"
    [item] = rig.send("GET", path).json()["data"]
    assert item["content"][1]["image_url"] == data_url(FIRST)


def test_truncation_drops_the_oldest_exchanges_when_there_are_too_many_images():
    rig = seeing(limit_mm_per_prompt="image=1")
    items = [user(FIRST), {"role": "assistant", "content": "Seen."}, user(SECOND)]
    assert refusal(rig.post(RESPONSES, input=items))["param"] == "input[2].content[0]"
    request = rig.request(rig.post(RESPONSES, input=items, truncation="auto"))
    assert files(request) == [SECOND]
    counted = rig.post(f"{RESPONSES}/input_tokens", input=items, truncation="auto")
    assert counted.json()["input_tokens"] == len(request.prompt)


def test_each_api_names_a_broken_image_by_its_own_path():
    rig, items = seeing(), [user(FIRST), CALL, output("a", "b", FIRST[:-200])]
    results = [result("a", [text("b"), block(b"%PDF")], is_error=True)]
    messages = [said("Look"), {"role": "assistant", "content": [use("a")]}]
    messages.append({"role": "user", "content": results})
    for response, param in (
        (rig.post(RESPONSES, input=items, instructions="Hi"), "input[2].output[2]"),
        (decide(rig, predicate(), input=items), "input[2].output[2]"),
        (rig.post(MESSAGES, messages=messages, max_tokens=9), "messages[2].content[0].content[1]"),
    ):
        assert response.status_code == 400
        assert f"The image in {param} can't be read" in response.json()["error"]["message"]


def test_anthropics_sdk_sends_images_in_messages_and_in_results():
    rig = seeing()
    messages = [
        {"role": "user", "content": [block(FIRST), text("Look")]},
        {"role": "assistant", "content": [use("a")]},
        {"role": "user", "content": [result("a", [block(SECOND)], is_error=True)]},
    ]
    model = rig.pipeline.options.model_names[0]
    reply = sdk(rig).messages.create(model=model, messages=messages, max_tokens=9)
    [request] = rig.source.requests
    assert files(request) == [FIRST, SECOND]
    assert "<tool_response>\nError: <|vision_start|>{1}" in prompt_text(rig, request)
    counted = rig.post(COUNT, messages=messages).json()["input_tokens"]
    assert counted == reply.usage.input_tokens == len(request.prompt)


@pytest.mark.parametrize(
    ("items", "shown"),
    [
        ([user(FIRST, SECOND)], "{1}<|vision_end|>Question:"),
        ([user("a", FIRST, SECOND, "b", "c")], "{1}<|vision_end|>Text: b\nc\n\nQuestion:"),
        ([user(FIRST), CALL, output(SECOND)], "</tool_response><|im_end|>\n<|im_start|>user\nQue"),
    ],
)
def test_a_decisions_questions_share_its_images_and_its_priors_have_none(items, shown):
    rig = seeing()
    decision = decided(rig, predicate(), choice("cat", "dog"), input=items)
    asked, priors = rig.source.requests
    assert (files(asked), files(priors), len(asked.queries)) == ([FIRST, SECOND], [], 3)
    assert shown in prompt_text(rig, asked)
    assert decision.usage.input_tokens > len(asked.prompt) > asked.images[-1].end


def test_a_redraw_and_a_beam_search_carry_the_images():
    rig = seeing(say=lambda request, _: "2" if request.attempt else "1")
    assert rig.chat(messages=[said(FIRST)], guided_json={"not": {"const": 1}}).is_success
    assert rig.chat(messages=[said(FIRST)], use_beam_search=True, n=2).is_success
    assert [files(each) for each in rig.source.requests] == [[FIRST]] * 3


def test_quotes_beside_an_image_need_a_source_of_their_own():
    rig = seeing(say='{"a":"x"}')
    prepare, schema = rig.grammars.prepare, record(a={"type": "string", "x-quote": True})

    async def quoting(constraint):
        prepared = await prepare(constraint)
        return replace(prepared, plan=replace(prepared.plan, quotes=(object(),)))

    rig.grammars.prepare, messages = quoting, [said(FIRST), said("Who sold it?")]
    error = refusal(rig.chat(messages=messages, structured_outputs={"json": schema}))
    assert (error["param"], error["code"]) == ("structured_outputs.source", "source_required")
    rig.chat(messages=messages, structured_outputs={"json": schema, "source": "x"})
    assert [(each.source, files(each)) for each in rig.source.requests] == [("x", [FIRST])]


def test_an_enums_options_are_scored_with_the_image_on_a_real_engine():
    options = {"json": record(a={"enum": ["x", "y"]}), "disable_any_whitespace": True}
    fields = {"structured_outputs": options | {"field_report": True}, "temperature": 0}
    with endstop.LLM(tiny_vision_model("qwen3_vl"), max_model_len=512, cpu_kernels="off") as llm:
        replies = [llm.chat([said(data)], **fields) for data in (FIRST, noise(seed=9))]
    reports = [each["choices"][0]["fields"][0] for each in replies]
    # Both prompts have the same tokens, so only the pixels can tell them apart.
    assert reports[0]["options"]["x"] != pytest.approx(reports[1]["options"]["x"], abs=1e-4)
