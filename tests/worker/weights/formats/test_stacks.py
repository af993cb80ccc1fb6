"""Experts that are stored fused and quantised, against what compressed-tensors decompresses."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from endstop.contract.errors import StartupError
from endstop.worker.backend import TorchBackend
from endstop.worker.loading import open_weights
from endstop.worker.model.configs.reading import read_config
from endstop.worker.options import WorkerOptions
from tests.worker.engines import save_random_model
from tests.worker.model.agreement import PATHS
from tests.worker.model.families import TINY
from tests.worker.weights.formats.checkpoints import (
    DECOMPRESSED,
    our_logprobs,
    save_compressed,
    their_logprobs,
)
from tests.worker.weights.formats.test_logprobs import FP8, TOKENS, W4A16, W8A8, close, group

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight(\w*)")


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def apart(tensors):
    """The library quantises only matrices."""
    for name in [name for name in tensors if ".experts." in name]:
        prefix, _, part = name.rpartition(".")
        for index, weight in enumerate(tensors.pop(name)):
            tensors[f"{prefix}.{index}.{part}.weight"] = weight.clone()
    return tensors


def fused(tensors):
    """As in cyankiwi/gemma-4-26B-A4B-it-AWQ-4bit, whose stacks have `_packed` and `_scale`."""
    stacks = {}
    for match in filter(None, map(EXPERT.fullmatch, sorted(tensors))):
        tensor = tensors.pop(match[0])
        if match[4] != "_shape":
            stacks.setdefault(f"{match[1]}.{match[3]}{match[4]}", []).append(tensor)
    return tensors | {name: torch.stack(experts) for name, experts in stacks.items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    config = TINY["gemma4-moe"]()
    config.hidden_size, config.intermediate_size = 64, 96
    rewrite(folder := save_random_model(tmp_path_factory.mktemp("gemma"), config), apart)
    return folder


def save_fused(source, folder, groups):
    save_compressed(source, folder, groups, ["re:.*router.proj"])
    for each in (folder, folder / DECOMPRESSED):
        rewrite(each, fused)
    return folder


@pytest.fixture(scope="module")
def packed(source, tmp_path_factory):
    return save_fused(source, tmp_path_factory.mktemp("stacks") / "packed", W4A16)


@pytest.mark.parametrize("options", PATHS)
def test_gemmas_packed_stacks_agree_with_transformers(packed, options):
    tensors = load_file(packed / "model.safetensors")
    stored = {name: list(each.shape) for name, each in tensors.items() if ".0.experts." in name}
    assert stored == {
        "model.layers.0.experts.gate_up_proj_packed": [4, 64, 8],
        "model.layers.0.experts.gate_up_proj_scale": [4, 64, 2],
        "model.layers.0.experts.down_proj_packed": [4, 64, 4],
        "model.layers.0.experts.down_proj_scale": [4, 64, 1],
    }
    # The CPU kernels round each product's inputs to 16 bits.
    error = 5e-3 if options.get("cpu_kernels") == "on" else 5e-4
    expected = their_logprobs(packed / DECOMPRESSED, TOKENS)
    close(our_logprobs(packed, TOKENS, **options), expected, error)


@pytest.mark.parametrize(
    "groups",
    [
        [group(num_bits=4, group_size=16, symmetric=False)],
        [group(num_bits=8, group_size=32)],
        W8A8,
        [group(strategy="tensor", **FP8)],
    ],
    ids=["zero-points", "W8A16", "W8A8", "FP8"],
)
def test_stacks_of_other_schemes_agree_too(source, groups, tmp_path):
    folder = save_fused(source, tmp_path / "packed", groups)
    expected = their_logprobs(folder / DECOMPRESSED, TOKENS)
    close(our_logprobs(folder, TOKENS, cpu_kernels="off"), expected)


def test_packed_stacks_count_towards_memory_at_their_packed_size(packed):
    config, backend = read_config(packed, "auto", None), TorchBackend(WorkerOptions())
    size = open_weights(packed, config, torch.float32, backend).size()
    tied_head = 4 * config.vocab_size * config.hidden_size
    stored = sum(each.nbytes for each in load_file(packed / "model.safetensors").values())
    assert size - tied_head == pytest.approx(stored, rel=0.05)


@pytest.mark.parametrize("part", ["gate_up_proj_packed", "down_proj_scale"])
@pytest.mark.parametrize(
    "damage",
    [None, lambda t: t[:-1], lambda t: t[:, :-1], lambda t: t.flatten(), lambda t: t.bool()],
    ids=["missing", "expert", "row", "dimensions", "dtype"],
)
def test_a_damaged_stack_is_an_error_that_names_it(packed, part, damage, tmp_path):
    def damaged(tensors):
        tensor = tensors.pop(name := f"model.layers.0.experts.{part}")
        return tensors | ({name: damage(tensor).contiguous()} if damage else {})

    rewrite(folder := shutil.copytree(packed, tmp_path / "damaged"), damaged)
    with pytest.raises(StartupError, match=rf"layers\.0\.experts\.{part.rpartition('_')[0]}"):
        our_logprobs(folder, [1, 2], cpu_kernels="off")
