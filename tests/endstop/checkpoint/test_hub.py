"""What is fetched from a repository that has Mistral's files, and where it is kept."""

import json

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import endstop
from endstop.checkpoint.hub import find_checkpoint
from endstop.contract.errors import StartupError
from tests.endstop.checkpoint.local_hub import (
    files_of,
    local_hub,
    use_in_this_process,
    weights_fetched,
)
from tests.endstop.commands.test_start import python
from tests.mistral_files import write_model, write_tokenizer
from tests.tokenizers import sentencepiece_like
from tests.worker.engines import tiny_config


def index(*shards):
    return json.dumps({"weight_map": {name: name for name in shards}}).encode()


ONE, SHARDS = (
    "consolidated.safetensors",
    ["consolidated-1.safetensors", "consolidated-2.safetensors"],
)
NATIVE = {"params.json": b"{}", "tekken.json": b"{ }"}
MODELS = {
    "acme/both": NATIVE
    | {ONE: b"1", "model.safetensors.index.json": index("m.safetensors"), "m.safetensors": b"2"},
    "acme/single": NATIVE | {ONE: b"1", "model.safetensors": b"2"},
    "acme/native": NATIVE | {ONE: b"1"},
    "acme/loose": NATIVE | {name: name.encode() for name in SHARDS},
    "acme/indexed": NATIVE
    | {name: name.encode() for name in [*SHARDS, ONE]}
    | {f"{ONE}.index.json": index(*SHARDS)},
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub of this process."""
    with local_hub(dict(MODELS), tmp_path / "home") as server:
        use_in_this_process(server, monkeypatch)
        yield server


@pytest.mark.parametrize(
    ("name", "load_format", "weights"),
    [
        ("both", "auto", ["m.safetensors"]),
        ("both", "mistral", [ONE]),
        ("both", "dummy", []),
        ("single", "safetensors", ["model.safetensors"]),
        ("native", "auto", [ONE]),
        ("loose", "auto", SHARDS),
        ("indexed", "mistral", SHARDS),
    ],
)
def test_one_set_of_weights_is_fetched_into_the_download_dir(
    hub, tmp_path, monkeypatch, name, load_format, weights
):
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        model = find_checkpoint(f"acme/{name}", None, False, str(tmp_path / "kept"))
        model.fetch_weights(load_format)
        assert weights_fetched(hub) == weights
        assert model.folder.is_relative_to(tmp_path / "kept")
        assert all(map(model.has, [*NATIVE, *weights]))
    assert not (tmp_path / "home/hub").exists()


def test_hf_doesnt_fall_back(hub):
    with pytest.raises(StartupError, match=r"no model\.safetensors for --load-format hf"):
        find_checkpoint("acme/native", None, False).fetch_weights("hf")
    assert not weights_fetched(hub)


def instruct_files(folder):
    """The file list of mistralai/Mistral-7B-Instruct-v0.3, with a tiny random model."""
    config = tiny_config("mistral", vocab_size=32768, eos_token_id=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1MB")
    sentencepiece_like().save_pretrained(folder)
    write_model(folder, vocab_size=32768)
    for name in ("tokenizer.model", "tokenizer.model.v3"):
        write_tokenizer(folder, "v3", name)
    return files_of(folder) | {"special_tokens_map.json": b"{}", "README.md": b"# Mistral"}


@pytest.mark.slow
def test_a_repository_of_both_formats_serves_with_mistrals_tokenizer(hub, tmp_path):
    name = "mistralai/Mistral-7B-Instruct-v0.3"
    torch.manual_seed(0)
    hub.models[name] = instruct_files(tmp_path / "source")
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Zürich 🦙"]}},
        "required": ["city"],
    }
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    messages = [{"role": "user", "content": "Hello"}]
    with endstop.LLM(
        name, enforce_eager=True, guided_decoding_backend="xgrammar", tokenizer_mode="mistral"
    ) as llm:
        reply = llm.chat(messages, tools=tools, tool_choice="required", max_tokens=60, seed=0)
        message = reply["choices"][0]["message"]
        for call in message["tool_calls"]:
            assert json.loads(call["function"]["arguments"])["city"] == "Zürich 🦙"
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "mild"}
            for call in message["tool_calls"]
        ]
        history = [*messages, message, *results]
        for text in (" two spaces 日本", "[INST] x"):
            choice = llm.chat(history, guided_choice=[text], logprobs=True)["choices"][0]
            assert choice["message"]["content"] == text
            data = bytes(byte for each in choice["logprobs"]["content"] for byte in each["bytes"])
            assert text.encode() in data
        free = llm.complete("Once", max_tokens=12, seed=0)["choices"][0]["text"]
        stopped = llm.complete("Once", max_tokens=12, seed=0, stop=free[9:14])["choices"][0]
        assert stopped["text"] == free[: free.index(free[9:14])]
    shards = sorted(file for file in hub.models[name] if file.startswith("model-0"))
    assert weights_fetched(hub) == shards != []


@pytest.mark.slow
def test_check_keeps_the_model_and_the_tokenizer_in_the_download_dir(hub, tmp_path):
    for name in ("model", "tokenizer"):
        (tmp_path / name).mkdir()
    write_model(tmp_path / "model")
    write_tokenizer(tmp_path / "tokenizer", "tekken-v11")
    hub.models |= {f"acme/{name}": files_of(tmp_path / name) for name in ("model", "tokenizer")}
    (schema := tmp_path / "schema.json").write_text('{"const": 1}')
    flags = ["--model", "acme/model", "--tokenizer", "acme/tokenizer", "--download-dir"]
    result = python("-m", "endstop", "check", schema, *flags, tmp_path / "kept", env=hub.env)
    assert result.returncode == 0, result.stderr
    assert len(list((tmp_path / "kept").glob("models--acme--*"))) == 2
    assert not (tmp_path / "home/hub").exists()
    assert not weights_fetched(hub)
