"""Published configs build their towers, whose tensors have the names that we ask for."""

import json
import re

import pytest

from endstop.images.processor import open_processor
from endstop.worker.model.images import ImageInputs
from endstop.worker.vision.tower import meta_tower
from endstop.worker.weights.files import plain_name
from tests.worker.model.outlines import PUBLISHED, published_config

CHECKPOINTS = {name: json.loads(path.read_bytes()) for name, path in PUBLISHED.items()}


@pytest.mark.parametrize(
    "name", [name for name, each in CHECKPOINTS.items() if each["config"].get("vision_config")]
)
def test_a_published_tower_is_found(name, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"do_resize": true}')
    config = published_config(name)
    processor = open_processor(tmp_path, config, False, None)
    wanted = {
        re.sub(r"\.\d+\.", ".{n}.", plain_name(k)) for k in meta_tower(processor).state_dict()
    }
    stored = {plain_name(each) for each in CHECKPOINTS[name]["tensors"] if "vis" in each}
    assert stored
    assert stored <= wanted
    assert ImageInputs.of(processor.family, config).depth == (4 if "qwen3-vl" in name else 1)
    assert processor.spell(1024, 768).count(processor.family.token) >= 256
