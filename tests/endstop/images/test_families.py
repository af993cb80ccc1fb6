"""The tokens that we count from an image's size, against those of transformers' processors."""

import json
import random
import shutil
import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from transformers import AutoConfig
from transformers.models.gemma3.processing_gemma3 import Gemma3Processor
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
from transformers.models.pixtral import image_processing_pil_pixtral
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

from endstop.contract.errors import StartupError
from endstop.images.processor import NoImages, open_processor
from tests.vision_models import noise, tiny_vision_model
from tests.worker.vision.reference import processor_of

# This module imports one function from its torchvision sibling, which the PIL one has too.
_SIBLING = "transformers.models.pixtral.image_processing_pixtral"
sys.modules[_SIBLING] = image_processing_pil_pixtral
PixtralProcessor = import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor
del sys.modules[_SIBLING]

# Most whole processors need torchvision for video. So each one's own method is given the attributes
# that it reads, and the arrays that the image processor really makes.
GEMMA3_IMAGE = "\n\n<start_of_image>" + 36 * "<image_soft_token>" + "<end_of_image>\n\n"
PROCESSORS = {
    "idefics3": (Idefics3Processor, {"image_seq_len": 16, "global_image_tag": "<global-img>"}),
    "qwen3_vl": (Qwen3VLProcessor, {}),
    "gemma3": (Gemma3Processor, {"full_image_sequence": GEMMA3_IMAGE}),
    "gemma4-small": (Gemma4Processor, {"boi_token": "<|image>", "eoi_token": "<image|>"}),
    "mistral3": (PixtralProcessor, {"patch_size": 4, "spatial_merge_size": 2}),
}
TOKENS = {"fake_image_token": "<fake_token_around_image>"}
TOKENS |= {"image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}


@pytest.mark.parametrize("name", PROCESSORS)
def test_an_image_of_any_size_is_spelt_as_transformers_spells_it(name):
    ours, (kind, fields) = processor_of(tiny_vision_model(name)), PROCESSORS[name]
    theirs = SimpleNamespace(
        image_processor=ours._processor, image_token=ours.family.token, **TOKENS | fields
    )
    extra = {"return_row_col_info": True} if ours.family.in_tiles else {}
    generator, sides = random.Random(0), [1, 2, 7, 8, 31, 32, 33, 64, 65, 400]
    for _ in range(80):
        size = [generator.choice([*sides, generator.randint(1, 300)]) for _ in "xy"]
        try:
            arrays = ours._processor([Image.new("RGB", size)], **extra)
        except (ValueError, ZeroDivisionError):
            with pytest.raises(ValueError, match=r"aspect ratio|too narrow"):
                ours.spell(*size)
            continue
        expected = vars(kind)["replace_image_token"](theirs, arrays, 0)
        assert ours.spell(*size) == expected, size


def test_the_unified_gemma_s_patches_are_those_of_the_pooled_one_joined():
    data = noise()
    joined = processor_of(tiny_vision_model("gemma4_unified")).pixels(data)
    apart = processor_of(tiny_vision_model("gemma4-small")).pixels(data)
    small = dict(
        zip(map(tuple, apart["image_position_ids"][0]), apart["pixel_values"][0], strict=True)
    )
    count = joined["num_soft_tokens_per_image"][0]
    assert count == apart["num_soft_tokens_per_image"][0]
    for index in range(count):
        x, y = 2 * joined["image_position_ids"][0, index]
        blocks = [[small[x + i, y + j].reshape(4, 4, 3) for i in (0, 1)] for j in (0, 1)]
        expected = np.concatenate([np.concatenate(row, 1) for row in blocks])
        assert np.array_equal(joined["pixel_values"][0, index], expected.flatten())


def opened(folder, overrides=None):
    return open_processor(folder, AutoConfig.from_pretrained(folder), False, overrides)


def test_settings_come_from_either_file_and_the_flag_overrides_them(tmp_path):
    folder = shutil.copytree(tiny_vision_model("qwen3_vl"), tmp_path / "model")
    usual, file = opened(folder).spell(500, 500), folder / "preprocessor_config.json"
    assert opened(folder, {"max_pixels": 1024}).spell(500, 500) == "<|image_pad|>" * 16 != usual
    with pytest.raises(StartupError, match="has max_pixel, which"):
        opened(folder, {"max_pixel": 1024})
    with pytest.raises(StartupError, match="Can't set up the image processor"):
        opened(folder, {"max_pixels": "many"})

    settings = json.loads(file.read_text())
    file.unlink()
    assert opened(folder) == NoImages("its checkpoint has no preprocessor_config.json")
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert opened(folder).spell(500, 500) == usual


def test_mistral_needs_no_file_for_its_processor(tmp_path):
    folder = shutil.copytree(source := tiny_vision_model("mistral3"), tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    data = noise(200, 90)
    assert np.array_equal(*(opened(each).pixels(data)["pixel_values"] for each in (folder, source)))
