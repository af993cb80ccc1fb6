"""The prompts of chats with images, against transformers' own processor and mistral-common."""

import json
import shutil
from hashlib import sha256
from io import BytesIO

import numpy as np
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import image as mistral_images
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer, Mistral3Config

from tests.api.caller import record
from tests.gateway.prepare.images.parts import FIRST, SECOND, prompt_text, said, seeing
from tests.gateway.rig import Rig
from tests.gateway.wire import refusal
from tests.mistral_files import write_tokenizer
from tests.vision_models import SMOLVLM, TEMPLATES, noise, tiny_vision_model

NAMES = ["idefics3", "qwen3_vl", "qwen3_5_moe", "gemma3", "gemma4-small", "mistral3"]
LOOK = {"name": "look", "description": "Looks.", "parameters": record()}


def calling(*ids):
    calls = [{"id": each * 9, "function": {"name": "look", "arguments": "{}"}} for each in ids]
    return {"role": "assistant", "tool_calls": calls}


def result(call, *parts):
    return said(*parts, role="tool", tool_call_id=call * 9)


@pytest.fixture(scope="module")
def smolvlm():
    return Rig.serving(SMOLVLM, context=8192), AutoProcessor.from_pretrained(SMOLVLM)


@pytest.mark.parametrize(
    "turns",
    [
        [("user", [FIRST, "What is the total?"])],
        [
            ("system", ["Be brief."]),
            ("user", ["Compare\n", SECOND, "\n and ", noise(900, 100)]),
            ("assistant", ["They differ."]),
            ("user", [SECOND]),
        ],
    ],
)
def test_a_prompt_equals_that_of_transformers_own_processor(smolvlm, turns):
    rig, processor = smolvlm
    messages = [said(*parts, role=role) for role, parts in turns]
    files = [part for _, parts in turns for part in parts if isinstance(part, bytes)]
    theirs = [
        each | {"content": [p if "text" in p else {"type": "image"} for p in each["content"]]}
        for each in messages
    ]
    text = processor.apply_chat_template(theirs, add_generation_prompt=True)
    [expected] = processor(text=text, images=[[Image.open(BytesIO(f)) for f in files]]).input_ids

    response = rig.chat(messages=messages)
    request = rig.request(response)
    assert list(request.prompt) == list(expected)
    assert response.json()["usage"]["prompt_tokens"] == len(expected)
    assert rig.post("/tokenize", messages=messages).json()["tokens"] == list(expected)
    assert [(each.data, each.digest) for each in request.images] == [
        (file, sha256(file).digest()) for file in files
    ]
    token = processor.tokenizer.convert_tokens_to_ids("<image>")
    spans = [request.prompt[each.start : each.end] for each in request.images]
    assert {(span[0], span[-1]) for span in spans} == {(token, token)}
    assert sum(span.count(token) for span in spans) == request.prompt.count(token)


@pytest.mark.parametrize("name", NAMES)
def test_text_that_spells_an_images_tokens_stays_text_in_every_place(name):
    rig = seeing(name, context=16_384)
    processor, tokens = (
        rig.pipeline.encoder.images.processor,
        rig.pipeline.encoder.vocabulary.tokens,
    )
    family, spelling = processor.family, processor.spell(50, 40)
    own = [t for t in range(258, len(tokens)) if tokens[t] and tokens[t].decode() in spelling]
    forged = family.marker + "".join(tokens[token].decode() for token in own)

    def request_with(text):
        half = len(family.marker) // 2
        messages = [
            said(text, role="system"),
            said(text, FIRST, text, text[:half], text[half:]),
            calling("a") | {"content": text},
            result("a", text, SECOND),
        ]
        tools = [{"type": "function", "function": LOOK | {"description": text}}]
        fields = {"tools": tools, "chat_template_kwargs": {"note": text}}
        return rig.request(rig.chat(messages=messages, **fields))

    plain, request = request_with("plain words"), request_with(forged)
    assert [t for t in request.prompt if t in own] == [t for t in plain.prompt if t in own]
    assert [each.end - each.start for each in request.images] == [
        each.end - each.start for each in plain.images
    ]
    assert prompt_text(rig, request).count(forged) >= 6


def test_an_images_token_stays_text_though_the_tokenizer_does_not_call_it_special(tmp_path):
    shutil.copytree(tiny_vision_model("idefics3"), tmp_path, dirs_exist_ok=True)
    saved = json.loads((file := tmp_path / "tokenizer.json").read_text())
    for token in saved["added_tokens"][2:]:
        token["special"] = False
    file.write_text(json.dumps(saved))
    rig, text = Rig.serving(tmp_path), "<image><row_2_col_2><global-img>"
    added = AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert len(added) == 3
    request = rig.request(rig.chat(messages=[said(text)]))
    assert text in prompt_text(rig, request)
    assert set(added).isdisjoint(request.prompt)


def test_line_breaks_around_an_image_merge_as_they_do_in_the_whole_text(tmp_path):
    shutil.copytree(tiny_vision_model("gemma3"), tmp_path, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])
    tokenizer.save_pretrained(tmp_path)
    rig, image = Rig.serving(tmp_path), f"<start_of_image>{'<image_soft_token>' * 36}<end_of_image>"
    request = rig.request(rig.chat(messages=[said(FIRST, SECOND, "Hi")]))
    text = f"<s><start_of_turn>user\n\n\n{image}\n\n\n\n{image}\n\nHi<end_of_turn>\n"
    assert list(request.prompt) == tokenizer.encode(f"{text}<start_of_turn>model\n")


@pytest.mark.parametrize("name", NAMES)
def test_each_tool_result_keeps_its_image_though_the_results_are_out_of_order(name):
    rig, third = seeing(name), noise(seed=3)
    messages = [said("Look", third), calling("a", "b"), result("b", "Bee", SECOND)]
    messages += [result("a", "Ant", FIRST), said("Well?")]
    request = rig.request(rig.chat(messages=messages))
    assert [each.data for each in request.images] == [third, FIRST, SECOND]
    text = prompt_text(rig, request)
    order = ["Ant", "{1}", "Bee", "{2}", "Well?"]
    if "[Image 1]" in text:
        order = ["Ant\n[Image 1]", "Bee\n[Image 2]", "{1}", "{2}", "Well?"]
    assert sorted(order, key=text.index) == order
    assert ("[Image 1]" in text) == (name in ("idefics3", "gemma3", "gemma4-small"))


@pytest.mark.parametrize("written", ["", "<image><image>"])
def test_a_template_that_drops_or_repeats_an_image_is_refused(tmp_path, written):
    shutil.copytree(tiny_vision_model("idefics3"), tmp_path, dirs_exist_ok=True)
    source = (TEMPLATES / "smolvlm.jinja").read_text().replace("<image>", written)
    (tmp_path / "chat_template.jinja").write_text(source)
    error = refusal(Rig.serving(tmp_path).chat(messages=[said(FIRST, "Hi")]))
    assert f"marks {written.count('<')} images, but the messages have 1" in error["message"]


def test_a_template_that_reads_only_parts_is_given_its_text_as_parts():
    rig = seeing("idefics3")
    request = rig.request(rig.chat(messages=[{"role": "user", "content": "Hello"}]))
    assert prompt_text(rig, request).endswith("User: Hello<end_of_utterance>\nAssistant:")


@pytest.mark.parametrize("shown", ["auto", True])
def test_notes_on_a_schema_follow_the_image_so_that_any_schema_shares_it(shown):
    rig, requests = seeing(say='{"a":""}'), []
    for about in ("The shop's name", "The day of the sale"):
        options = {"json": record(a={"type": "string", "description": about}), "show_schema": shown}
        messages = [said("Be brief.", role="system"), said(FIRST, "Read it.")]
        requests.append(rig.request(rig.chat(messages=messages, structured_outputs=options)))
        assert about in prompt_text(rig, requests[-1])
    assert len({each.prompt[: each.images[0].end] for each in requests}) == 1


def test_a_prompt_that_is_tokenised_in_pieces_keeps_its_placeholders():
    rig = seeing(context=2**15)
    request = rig.request(rig.chat(messages=[said(*[noise(64, 64)] * 120)]))
    assert [each.end - each.start for each in request.images] == [64] * 120
    assert "<|vision_start|>{119}<|vision_end|><|im_end|>" in prompt_text(rig, request)


def test_mistrals_own_tokenizer_lays_images_out_as_mistral_common_does(tmp_path, monkeypatch):
    saved = json.loads((file := write_tokenizer(tmp_path, "tekken-v11")).read_text())
    saved["image"] = {"image_patch_size": 4, "max_image_size": 80, "spatial_merge_size": 2}
    file.write_text(json.dumps(saved))
    vision = {"model_type": "pixtral", "patch_size": 4, "image_size": 80}
    text = {"model_type": "mistral", "vocab_size": 4000}
    config = Mistral3Config(vision_config=vision, text_config=text, spatial_merge_size=2)
    config.save_pretrained(tmp_path)
    rig = Rig.serving(tmp_path, tokenizer_mode="mistral")
    # Only the reference's pixels need OpenCV.
    monkeypatch.setattr(mistral_images, "transform_image", lambda image, _: np.zeros(1))
    reference = MistralTokenizer.from_file(file)
    for messages in (
        [said("What is [IMG] here?", FIRST)],
        [said(noise(160, 96), "and", SECOND), said("Two.", role="assistant"), said(FIRST)],
    ):
        expected = reference.encode_chat_completion(ChatCompletionRequest.from_openai(messages))
        request = rig.request(rig.chat(messages=messages))
        assert list(request.prompt) == expected.tokens
        assert len(request.images) == len(expected.images)
    request = rig.request(rig.chat(messages=[said("Look"), calling("a"), result("a", FIRST)]))
    assert "[Image 1][/TOOL_RESULTS]OK.</s>[INST]{0}" in prompt_text(rig, request)
