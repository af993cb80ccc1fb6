"""Files from llama.cpp's converter and quantiser, against transformers on their weights."""

import json

import gguf
import pytest
import torch

from endstop.contract.vocabulary import Vocabulary
from endstop.worker.backend import TorchBackend
from endstop.worker.loading import open_weights
from endstop.worker.model.configs.reading import read_config
from endstop.worker.options import WorkerOptions
from endstop.worker.weights.blocks import BLOCK_TYPES
from tests.worker.engines import core_for
from tests.worker.model.agreement import PATHS
from tests.worker.weights.formats.checkpoints import our_logprobs
from tests.worker.weights.gguf.make_fixtures import FIXTURES, MODELS, TOKENS, VOCABULARY, fixture

NUMBERS = Vocabulary(tuple(b"%d," % i for i in range(VOCABULARY)), frozenset(), frozenset({2}))
FLOATS = ["biased-F16", "qwen2-BF16", "qwen3-F32"]


def check(name, atol, **options):
    expected = torch.tensor(json.loads((FIXTURES / "logprobs.json").read_text())[name])
    ours = our_logprobs(fixture(name), TOKENS, NUMBERS, drafts=False, **options)
    torch.testing.assert_close(ours, expected, atol=atol, rtol=0)


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("name", [name for name in MODELS if name not in FLOATS])
def test_a_quantised_file_scores_a_text_as_transformers_does(name, options):
    # By default the CPU kernels round their inputs, keys and values to 16 bits.
    check(name, 1e-2 if options.get("cpu_kernels") == "on" else 1e-4, **options)


def test_a_quantised_file_has_a_16_bit_cache_unless_float32_is_asked_for():
    def page_bytes(dtype):
        options = {"cpu_kernels": "on", "drafts": False, "dtype": dtype}
        return core_for(fixture("llama-Q4_K_M"), NUMBERS, **options).model.state.pages[0].nbytes

    assert 2 * page_bytes("auto") == page_bytes("float32")
    check("llama-Q4_K_M", 3e-3, cpu_kernels="on", dtype="float32")


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("name", FLOATS)
def test_a_file_of_floats_keeps_its_norms_and_biases_exact(name, options):
    check(name, 1e-4, **{"dtype": "float32"} | options)


def test_a_file_of_floats_can_be_rounded_as_it_loads():
    check("biased-F16", 0.1, quantization="int8", cpu_kernels="off")


def test_the_fixtures_have_every_type():
    readers = (gguf.GGUFReader(fixture(name)) for name in MODELS)
    kinds = {tensor.tensor_type.name for reader in readers for tensor in reader.tensors}
    assert kinds == {*BLOCK_TYPES, "F32", "F16", "BF16"}


@pytest.mark.parametrize("name", ["llama-Q4_K_M", "qwen3moe-Q4_K_M", "granite-Q5_K_M"])
def test_the_weights_stay_packed_and_a_tied_head_is_the_embedding(name):
    path, backend = fixture(name), TorchBackend(WorkerOptions())
    weights = open_weights(path, read_config(path, "auto", None), torch.float32, backend)
    stored = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors}
    tied = "output.weight" not in stored
    size = sum(stored.values()) + tied * stored["token_embd.weight"]
    assert weights.size() == pytest.approx(size, rel=0.03)

    weights.fill_small_tensors(backend.device)
    table = weights.module.get_input_embeddings().weight
    assert table.data.nbytes == stored["token_embd.weight"]
    assert (weights.projection(weights.module.lm_head).matrix.data is table.data) == tied
