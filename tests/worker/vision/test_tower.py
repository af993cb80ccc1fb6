"""Each family's tower, on each path, against transformers' own."""

from functools import cache

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModel

from endstop.images.processor import open_processor
from endstop.worker.cpu.tower import jobs
from endstop.worker.cpu.tower.layers import KernelTowerLayers
from endstop.worker.options import WorkerOptions
from endstop.worker.vision import large_tensors
from endstop.worker.vision import layers as plain
from endstop.worker.vision.layers import TowerLayers
from endstop.worker.vision.opening import open_tower
from tests.vision_models import FAMILIES, noise, tiny_vision_model

CPU = torch.device("cpu")
INPUTS = {"pixel_values", "image_grid_thw", "image_position_ids", "image_sizes"}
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
    (_, pixels, expected), (make, tolerance) = case(family), PATHS[path]

    def pauses():
        calls = []
        features = tower_of(family, make()).encode(pixels, lambda: calls.append(1))
        assert error(features.embeddings, expected) < tolerance
        return len(calls)

    usual = pauses()
    monkeypatch.setattr(plain, "_THREAD_SLICE", 1)
    monkeypatch.setattr(jobs, "_SLICE", 1)
    monkeypatch.setattr(large_tensors, "_SLICE", 2**10)
    assert pauses() > usual > 0


@pytest.mark.parametrize("path", ["float32", "kernels"])
@torch.inference_mode()
def test_a_pause_may_raise_and_runs_outside_the_towers_context(path):
    (_, pixels, _), tower = case("qwen3_vl"), tower_of("qwen3_vl", PATHS[path][0]())
    before, left = tower.encode(pixels, lambda: None).embeddings, iter(range(7))

    def pause():
        assert not torch.overrides.has_torch_function((before,))
        next(left)

    with pytest.raises(StopIteration):
        tower.encode(pixels, pause)
    assert not torch.overrides.has_torch_function((before,))
    assert torch.equal(tower.encode(pixels, lambda: None).embeddings, before)


class Shapes(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.seen.add(tuple(out.shape) if isinstance(out, torch.Tensor) else ())
        return out


@pytest.mark.parametrize("family", ["mistral3", "gemma4-small"])
@torch.inference_mode()
def test_no_mask_of_every_pair_of_patches_is_built(family):
    (_, pixels, expected), tower = case(family), tower_of(family, TowerLayers(CPU, torch.float32))
    with Shapes() as shapes:
        tower.encode(pixels, lambda: None)
    patches = 4 * len(expected)
    assert (1, patches, 32) in shapes.seen
    assert not [shape for shape in shapes.seen if sum(side >= patches for side in shape) > 1]


@pytest.mark.parametrize("path", ["float32", "kernels"])
@torch.inference_mode()
def test_no_slice_has_more_work_than_its_share(path, monkeypatch):
    share, patches, width, calls = 2**20, 1500, 64, []
    monkeypatch.setattr(plain, "_THREAD_SLICE", share // torch.get_num_threads())
    monkeypatch.setattr(jobs, "_SLICE", share // 2)
    monkeypatch.setattr(large_tensors, "_SLICE", 2**12)
    layers, linear, x = PATHS[path][0](), torch.nn.Linear(width, width), torch.randn(patches, width)
    layers.adopt(linear)

    def pauses(work):
        calls.clear()
        with layers.slices(lambda: calls.append(1)):
            work()
        return len(calls)

    heads = x.view(patches, 16, 4).transpose(0, 1)
    assert pauses(lambda: linear(x)) >= patches * width**2 / share
    assert pauses(lambda: layers.attend(heads, heads, heads, 1)) >= 2 * patches**2 * width / share
    assert pauses(lambda: x + x) >= x.numel() / 2**12


@torch.inference_mode()
def test_ropes_frequencies_keep_all_their_bits_beside_bfloat16_weights():
    module = tower_of("mistral3", PATHS["bfloat16"][0]())._module.vision_tower
    assert (module.dtype, module.rotary_emb.inv_freq.dtype) == (torch.bfloat16, torch.float32)
