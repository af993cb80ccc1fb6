"""The text model's forward passes over images, against transformers, with no scheduler."""

import json
import shutil

import numpy as np
import pytest
import torch

from endstop.worker.backend import TorchBackend
from endstop.worker.cpu.backend import KernelBackend
from endstop.worker.model.batch import Batch, SpanImages, TokenSpan
from endstop.worker.options import WorkerOptions
from tests.vision_models import tiny_vision_model
from tests.worker.model.images import LENGTH, largest_error, read_into

both_backends = pytest.mark.parametrize("kind", [TorchBackend, KernelBackend])
ERROR = 5e-4


@torch.inference_mode()
def model_of(kind, folder, **changes):
    backend = kind(WorkerOptions(cpu_threads=2))
    return backend.model(read_into(backend, folder, **changes), 36, 3)


@both_backends
@pytest.mark.parametrize(
    "name", ["qwen3_vl", "qwen3_5_moe", "gemma3", "gemma4-small", "gemma4-moe", "gemma4_unified"]
)
def test_mixed_batches_match_transformers(name, kind):
    model = model_of(kind, folder := tiny_vision_model(name))
    assert largest_error(model, folder) < ERROR
    assert largest_error(model, folder, [[(0, 0, LENGTH), (2, 0, 35)]], LENGTH) < ERROR
    # A hit in the prefix cache may end inside an image. A recurrent state can't go back there.
    if not model.state.layout.recurrent:
        assert largest_error(model, folder, [[(0, 16, 36)]], LENGTH) < ERROR


@both_backends
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_moe"])
def test_a_causal_model_may_end_a_chunk_inside_an_image(name, kind):
    model = model_of(kind, folder := tiny_vision_model(name))
    chunks = [[(0, 0, 4)], [(0, 4, 5)], [(0, 5, 31)], [(0, 31, LENGTH)]]
    assert largest_error(model, folder, chunks) < ERROR


@both_backends
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_vl", {"depth": 2}),
        ("qwen3_vl", {"mrope_section": (2, 1, 0)}),
        ("qwen3_5_moe", {"mrope_section": (2, 0, 1)}),
        ("gemma3", {"bidirectional": "sliding"}),
        ("gemma4-moe", {"bidirectional": "none"}),
        ("gemma4-moe", {"bidirectional": "all"}),
    ],
    ids=str,
)
def test_a_model_that_loses_a_feature_disagrees(name, change, kind):
    folder = tiny_vision_model(name)
    assert largest_error(model_of(kind, folder, **change), folder) > 10 * ERROR


@both_backends
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        # DeepStack adds to the last layer's output, when only the rows with logits would be left.
        ("qwen3_vl", {"num_hidden_layers": 2}),
        # Transformers' modules run this activation, even beside the kernels.
        ("qwen3_vl", {"hidden_act": "relu"}),
        ("gemma3", {"hidden_activation": "relu"}),
        ("idefics3", {"model_type": "granite", "embedding_multiplier": 3.0}),
    ],
    ids=str,
)
def test_unusual_text_models_match_transformers(name, fields, kind, tmp_path):
    folder = with_text_config(tiny_vision_model(name), tmp_path / "changed", **fields)
    assert largest_error(model_of(kind, folder), folder) < ERROR


def with_text_config(source, folder, **fields):
    config = json.loads((shutil.copytree(source, folder) / "config.json").read_bytes())
    config["text_config"] |= fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_no_token_sees_keys_that_are_not_yet_written():
    images = SpanImages(np.arange(2), torch.zeros(2, 1, 8), np.zeros((3, 2)), np.array([9, 9]))
    spans = [TokenSpan([0, 0], 4, [[0]], 1, images=images), TokenSpan([0, 0], 7, [[1]], 1)]
    assert Batch.of(spans).last_seen.tolist() == [5, 5, 7, 8]
