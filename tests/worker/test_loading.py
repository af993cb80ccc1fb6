import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from endstop.contract.errors import StartupError, Unservable
from endstop.worker import loading
from endstop.worker.model.configs.architectures import check_supported, context_length
from endstop.worker.options import WorkerOptions
from endstop.worker.resources import free_memory, usable_cores
from tests.worker.engines import BYTES, core_for, greedy, run, tiny_config
from tests.worker.model.families import GRANITE4

ON_ANOTHER_CPU = """
import sys
from pathlib import Path
from tests.worker.engines import BYTES, WorkerOptions, greedy, load, run
loaded = load(Path(sys.argv[1]), BYTES, WorkerOptions(device="cpu"))
print(loaded.summary)
print(run(loaded.core, greedy(range(40)))[0].choices[0].tokens)
"""


def granite4(**fields):
    return tiny_config("granitemoehybrid", **GRANITE4 | fields)


@pytest.mark.slow
def test_a_cpu_without_avx2_falls_back_to_torch_and_says_the_same(tiny_llama):
    result = subprocess.run(
        [sys.executable, "-c", ON_ANOTHER_CPU, tiny_llama],
        env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    summary, tokens = result.stdout.splitlines()
    assert "plain torch" in summary
    (tuned,) = run(core_for(tiny_llama, cpu_kernels="on"), greedy(range(40)))
    assert tokens == str(tuned.choices[0].tokens)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lambda: AutoConfig.for_model("jamba"), "jamba"),
        (lambda: AutoConfig.for_model("t5"), "t5"),
        (lambda: tiny_config("gemma3_text", use_bidirectional_attention=True), "both directions"),
        (lambda: granite4(layer_types=["mamba", "attention"]), "has Mamba layers"),
        (lambda: granite4(num_local_experts=4, num_experts_per_tok=2), "has experts"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused_by_name(config, cause):
    with pytest.raises(Unservable, match=cause):
        check_supported(config())


def test_granite_4_is_refused_in_float16_which_its_activations_overflow(tiny_model):
    with pytest.raises(StartupError, match="can't run in float16"):
        core_for(tiny_model("granite4"), cpu_kernels="off", dtype="float16")


def test_longrope_is_served_only_up_to_where_its_positions_change():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
    config = tiny_config("phi3", original_max_position_embeddings=128, rope_parameters=rope)
    assert (context_length(config, None), context_length(config, 100)) == (128, 100)
    with pytest.raises(StartupError, match="longrope"):
        context_length(config, 129)


def test_too_little_memory_is_found_before_the_weights_are_read(tiny_llama, monkeypatch):
    monkeypatch.setattr("endstop.worker.backend.free_memory", lambda: 1000)
    with pytest.raises(StartupError, match="too little memory: the weights"):
        core_for(tiny_llama)


def test_a_small_pool_cuts_the_default_context_but_never_one_that_was_asked_for(tiny_llama):
    small = {"device": "cpu", "cpu_kernels": "off", "kv_cache_memory_bytes": 2 * 2 * 24 * 4 * 40}
    assert loading.load(tiny_llama, BYTES, WorkerOptions(**small)).max_model_len == 32
    with pytest.raises(StartupError, match="room for 32 tokens"):
        core_for(tiny_llama, max_model_len=33, **small)


def test_damaged_weights_are_an_error_and_never_random_numbers(tiny_llama, tmp_path):
    file = shutil.copytree(tiny_llama, tmp_path / "copy") / "model.safetensors"
    weights = load_file(tiny_llama / file.name)
    del weights["model.norm.weight"]
    save_file(weights, file)
    with pytest.raises(StartupError, match=r"lacks norm\.weight"):
        core_for(file.parent)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(StartupError, match=r"can't read the weights in model\.safetensors"):
        core_for(file.parent)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000", "memory.stat": "anon 1000\nfile 3000", "cpu.max": "50000 100000"},
        {
            "memory/memory.limit_in_bytes": "5000",
            "memory/memory.stat": "total_cache 3000\ntotal_rss 1000",
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_bound_memory_and_cores(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (free_memory(tmp_path), usable_cores(tmp_path)) == (4000, 1)


def test_a_container_without_limits_has_the_whole_machine(tmp_path):
    cores = usable_cores(tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path) == cores
    assert free_memory(tmp_path) > 2**20


def test_the_bfloat16_dot_is_refused_where_it_would_do_nothing(tiny_llama):
    for kernels in ("off", "on"):  # With the kernels, this model's weights are float32.
        with pytest.raises(StartupError, match="--cpu-bfloat16-dot needs"):
            core_for(tiny_llama, cpu_kernels=kernels, cpu_bfloat16_dot=True)
