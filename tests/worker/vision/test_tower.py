"""Each family's tower, on each path, against transformers' own."""

from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModel

from endstop.images.processor import open_processor
from endstop.worker.cpu.tower import jobs
from endstop.worker.cpu.tower.layers import KernelTowerLayers
from endstop.worker.options import WorkerOptions
from endstop.worker.vision import layers as plain
from endstop.worker.vision.layers import TowerLayers
from endstop.worker.vision.opening import open_tower
from tests.vision_models import FAMILIES, noise, tiny_vision_model

CPU = torch.device("cpu")
# Each path has its layers, and the most error that it may have for features of length 1.
PATHS = {
    "float32": (lambda: TowerLayers(CPU, torch.float32), 1e-5),
    "bfloat16": (lambda: TowerLayers(CPU, torch.bfloat16), 0.05),
    "kernels": (lambda: KernelTowerLayers(2), 1e-3),
}


@cache
def case(family):
    """Return a bfloat16 checkpoint's processor, some pixels, and their features in float32."""
    folder = tiny_vision_model(family, torch.bfloat16)
    processor = open_processor(folder, AutoConfig.from_pretrained(folder), False, None)
    pixels = processor.pixels(noise(70, 40))
    model = AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    inputs = {name: torch.as_tensor(array) for name, array in pixels.items() if name in INPUTS}
    with torch.inference_mode():
        output = model.get_image_features(**inputs, return_dict=True)
    levels = (output.pooler_output, *(output.get("deepstack_features") or ()))
    return processor, pixels, torch.stack([torch.cat(list(level)) for level in levels], 1)


INPUTS = {"pixel_values", "image_grid_thw", "image_position_ids", "image_sizes"}


def tower_of(family, layers):
    folder = tiny_vision_model(family, torch.bfloat16)
    tower = open_tower(folder, case(family)[0], WorkerOptions(), layers, torch.bfloat16)
    tower.read()
    return tower


def error(features, expected):
    assert features.shape == expected.shape
    return (features.float() - expected).norm() / expected.norm()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_features_match_transformers_in_slices_of_any_size(family, path, monkeypatch):
    (_, pixels, expected), (make, tolerance), pauses = case(family), PATHS[path], []
    for size in (2**30, 1):
        monkeypatch.setattr(plain, "_THREAD_SLICE", size)
        monkeypatch.setattr(jobs, "_SLICE", size)
        calls = []
        features = tower_of(family, make()).encode(pixels, lambda: calls.append(1))  # noqa: B023
        assert error(features.embeddings, expected) < tolerance
        pauses.append(len(calls))
    assert pauses[1] >= pauses[0] > 0
