"""A worker's gateway refuses the media that it can't read, and says where they can go."""

import pytest

from tests.gateway.media import MEDIA
from tests.gateway.rig import Rig
from tests.gateway.wire import refusal

IMAGE, *UNREAD = MEDIA
OTHER_SPELLINGS = [{"type": kind} for kind in ("image_embeds", "audio_url", "video")]


def points_to_the_sidecar(error):
    return "only text and images" in error["message"] and "`endstop sidecar`" in error["message"]


@pytest.mark.parametrize("part", [chat for _, chat in UNREAD] + OTHER_SPELLINGS)
def test_media_in_a_chat_points_to_the_sidecar(part):
    rig = Rig()
    for role in ("user", "tool"):
        messages = [{"role": role, "content": [{"type": "text", "text": "What?"}, part]}]
        for path in ("/v1/chat/completions", "/tokenize"):
            error = refusal(rig.post(path, messages=messages))
            assert points_to_the_sidecar(error)
            assert error["param"] == "messages[0].content[1].type"


@pytest.mark.parametrize("part", [part for part, _ in UNREAD])
def test_media_in_a_response_request_points_to_the_sidecar(part):
    rig = Rig()
    for item in (
        {"role": "user", "content": [part]},
        {"type": "function_call_output", "call_id": "a", "output": [part]},
    ):
        error = refusal(rig.post("/v1/responses", input=[item]))
        assert points_to_the_sidecar(error)
        assert error["param"] == "input"


@pytest.mark.parametrize("kind", ["txt", 1, ["image"]])
def test_a_mistyped_part_is_not_sent_to_the_sidecar(kind):
    error = refusal(Rig().chat(messages=[{"role": "user", "content": [{"type": kind}]}]))
    assert "should be 'text'" in error["message"]


def test_a_text_model_refuses_an_image_by_its_place():
    rig, (response_part, chat_part) = Rig(), IMAGE
    for path, name, part in (
        ("/v1/chat/completions", "messages", chat_part),
        ("/tokenize", "messages", chat_part),
        ("/v1/responses", "input", response_part),
    ):
        error = refusal(rig.post(path, **{name: [{"role": "user", "content": [part]}]}))
        assert "can't read images" in error["message"]
        assert error["param"] == f"{name}[0].content[0]"
