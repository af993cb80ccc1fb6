"""Adapters that the Triton backend gets after it has started."""

import pytest
import torch

from endstop.worker.backend import TorchBackend
from endstop.worker.cuda.backend import TritonBackend
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.weights.adapters import read_adapter
from tests.worker.cuda.models import GPU, INTERPRETED, PAGES, SLOTS, loaded_backend
from tests.worker.cuda.test_models import replaying
from tests.worker.engines import save_random_model, tiny_config
from tests.worker.peft_adapters import save_adapter

pytestmark = [*INTERPRETED, pytest.mark.slow]


def test_the_graphs_are_captured_again_and_the_kv_cache_is_kept(tmp_path, monkeypatch):
    with torch.inference_mode(False):
        base = save_random_model(tmp_path / "base", tiny_config("llama", num_hidden_layers=1))
        old = save_adapter(base, tmp_path / "old", r=2, target_modules=["v_proj"])
        new = save_adapter(base, tmp_path / "new", r=9, target_modules=["q_proj", "up_proj"])
    replayed = []
    monkeypatch.setattr("endstop.worker.cuda.graphs.BUCKETS", (4,))
    monkeypatch.setattr("endstop.worker.cuda.backend.GraphCapturer", lambda: replaying(replayed))
    if not GPU:
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 4, "max_model_len": 64}
    backend, layout = loaded_backend(TritonBackend, base, adapters=(("old", old),), **sizes)
    plain, _ = loaded_backend(TorchBackend, base, adapters=(("old", old), ("new", new)), **sizes)
    ours, reference = (each.model(layout, PAGES, SLOTS) for each in (backend, plain))

    def check(*spans):
        batch = Batch.of(spans)
        torch.testing.assert_close(ours.forward(batch), reference.forward(batch), atol=5e-4, rtol=0)

    check(TokenSpan([5, 6, 7], 0, [[0]], 1, 1))
    before = ours.graphs[4]
    backend.set_adapter(2, read_adapter("new", new).terms)
    check(TokenSpan([8], 3, [[0]], 1, 1), TokenSpan([5, 6, 7], 0, [[1]], 1, 2))
    assert (replayed, ours.graphs[4] is before) == ([4, 4], False)
