"""Published models at their real sizes: each loads, can be captured, and makes few launches."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from endstop.worker.model.batch import SpanImages
from tests.worker.cuda.meta import batch_of, divert_launches, meta_model
from tests.worker.model.families import mostly_slow
from tests.worker.model.images import image_inputs
from tests.worker.model.outlines import PUBLISHED, published_config, published_weights

MOST_FOR_A_LAYER = {"dense": 22, "experts": 30}


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        on_device = any(getattr(each, "is_meta", False) for each in args)
        if on_device and not op.is_view and "empty" not in op.__name__:
            self.names.append(op.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", mostly_slow(PUBLISHED, ["llama-3.1-8b", "gpt-oss-20b"]))
def test_a_published_model_loads_and_runs_with_few_launches_and_no_sync(name, monkeypatch):
    launches = Launches()
    divert_launches(monkeypatch, lambda kernel, *_, **__: launches.names.append(kernel.__name__))
    weights, tensors = published_weights(name, most_experts=8)
    layers = weights.module.config.num_hidden_layers
    most = MOST_FOR_A_LAYER["experts" if weights.expert_layers() else "dense"]
    model = meta_model(weights)
    assert tensors.read == set(tensors)

    monkeypatch.setattr("endstop.worker.cuda.graphs.BUCKETS", (1, 64))
    model.prepare(lambda run: run)
    assert set(model.graphs) == {1, 64}
    for spans in model.graphs:
        launches.names.clear()
        with launches:
            assert len(model.forward(batch_of(model, spans, 1))) == spans
        assert 9 * layers <= len(launches.names) <= most * layers


@pytest.mark.parametrize(
    ("name", "more_launches", "more_numbers"),
    # Qwen3-VL has four levels and gathers RoPE's axes. Its tokens have two more axes and a row.
    [("qwen3-vl-2b", 5, 3), pytest.param("gemma-3-27b", 1, 2, marks=pytest.mark.slow)],
)
def test_images_add_a_few_launches_and_numbers_and_no_sync(
    name, more_launches, more_numbers, monkeypatch
):
    launches, images = Launches(), image_inputs(config := published_config(name))
    divert_launches(monkeypatch, lambda kernel, *_, **__: launches.names.append(kernel.__name__))
    blind, seeing = (meta_model(published_weights(name)[0], each) for each in (None, images))
    assert blind.state.embeddings.numel() == 0

    def count(model, batch):
        launches.names.clear()
        with launches:
            model.forward(batch)
        return len(launches.names)

    text = batch_of(blind, 64, 1)
    assert count(seeing, text) - count(blind, text) == more_launches
    assert len(seeing.state.pack(text)) - len(blind.state.pack(text)) == 64 * more_numbers
    embeddings = torch.zeros(64, images.depth, config.text_config.hidden_size)
    parts = SpanImages(np.arange(64), embeddings, np.tile(text.positions, (3, 1)), text.positions)
    assert count(seeing, text._replace(images=parts)) == count(seeing, text) + 1  # the upload
