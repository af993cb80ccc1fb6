"""The prompts of chats with images, against transformers' own processor and mistral-common."""

from hashlib import sha256
from io import BytesIO

import pytest
from PIL import Image
from transformers import AutoProcessor

from tests.gateway.prepare.images.parts import FIRST, SECOND, said
from tests.gateway.rig import Rig
from tests.vision_models import SMOLVLM, noise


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
