"""Published models start on stand-ins for rented cards, or fail with advice that would help."""

import gc
import json

import pytest
import torch

from endstop.contract.errors import StartupError
from endstop.contract.request import Sampling
from endstop.worker import loading
from endstop.worker.cuda import card
from endstop.worker.cuda.backend import TritonBackend
from endstop.worker.cuda.graphs import GraphCapturer
from endstop.worker.cuda.inputs import BUCKETS
from endstop.worker.model.images import ImageInputs
from endstop.worker.options import WorkerOptions
from endstop.worker.schedule.pages import PAGE
from endstop.worker.step.request_table import RequestState
from endstop.worker.vision_setup import TextOnly
from tests.worker.cuda.card import CARD_24, GIB, H100, Card
from tests.worker.cuda.meta import divert_launches
from tests.worker.engines import BYTES, greedy
from tests.worker.model.outlines import PUBLISHED


@pytest.fixture
def start(monkeypatch, tmp_path):
    def start(name, total, layers=None, **options):
        start.card = Card(monkeypatch, total)
        config = json.loads(PUBLISHED[name].read_bytes())["config"]
        config |= {"num_hidden_layers": layers} if layers else {}
        (tmp_path / "config.json").write_text(json.dumps(config))
        divert_launches(monkeypatch, lambda *_, **__: None)
        monkeypatch.setattr("endstop.worker.cuda.graphs.BUCKETS", (1, BUCKETS[-1]))
        options = {"load_format": "dummy", "enforce_eager": True, "drafts": False} | options
        with start.card:
            loaded = loading.load(tmp_path, BYTES, WorkerOptions(**options))
        assert start.card.free() > 0
        start.core = loaded.core
        return loaded.core.scheduler.cache.pool.size * PAGE

    return start


@pytest.mark.parametrize(
    ("name", "total", "tokens"),
    [
        ("qwen3-8b", CARD_24, 16_000),  # the chart's default
        pytest.param("llama-3.1-8b", CARD_24, 16_000, marks=pytest.mark.slow),
        pytest.param("qwen3-32b", H100, 24_000, marks=pytest.mark.slow),
    ],
)
def test_a_model_starts_with_the_defaults_and_room_to_work(start, name, total, tokens):
    assert tokens <= start(name, total) < 2 * tokens


def test_the_pool_gets_the_pages_of_the_sizing_trial(start, monkeypatch):
    """More layers add to the trial's pages, and leave its working memory as it was."""
    unpooled = []

    def measure(backend, *sizes, real=TritonBackend.default_pool_bytes):
        weights, room = start.card.held, real(backend, *sizes)
        assert start.card.held - weights < 2**20
        unpooled.append(0.9 * CARD_24 - weights - room)
        return room

    monkeypatch.setattr(TritonBackend, "default_pool_bytes", measure)
    monkeypatch.setattr("tests.worker.cuda.card._ALLOCATOR_WASTE", 1)
    gc.disable()  # The trial's pages must go without a collection.
    try:
        for layers in (2, 4):
            start("llama-3.1-8b", CARD_24, layers)
    finally:
        gc.enable()
    assert unpooled[0] == pytest.approx(unpooled[1], abs=2**20)


def test_the_pool_leaves_room_for_a_graph_of_the_longest_default_pass(start, monkeypatch):
    monkeypatch.setattr("tests.worker.cuda.card._ALLOCATOR_WASTE", 1)
    eager = start("llama-3.1-8b", CARD_24, 1)
    tokens = start("llama-3.1-8b", CARD_24, 1, enforce_eager=False)
    assert max(start.core.model.graphs) == start.core.scheduler.cache.max_tokens == 2048
    # A token's keys and values take 4 KiB. A pass holds at least its queries, at 8 KiB a token.
    assert 2048 * 8 < (eager - tokens) * 4 < 2**18


def test_the_pool_leaves_room_for_a_pass_full_of_image_embeddings(start, monkeypatch):
    monkeypatch.setattr("tests.worker.cuda.card._ALLOCATOR_WASTE", 1)
    blind = start("llama-3.1-8b", CARD_24, 1)
    monkeypatch.setattr(TextOnly, "read", lambda _: ImageInputs(depth=2))
    # A token's keys and values take 4 KiB, and its two embeddings take 16.
    assert blind - start("llama-3.1-8b", CARD_24, 1) == pytest.approx(4 * 2048, abs=2 * PAGE)


def test_a_seeded_request_is_made_to_repeat(start):
    start("qwen3-8b", H100, layers=1)
    jobs = [RequestState(greedy([1], sampling=Sampling(seed=seed))) for seed in (0, None)]
    for job in jobs:
        start.core.add(job)
    assert [job.choices[0].repeatable for job in jobs] == [True, False]


def test_each_model_captures_on_a_stream_of_its_own_with_no_collection(monkeypatch):
    fake = Card(monkeypatch, CARD_24)
    first, second = GraphCapturer(), GraphCapturer()
    for record in (first, first, second):
        record(lambda: None)
    with pytest.raises(RuntimeError, match="capturing"):
        second(torch.cuda.synchronize)
    assert gc.isenabled()
    (a, b, c, d), collecting = zip(*fake.captures, strict=True)
    assert None is not a is b is not c is d
    assert not any(collecting)


@pytest.mark.parametrize(
    ("name", "total", "options", "advice"),
    [
        (
            "qwen3-32b",
            40 * GIB,
            {},
            r"free; pass --quantization int4, for weights of 2\d\.\d+ GiB$",
        ),
        ("qwen3-32b", 12 * GIB, {}, "free; use a device with more memory$"),
        (
            "qwen3-8b",
            CARD_24,
            {"max_model_len": 40_000},
            r"; lower --max-model-len to \d+, or raise",
        ),
        ("qwen3-8b", CARD_24, {"gpu_memory_utilization": 0.7}, "0 tokens; raise --gpu-memory-util"),
        ("qwen3-8b", CARD_24, {"kv_cache_memory_bytes": 99}, "0 tokens; raise --kv-cache-[a-z-]+$"),
        ("gemma-3-1b", CARD_24, {"dtype": "float16"}, "gemma3_text can't run in float16"),
    ],
)
def test_an_error_advises_only_what_would_help(start, name, total, options, advice):
    with pytest.raises(StartupError, match=advice):
        start(name, total, **options)


def machine(monkeypatch, usable, count, capability=(8, 0)):
    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 11040). Please"
        )

    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ((False, 1), r"NVIDIA driver .*too old \(found version 11040\)\)\. Update"),
        ((True, 1, (7, 5)), "Tesla T4 has compute capability 7.5"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused_by_name_unless_the_cpu_is_asked_for(
    state, cause, monkeypatch
):
    machine(monkeypatch, *state)
    with pytest.raises(StartupError, match=cause):
        loading.choose_backend(WorkerOptions())
    assert loading.choose_backend(WorkerOptions("cpu")).device.type == "cpu"


def test_a_fault_of_the_device_is_told_from_a_lack_of_memory(monkeypatch):
    def poisoned():
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    card.check_device(torch.OutOfMemoryError("CUDA out of memory"))
    card.check_device(torch.AcceleratorError("CUDA error: out of memory"))
    with pytest.raises(torch.AcceleratorError, match="ECC"):
        card.check_device(torch.AcceleratorError("CUDA error: uncorrectable ECC error"))
    monkeypatch.setattr(torch.cuda, "synchronize", poisoned)
    with pytest.raises(torch.AcceleratorError, match="illegal"):
        card.check_device(RuntimeError("Triton Error [CUDA]: an illegal memory access"))
