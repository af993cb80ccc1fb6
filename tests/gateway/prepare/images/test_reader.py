"""How a chat's images are read, limited and refused."""

import base64
import json
import logging
import struct
import zlib
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop.gateway.prepare.images import data_urls
from endstop.images import decoding
from tests.gateway.prepare.images.parts import FIRST, SECOND, data_url, image, said, seeing
from tests.gateway.rig import CHAT
from tests.gateway.tasks.test_replies import rig_for
from tests.gateway.wire import refusal
from tests.vision_models import noise

URL = data_url(FIRST)


def claiming(width, height):
    """A PNG whose header gives this size, though it has few pixels."""
    header = b"IHDR" + struct.pack(">II", width, height) + FIRST[24:29]
    return FIRST[:12] + header + struct.pack(">I", zlib.crc32(header)) + FIRST[33:]


@pytest.fixture
def decoded(monkeypatch):
    files, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda data: files.append(data) or decode(data))
    return files


@pytest.mark.parametrize(
    ("part", "ignored"),
    [
        ({"type": "image_url", "image_url": {"url": URL, "detail": "high"}}, None),
        ({"type": "image_url", "image_url": {"url": URL, "detail": None}}, None),
        ({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, "detail"),
        ({"type": "image_url", "image_url": URL, "uuid": "mine"}, "uuid"),
        ({"type": "input_image", "image_url": URL, "detail": "low"}, "detail"),
        ({"type": "image", "image": URL}, None),
        ({"type": "image", "url": URL}, None),
        ({"image_url": URL}, None),
    ],
)
def test_each_clients_spelling_is_read_and_what_has_no_effect_is_named(part, ignored):
    rig = seeing()
    response = rig.chat(messages=[said(part)])
    assert [each.data for each in rig.request(response).images] == [FIRST]
    assert response.headers.get("x-endstop-ignored") == ignored


@given(st.binary(max_size=60), st.integers(4, 20))
def test_base64_is_read_however_it_is_written_and_wherever_it_is_cut(data, piece):
    plain = base64.b64encode(data).decode()
    forms = [plain, plain.rstrip("="), quote(plain, safe=""), "\r\n".join(plain) + "\n"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data_urls, "_PIECE", piece)
        for text in (*forms, base64.urlsafe_b64encode(data).decode()):
            assert data_urls.read_data_url(f"DATA:image/jpg;a=b;base64,{text}") == data


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image(URL[:99] + "!" + URL[99:]), "not valid base64"),
        (image(URL[:99] + "é" + URL[99:]), "not valid base64"),
        (image("data:image/svg+xml,<svg/>"), ";base64"),
        (image(URL.partition(",")[2]), "Send a data: URL"),
        (image(b"%PDF-1.7"), "it is PDF"),
        (image(FIRST[:-200]), "truncated"),
        (image(claiming(9000, 8000)), "9000 by 8000 pixels, and --max-image-pixels"),
        (image(claiming(90_000, 80_000)), "too many pixels"),
        (image(noise(1000, 2)), "can't take 1000 by 2 pixels"),
        ({"type": "image_url", "uuid": "mine"}, "needs an image_url"),
        ({"type": "input_image", "file_id": "f"}, "stores no files"),
        ({"type": "image_url", "image_url": {"url": URL, "detail": "max"}}, "'high'"),
        ({"type": "image", "file": {"data": "", "spelling": ""}}, "needs an image_url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_place_and_cause_without_its_data(part, cause, caplog):
    rig, schema = seeing(), {"type": "object", "properties": {"a": {"description": "A note"}}}
    with caplog.at_level(logging.INFO):
        response = rig.chat(messages=[said(SECOND, "and", part)], guided_json=schema)
    error = refusal(response)
    assert error["param"].startswith("messages[0].content[2]")
    assert cause in error["message"]
    assert not rig.source.requests
    assert URL[22:34] not in response.text + caplog.text


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_only_a_user_or_a_tool_can_give_an_image(role):
    error = refusal(seeing().chat(messages=[said(FIRST, role=role), said("Hi")]))
    assert (error["param"], "can have an image" in error["message"]) == ("messages[0]", True)


def test_the_limits_on_a_requests_images_are_settings():
    rig = seeing(limit_mm_per_prompt="image=2")
    assert rig.chat(messages=[said(FIRST), said(SECOND)]).is_success
    error = refusal(rig.chat(messages=[said(FIRST), said(SECOND, FIRST)]))
    assert (error["param"], error["code"]) == ("messages[1].content[1]", "too_many_images")
    rig = seeing(max_image_pixels=2000)
    assert rig.chat(messages=[said(*[FIRST] * 8)]).is_success
    assert "8 times" in refusal(rig.chat(messages=[said(*[FIRST] * 9)]))["message"]
    blind = seeing(limit_mm_per_prompt="image=0")
    assert "turned off" in refusal(blind.chat(messages=[said(FIRST)]))["message"]


def test_a_model_that_reads_images_takes_a_larger_body_unless_it_is_told_otherwise():
    rigs = seeing(), seeing(language_model_only=True), seeing(max_body_bytes=2**23)
    assert [rig.pipeline.options.max_body_bytes >> 20 for rig in rigs] == [32, 8, 8]


def test_an_image_is_decoded_once_for_each_key(decoded):
    rig = seeing(api_key=("one", "two"))
    for key, question in (("one", "Who?"), ("one", "When?"), ("two", "Who?")):
        body = json.dumps({"messages": [said(FIRST, FIRST, question)]})
        assert rig.send(
            "POST", CHAT, content=body, headers={"authorization": f"Bearer {key}"}
        ).is_success
    assert decoded == [FIRST, FIRST]


def test_a_prompt_that_is_too_long_or_only_counted_decodes_nothing(decoded):
    rig, messages = seeing(context=64), [said(FIRST, SECOND)]
    count = rig.post("/tokenize", messages=messages).json()["count"]
    error = refusal(rig.chat(messages=messages))
    assert error["code"] == "context_length_exceeded"
    assert f"the prompt has {count}" in error["message"]
    assert not decoded


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_every_image_whole_or_is_refused(side):
    rig, messages = seeing("idefics3"), [said("Some words", noise(20, 8), "and others")]
    whole = rig.request(rig.chat(messages=messages))
    [span], kept = whole.images, 0
    framed = whole.prompt[span.start - 2 : span.end + 1]
    for keep in range(1, len(whole.prompt), 2):
        response = rig.chat(messages=messages, truncate_prompt_tokens=keep, truncation_side=side)
        if response.is_success:
            [span], kept = (request := rig.request(response)).images, kept + 1
            assert request.prompt[span.start - 2 : span.end + 1] == framed
        else:
            assert refusal(response)["param"] == "truncate_prompt_tokens"
    assert kept > 5


def test_a_task_refuses_an_image_by_name():
    error = refusal(rig_for("{}").chat(model="t", messages=[said(FIRST)]))
    assert "fitted on text" in error["message"]
