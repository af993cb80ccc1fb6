"""Whole models on the Triton backend against transformers' modules in plain torch."""

import logging
import random

import pytest
import torch

from endstop.contract.request import Sampling
from endstop.worker.cuda.graphs import GraphCapturer
from endstop.worker.model.batch import Batch, PendingTokens, TokenSpan
from endstop.worker.schedule.recurrence import NO_STATE, Recurrence
from endstop.worker.step.request_table import RequestState
from tests.worker.cuda.models import DEVICE, GPU, INTERPRETED, models
from tests.worker.engines import core_for, greedy, run
from tests.worker.model.families import TINY, mostly_slow
from tests.worker.model.test_forward import ROPE_POSITIONS, check_logits
from tests.worker.peft_adapters import save_adapter
from tests.worker.weights.formats.checkpoints import save_fp8, save_mxfp4
from tests.worker.weights.formats.make_fixtures import FIXTURES
from tests.worker.weights.formats.test_logprobs import tiny

pytestmark = INTERPRETED
# The interpreter is slow, so it runs only enough families to use each field of each operation.
DISTINCT = ["llama", "ministral3", "qwen3_5_moe", "gemma2", "gemma4-small", "gemma4-moe", "gpt_oss"]
DISTINCT += ["glm4", "glm4_moe", "olmo3", "granite", "smollm3", "gpt2", "phi"]
# A span is its start, its length, how much of the last draft was right, and its own draft.
PASSES = (
    [(0, 25, 0, 0), (0, 3, 0, 0)],
    [(25, 4, 0, 3), (3, 1, 0, 0)],
    [(27, 1, 1, 0), (4, 1, 0, 0), (0, 1, 0, 0)],
)


def check_passes(ours, reference, adapters=(0, 0, 0), error=5e-4):
    """Prompts, then a step with a draft that partly misses, then a step over what it left."""
    groups, draw = range(len(ours.state.layout.groups)), random.Random(0)
    for shapes in PASSES:
        spans = [
            TokenSpan(
                draw.choices(range(64), k=new),
                start,
                [[6 * group + 3 + index, 6 * group + index] for group in groups],
                min(new, 4),
                adapters[index],
                Recurrence(index if start else NO_STATE, accepted, index, draft),
            )
            for index, (start, new, accepted, draft) in enumerate(shapes)
        ]
        # The first span's first token comes from the device.
        batch = Batch.of(spans, PendingTokens(torch.tensor([9, 33], device=DEVICE), [1], [0]))
        torch.testing.assert_close(
            ours.forward(batch), reference.forward(batch), atol=error, rtol=0
        )


@pytest.mark.parametrize("name", TINY if GPU else mostly_slow(DISTINCT, ["llama"]))
def test_each_family_matches_its_modules(name, tiny_model):
    check_passes(*models(tiny_model(name)))


@pytest.mark.parametrize("name", mostly_slow(["ministral3", "mistral", "gpt_neox"], ["ministral3"]))
def test_rope_positions_move_neither_the_causal_mask_nor_the_pages(name, tiny_model):
    check_logits(models(tiny_model(name))[0], tiny_model(name), ROPE_POSITIONS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3_text", "gpt2"])
def test_sixteen_bits_stay_close(name, tiny_model):
    check_passes(*models(tiny_model(name), torch.float16), error=0.1)


@pytest.mark.parametrize(
    "name",
    ["awq", *(pytest.param(n, marks=pytest.mark.slow) for n in ("awq-moe", "gptq-act-order"))],
)
def test_a_quantised_checkpoint_runs_on_the_packed_kernels(name, caplog):
    check_passes(*models(FIXTURES / name))
    assert "failed its check" not in caplog.text


@pytest.mark.slow
def test_fp8_and_mxfp4_experts_run_on_the_packed_kernels(tiny_model, tmp_path, caplog):
    fp8 = save_fp8(tiny("qwen3_moe", tmp_path), tmp_path / "fp8", (16, 32))
    for folder in (fp8, save_mxfp4(tiny_model("gpt_oss"), tmp_path / "mxfp4")):
        check_passes(*models(folder), error=2e-3)
    assert "failed its check" not in caplog.text


def replaying(replayed):
    def record(run):
        replay = GraphCapturer()(run) if GPU else run
        return lambda: replayed.append(len(result := replay())) or result

    return record


@pytest.fixture
def few_buckets(monkeypatch):
    monkeypatch.setattr("endstop.worker.cuda.graphs.BUCKETS", (4, 8, 32))


@pytest.mark.usefixtures("few_buckets")
@pytest.mark.slow
def test_a_graph_for_each_size_replays_with_new_inputs_and_adapters(tmp_path):
    with torch.inference_mode(False):
        base = tiny("qwen2", tmp_path)
        adapters = [(f"r{r}", save_adapter(base, tmp_path / f"r{r}", r=r)) for r in (2, 9)]
    (ours, reference), replayed = models(base, adapters=tuple(adapters)), []
    ours.state.pages.zero_()
    ours.prepare(replaying(replayed))
    assert not ours.state.pages.any()
    check_passes(ours, reference, adapters=(2, 0, 1))
    assert replayed == [32, 8, 4]


@pytest.mark.slow
@pytest.mark.usefixtures("few_buckets")
def test_if_a_capture_fails_it_says_why_and_serves_without_graphs(tiny_llama, caplog):
    def record(run):
        if len(run()) == 8:
            raise RuntimeError("no capture here")

    ours, reference = models(tiny_llama)
    with caplog.at_level(logging.WARNING):
        ours.prepare(record)
    assert (ours.graphs, caplog.text.count("no capture here")) == ({}, 1)
    check_passes(ours, reference)


@pytest.mark.skipif(not GPU, reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gpt_oss"])
def test_a_step_waits_only_for_its_own_tokens(name, tiny_model):
    core = core_for(tiny_model(name), device="cuda", drafts=False)
    assert core.model.graphs
    sampling = Sampling(top_p=0.9, top_k=50, repetition_penalty=1.2, logit_bias=((5, 1.0),))
    core.add(job := RequestState(greedy(range(20), 9, sampling=sampling, choices=(0, 1))))
    core.step()
    torch.cuda.set_sync_debug_mode("error")  # A wait for an event doesn't count.
    try:
        core.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [choice.generated for choice in job.choices] == [2, 2]
    core.cancel(job)
    assert run(core, greedy(range(20)))[0].error is None
