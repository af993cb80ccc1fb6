"""SmolVLM-256M's real weights, under the default arithmetic, against transformers in float32."""

from io import BytesIO

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoProcessor

from endstop.contract.request import PromptImage
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from tests.vision_models import SMOLVLM
from tests.worker.engines import greedy, hub_model, loaded_for, run
from tests.worker.model.agreement import reference_model

ONE_TILE = {"do_image_splitting": False}
RECEIPT = "CORNER BAKERY\n\nBread   3.20\nCoffee   4.15\n\nTOTAL   7.35"


@pytest.mark.slow
def test_smolvlm_reads_a_receipt_as_transformers_does():
    image = Image.new("RGB", (400, 420), "ivory")
    ImageDraw.Draw(image).text((30, 40), RECEIPT, "black", ImageFont.load_default(36))
    image.save(file := BytesIO(), "PNG")
    folder = hub_model(SMOLVLM)
    processor = AutoProcessor.from_pretrained(folder)
    text = "<|im_start|>User:<image>What is the total?<end_of_utterance>\nAssistant:"
    inputs = processor(text=text, images=[image], return_tensors="pt", **ONE_TILE)
    theirs = reference_model(folder).generate(
        **inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
    )
    best = torch.cat(theirs.logits).log_softmax(1).max(1)

    prompt = inputs["input_ids"][0].tolist()
    start = prompt.index(processor.image_token_id)
    images = (PromptImage(file.getvalue(), b"receipt", start, start + 64),)
    vocabulary = read_vocabulary(processor.tokenizer, frozenset())
    options = {"max_model_len": 256, "drafts": False, "mm_processor_kwargs": ONE_TILE}
    loaded = loaded_for(folder, vocabulary, **options)
    request = greedy(prompt, len(best.values), images=images)
    [choice] = run(loaded.core, request, images=loaded.images)[0].choices.values()
    assert choice.tokens == best.indices.tolist()
    assert [each.value for each in choice.logprobs] == pytest.approx(best.values.tolist(), abs=0.05)
    assert "7.35" in choice.text
