"""Images on the Triton backend: whole models against transformers, and attention against torch."""

import pytest
import torch

from endstop.worker.cuda import shared_prefixes as sharing
from endstop.worker.cuda.backend import TritonBackend
from endstop.worker.cuda.inputs import Limits
from endstop.worker.cuda.state import TritonState
from endstop.worker.model.images import ImageInputs
from endstop.worker.model.state import FP8, AttentionParams, TorchState
from endstop.worker.options import WorkerOptions
from endstop.worker.schedule.layout import NO_WINDOW, KvShape, StateLayout
from tests.worker.cuda.models import DEVICE, INTERPRETED
from tests.worker.cuda.test_attention import branching
from tests.worker.cuda.test_kernels import assert_close, begin, padded, randn
from tests.worker.cuda.test_models import replaying
from tests.worker.model.images import in_images, largest_error, read_into, save_variant
from tests.worker.model.test_images import ERROR

pytestmark = INTERPRETED
# The second pass has placeholders in other rows, and the last has none, so nothing stale may stay.
PASSES = ([(1, 0, 2), (0, 0, 28)], [(0, 28, 36)], [(0, 36, 37), (1, 2, 3)])


def model_of(folder, **changes):
    options = WorkerOptions(max_num_seqs=3, max_num_batched_tokens=32, max_model_len=64)
    backend = TritonBackend(options)
    backend.device = DEVICE
    return backend.uncaptured_model(read_into(backend, folder, **changes), 36, 3)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("qwen3_vl", {"num_hidden_layers": 2}),
        pytest.param("gemma4-moe", {}, marks=pytest.mark.slow),
        # Transformers' modules run this activation.
        pytest.param(
            "qwen3_vl", {"num_hidden_layers": 2, "hidden_act": "relu"}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_graphs_replay_with_images_and_match_transformers(name, fields, tmp_path, monkeypatch):
    monkeypatch.setattr("endstop.worker.cuda.graphs.BUCKETS", (2, 8, 32))
    model = model_of(folder := save_variant(name, tmp_path, **fields))
    model.state.embeddings.fill_(torch.nan)
    model.prepare(replaying(replayed := []))
    assert largest_error(model, folder, PASSES) < ERROR
    assert replayed == [32, 8, 2]


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"mrope_section": ()}, {"mrope_section": (2, 1, 0)}], ids=str)
def test_a_model_that_loses_a_feature_disagrees(change, tmp_path):
    folder = save_variant("qwen3_vl", tmp_path, num_hidden_layers=2)
    assert largest_error(model_of(folder, **change), folder, PASSES[:1]) > 10 * ERROR


# The spans share prefixes. The first three are short enough to read theirs together.
SPANS = [("aaaab", 80, 3), ("aaaab", 83, 2), ("aaaab", 81, 1), ("aa", 37, 30), ("", 0, 9)]


@pytest.mark.parametrize(
    ("window", "sinks", "stored"), [(NO_WINDOW, True, None), (21, False, FP8)], ids=str
)
def test_bidirectional_attention_matches_torch_when_split_and_shared(
    window, sinks, stored, monkeypatch
):
    monkeypatch.setattr(sharing, "_FEWEST_PAGES", 1)
    monkeypatch.setattr("endstop.worker.cuda.tiling._WANTED_PROGRAMS", 32)
    torch.manual_seed(0)
    (batch, pages), shape, dtype = branching(SPANS, window), KvShape(1, 24, window), torch.float16
    batch, images = in_images(batch, 25), ImageInputs(bidirectional="all")
    layout = StateLayout({0: KvShape(1, 24), 1: shape}, ((0,), (1,)), {}, {}, {1: (0.25, 2.0)})
    ours = TritonState(layout, pages, 0, 3, dtype, DEVICE, Limits(64, 8, 256), stored, images)
    reference = TorchState(layout, pages, 0, stored or torch.float32, DEVICE)
    ours.pages.copy_(randn(*ours.pages.shape))
    ours.pages[0] = torch.nan
    reference.pages.copy_(ours.pages)

    count, params = len(batch.tokens), AttentionParams(0.4, 0, randn(3) if sinks else None, True)
    query, key, value = (randn(count, heads, 24, dtype=dtype) for heads in (3, 1, 1))
    fast, plain = begin(ours, batch), reference.begin(batch)
    assert fast.inputs.blocks[shape].readers.any()
    assert fast.inputs.blocks[shape].merges.any()
    fast.write(1, padded(key), padded(value))
    plain.write(1, key, value)
    got = fast.attend(1, padded(query), params)[:count]
    assert_close(got, plain.attend(1, query.float(), params), dtype)
    causal = plain.attend(1, query.float(), params._replace(bidirectional=False))
    assert (got - causal).abs().max() > 0.1
