"""A file that the worker can't run exactly is refused by name, from its header alone."""

import shutil

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, GGUFReader

from endstop.contract.errors import StartupError
from endstop.worker.backend import TorchBackend
from endstop.worker.loading import open_weights
from endstop.worker.model.configs.reading import read_config
from endstop.worker.options import WorkerOptions
from endstop.worker.weights.gguf.header import StringArray, read_header
from tests.worker.weights.gguf.files import edited
from tests.worker.weights.gguf.make_fixtures import SPLIT, fixture

Q4_1 = (np.zeros((64, 20), np.uint8), GGMLQuantizationType.Q4_1)
VECTOR = (np.ones(16, np.float32), GGMLQuantizationType.F32)
WHOLE = fixture("mistral-Q4_0").read_bytes()


def opened(path, **options):
    options = WorkerOptions(**options)
    config = read_config(path, options.config_format, None)
    return open_weights(path, config, torch.float32, TorchBackend(options))


def test_the_header_is_what_the_librarys_own_reader_gives():
    path = fixture("qwen3moe-Q4_K_M")
    ours, theirs = read_header(path), GGUFReader(path)
    assert list(ours.metadata) == list(theirs.fields)
    for key, value in ours.metadata.items():
        value = value.decode() if isinstance(value, StringArray) else np.asarray(value).tolist()
        assert value == pytest.approx(theirs.fields[key].contents())
    assert {name: (it.kind, it.start, it.size) for name, it in ours.tensors.items()} == {
        it.name: (it.tensor_type.name, it.data_offset, it.n_bytes) for it in theirs.tensors
    }


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "can't run the mamba architecture"),
        ({"general.architecture": "clip"}, {}, "is a vision projector"),
        ({"general.type": "adapter"}, {}, "is a GGUF adapter"),
        ({"llama.pooling_type": 3}, {}, "is an embedding model"),
        ({"llama.attention.causal": False}, {}, "is an embedding model"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "llama.rope.scaling.type of longrope"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count of 8"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv of 8"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv that differs by layer"),
        ({}, {"blk.0.ffn_up.weight": Q4_1}, "has tensors in Q4_1, and the worker reads only F32"),
        ({}, {"blk.1.attn_q_norm.weight": VECTOR}, r"holds blk\.1\.attn_q_norm\.weight"),
        ({}, {"blk.1.attn_v.weight": None}, r"lacks layers\.1\.self_attn\.v_proj\.weight"),
    ],
)
def test_what_the_worker_cant_run_is_named(tmp_path, metadata, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        opened(edited(tmp_path / "model.gguf", metadata, tensors))


def with_type(number):
    after_shape = WHOLE.index(b"output_norm.weight") + len("output_norm.weight") + 4 + 8
    return WHOLE[:after_shape] + bytes([number]) + WHOLE[after_shape + 1 :]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(b"", "not a folder or a GGUF file", id="empty"),
        pytest.param(b"version https://git-lfs", "not a folder or a GGUF file", id="text"),
        pytest.param(b"GGUF\0\0\0\3" + WHOLE[8:], "big-endian", id="big-endian"),
        pytest.param(b"GGUF\1" + WHOLE[5:], "version 1", id="old"),
        pytest.param(with_type(200), "has tensors in type 200", id="future-type"),
        pytest.param(WHOLE[:-40], f"it has {len(WHOLE) - 40:,} of its", id="cut"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, data, cause):
    (path := tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(StartupError, match=cause):
        opened(path)


def test_a_file_that_is_cut_anywhere_in_its_header_says_so(tmp_path):
    for size in range(4, GGUFReader(fixture("mistral-Q4_0")).data_offset, 97):
        (path := tmp_path / f"{size}.gguf").write_bytes(WHOLE[:size])
        with pytest.raises(StartupError, match="is cut short"):
            read_header(path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a-00001-of-00002.gguf", r"a-00002-of-00002\.gguf: No such"), ("a.gguf", "one of 2 parts")],
)
def test_a_split_file_needs_all_its_parts(tmp_path, name, cause):
    with pytest.raises(StartupError, match=cause):
        opened(shutil.copy(fixture(SPLIT), tmp_path / name))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantization": "int4"}, "already quantised with gguf"),
        ({"config_format": "hf"}, "Leave --config-format out"),
        ({"load_format": "dummy"}, "can't make GGUF Q4_0 weights"),
    ],
)
def test_a_flag_that_contradicts_the_file_is_refused(options, cause):
    with pytest.raises(StartupError, match=cause):
        opened(fixture("mistral-Q4_0"), **options)
