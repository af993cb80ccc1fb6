"""The parts of `loadtest.gpu` at tiny sizes on the CPU, and that each notices a fault."""

import itertools
import os
import re
import subprocess
import sys
from functools import partial
from multiprocessing.process import BaseProcess

import psutil
import pytest
import torch

from endstop.worker.cpu.backend import KernelBackend
from endstop.worker.model.images import ImageInputs
from endstop.worker.options import WorkerOptions
from endstop.worker.schedule.layout import KvShape
from loadtest.gpu import attention, images, models, products, server, speed
from loadtest.gpu.fitting import fitted_batch, fitted_config
from loadtest.gpu.processes import in_parallel, run_part
from loadtest.shapes import SHAPES, config_of
from tests.worker.cuda.card import CARD_24, GIB, H100
from tests.worker.cuda.conftest import interpreter  # noqa: F401
from tests.worker.model.families import mostly_slow

RUNS = (*speed.USUAL_RUNS, *speed.OTHER_RUNS)


def tiny(shape, **sizes):
    sizes |= {"vocab_size": 999, "hidden_size": 128, "intermediate_size": 128}
    if "num_experts" in SHAPES[shape]:
        sizes |= {"num_experts": 12, "moe_intermediate_size": 32}
    if shape.startswith(("qwen3.5", "qwen3.6")):
        sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return config_of(**SHAPES[shape] | sizes | {"num_hidden_layers": 4})


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Tests run two at a time."""
    for module in (images, models, speed):
        monkeypatch.setattr(module, "WorkerOptions", partial(WorkerOptions, cpu_threads=1))


def table(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return [line.strip("| ").split(" | ") for line in lines if line[2].isdigit()]


@pytest.mark.parametrize("run", mostly_slow(RUNS, ["qwen3-8b:bfloat16", "llama-8b:awq"]))
def test_the_benchmark_runs_on_a_tiny_shape(run, capsys):
    shape, weights = run.split(":")
    speed.benchmark(tiny(shape), weights, [[9], [200, 9, 9]], 20, "cpu")
    expected = [("1 of 9 tokens", 5), ("1 of 200 tokens and 2 of 9 tokens", 5)]
    expected += [("1 of 9 tokens", 3)] * (weights == "bfloat16")
    assert [(row[0], len(row)) for row in table(capsys)] == expected


def test_batches_are_cut_to_the_pages_that_there_are(capsys):
    """The pages hold 400 tokens, which is less than the context."""
    # A narrower head is padded to the CPU's vectors, so a page's size would depend on the machine.
    config, token_bytes = tiny("llama-8b", head_dim=32), 4096
    batches = [[128] * 16, [128] * 8, [4000, 128]]
    speed.measure_engine(config, "int8", batches, 8, "cpu", kv_cache_memory_bytes=400 * token_bytes)
    assert [row[0] for row in table(capsys)] == ["2 of 128 tokens", "1 of 250 tokens"]
    assert fitted_batch([4000] * 16, lambda lengths: sum(lengths) < 20_000) == [1000] * 16


@pytest.mark.parametrize(
    ("run", "free", "layers"),
    [
        ("qwen3-8b:bfloat16", CARD_24 - GIB // 2, 36),
        ("qwen3-8b:bfloat16", 11 * GIB, 16),
        ("qwen3-30b-a3b:int4", CARD_24 - GIB // 2, 40),
        ("qwen3-30b-a3b:int4", H100, 48),
    ],
)
def test_a_model_loses_layers_only_on_a_card_that_cannot_hold_it(run, free, layers):
    assert fitted_config(*run.split(":"), free).num_hidden_layers == layers


@pytest.mark.slow
def test_the_server_starts_replies_and_streams(capfd):
    with server.random_server(tiny("qwen3-8b"), "cpu", "--cpu-threads=1", quiet=False) as url:
        server.check_replies(url)
        assert re.search("(?s)KV pages for.*the same tokens and logprobs", capfd.readouterr().out)
        server.print_stream_rates(url, [2])
    [(size, *rates)] = table(capfd)
    assert (size, [int(each.replace(",", "")) > 0 for each in rates]) == ("2", [True, True])


@pytest.fixture
def short_prompts(monkeypatch):
    monkeypatch.setattr(models, "_PROMPTS", (3, 40))


@pytest.mark.usefixtures("short_prompts")
@pytest.mark.parametrize("shape", mostly_slow(models.MODELS, ["qwen3-0.6b"]))
def test_a_whole_model_agrees_with_transformers(shape):
    result = models.compare(tiny(shape), "cpu")
    assert result.agrees
    assert 0 < result.theirs.median < 0.05


@pytest.mark.usefixtures("short_prompts")
def test_a_model_whose_positions_are_off_by_one_in_its_reply_disagrees(monkeypatch):
    def faulty(backend, *sizes, real=KernelBackend.model):
        model = real(backend, *sizes)
        forward = model.forward
        model.forward = lambda b: forward(b._replace(positions=b.positions - (len(b.tokens) == 2)))
        return model

    monkeypatch.setattr(KernelBackend, "model", faulty)
    assert not models.compare(tiny("qwen3-0.6b"), "cpu").agrees


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "vision", "fault"),
    [
        (
            "qwen3-vl-2b",
            {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "deepstack_visual_indexes": [0]},
            {"mrope_section": ()},
        ),
        (
            "gemma-3-1b with SigLIP",
            {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 224},
            {"bidirectional": "none"},
        ),
    ],
)
def test_a_model_with_images_agrees_unless_it_takes_them_for_text(name, vision, fault, monkeypatch):
    monkeypatch.setattr(images, "_PROMPTS", (((128, 96),), ((64, 96), (96, 64)), ()))
    shape, sizes = dict(images.MODELS[name]), {"hidden_size": 128, "intermediate_size": 128}
    shape["text_config"] = (
        shape["text_config"] | sizes | {"vocab_size": 999, "num_hidden_layers": 2}
    )
    shape["vision_config"] = shape["vision_config"] | sizes | vision
    if side := vision.get("image_size"):
        shape["pixels"] = {"size": {"height": side, "width": side}}
    result, _ = images.compare(shape, "cpu")
    assert result.agrees
    assert 0 < result.theirs.median < 0.05
    monkeypatch.setattr(ImageInputs, "of", lambda *a, of=ImageInputs.of: of(*a)._replace(**fault))
    assert not images.compare(shape, "cpu")[0].agrees


@pytest.mark.usefixtures("interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", products.CASES, ids=lambda case: f"{case.kind}-{case.group}")
def test_a_packed_product_is_right_and_one_that_varies_is_caught(case, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    small = case._replace(
        shapes=((24, 128),), rows=(2,), repeats=1, dtype=torch.float16, device=device
    )
    assert products.is_right(products.try_products(small), small.dtype)

    def racing(x, stack, out, add, calls=itertools.count(), real=products.products.product):  # noqa: B008
        real(x, stack, out, add)
        out[0, 0] *= 1 + 1e-6 * (next(calls) % 4 == 3)

    monkeypatch.setattr(products.products, "product", racing)
    outcome = products.try_products(small)
    assert (outcome.differing, products.is_right(outcome, small.dtype)) == (1, False)


@pytest.mark.usefixtures("interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_attention_is_right_and_a_lost_scale_is_caught(monkeypatch, capsys):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    case = attention.Case(3, 128, 15, 1, False, KvShape(1, 16), 2, torch.float16, device, 1)
    attention.check_attention([case, case._replace(fp8=True)])
    assert [(row[4], row[6]) for row in table(capsys)] == [("11, 27", "right")] * 2

    def unscaled(self, layer, real=attention.TritonPass._pages):
        return real(self, layer)[0], (1.0, 1.0)

    monkeypatch.setattr(attention.TritonPass, "_pages", unscaled)
    with pytest.raises(SystemExit, match="attention is wrong"):
        attention.check_attention([case._replace(fp8=True)])


def test_a_part_that_fails_is_reported(capsys):
    assert run_part("quick", os.getpid, 60)
    assert not run_part("broken", partial(sys.exit, 1), 60)
    assert re.findall(r"\w+ \w+(?= after)", capsys.readouterr().out) == [
        "quick passed",
        "broken FAILED",
    ]


def test_a_part_that_overruns_is_stopped_with_its_children(tmp_path, capsys, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pid")
    children = []

    def join(process, seconds=None, real=BaseProcess.join):
        """The time is up as soon as the part has a child."""
        if seconds:
            children.append(psutil.Process(int(pipe.read_text())))
        else:
            real(process)

    monkeypatch.setattr(BaseProcess, "join", join)
    sleeper = ["sh", "-c", 'echo $$ >"$0"; exec sleep 600', pipe]
    assert not run_part("slow", partial(subprocess.call, sleeper), 60)
    assert "slow RAN OUT OF TIME" in capsys.readouterr().out
    assert psutil.wait_procs(children, timeout=30)[1] == []


def test_parallel_work_keeps_its_order():
    assert list(in_parallel(abs, [-1, -2, -3], 2)) == [1, 2, 3]
