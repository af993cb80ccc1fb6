"""Packed training against transformers' own loss, and trained adapters on the worker."""

from random import Random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from endstop.fitting.adapter.packing import TokenRow, packs_of
from endstop.fitting.adapter.training import summed_loss, train
from endstop.worker.backend import TorchBackend
from endstop.worker.options import WorkerOptions
from tests.worker.engines import core_for, greedy, run, save_random_model
from tests.worker.model.families import TINY, mostly_slow
from tests.worker.peft_adapters import load_base

FAMILIES = ["llama", "granite4", "gemma3", "qwen3_5", "mixtral", "gpt_oss", "phi3", "gpt2"]
FAMILIES += ["smolvlm", "qwen3_vl", "mistral-small3"]


def rows_of(count, random):
    def tokens(most):
        return tuple(random.choices(range(200), k=random.randint(1, most)))

    prefix = tokens(4)
    return [TokenRow(prefix + tokens(4), tokens(3)) for _ in range(count)]


@pytest.mark.parametrize("most_tokens", [0, 20, 500])
def test_a_pack_has_the_loss_of_its_rows_alone(tmp_path, most_tokens):
    model = load_base(save_random_model(tmp_path, TINY["llama"]()))
    rows = rows_of(6, Random(most_tokens))
    rows += [rows[-1], TokenRow(rows[-1].prompt[:1], (5,))]
    expected = 0
    for row in rows:
        labels = torch.tensor([[-100] * len(row.prompt) + [*row.reply]])
        loss = model(torch.tensor([row.prompt + row.reply]), labels=labels).loss
        expected += loss.item() * len(row.reply)
    found = sum(summed_loss(model, pack).item() for pack in packs_of(rows, most_tokens))
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", mostly_slow(FAMILIES, quick=["llama"]))
def test_the_worker_serves_what_an_adapter_has_learnt(tmp_path, name):
    base, rows = save_random_model(tmp_path / "base", TINY[name]()), rows_of(3, Random(1))
    backend = TorchBackend(WorkerOptions(cpu_threads=1))
    train(base, AutoConfig.from_pretrained(base), [rows] * 60, backend, tmp_path / "out")
    assert {each.name for each in (tmp_path / "out").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    assert str(tmp_path) not in (tmp_path / "out/adapter_config.json").read_text()
    core = core_for(base, adapters=(("new", tmp_path / "out"),), cpu_kernels="off")
    for adapter, is_learnt in (("", False), ("new", True)):
        results = run(core, *(greedy(r.prompt, len(r.reply), adapter=adapter) for r in rows))
        replies = [tuple(each.choices[0].tokens) for each in results]
        assert (replies == [row.reply for row in rows]) == is_learnt


def test_training_goes_on_from_the_adapter_that_is_there(tmp_path):
    base, rows = save_random_model(tmp_path / "base", TINY["llama"]()), rows_of(3, Random(1))
    config, backend = AutoConfig.from_pretrained(base), TorchBackend(WorkerOptions(cpu_threads=1))
    stages = []
    for count in (30, 1):
        train(base, config, [rows] * count, backend, tmp_path / "out")
        weights = load_file(tmp_path / "out/adapter_model.safetensors")
        stages.append(torch.cat([w.flatten() for name, w in weights.items() if "lora_B" in name]))
    first, second = stages
    assert 0 < (second - first).norm() < first.norm() / 4
