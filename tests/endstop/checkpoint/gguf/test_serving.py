"""GGUF files by their paths, and by their tags on a stand-in for the hub."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

import endstop
from endstop.checkpoint.base_model import LoadedBase, base_checkpoint
from endstop.checkpoint.gguf import remote
from endstop.checkpoint.hub import find_checkpoint
from endstop.contract.errors import StartupError
from tests.endstop.checkpoint.local_hub import local_hub, use_in_this_process
from tests.models import tiny_model
from tests.worker.weights.gguf.files import edited
from tests.worker.weights.gguf.make_fixtures import FIXTURES, SPLIT, fixture

OPTIONS = {"cpu_threads": 1, "drafts": False, "device": "cpu"}
REPOSITORY = "acme/tiny-GGUF"
PARTS = {f"F32/{path.name}": path for path in sorted(FIXTURES.glob(f"{SPLIT}-*"))}
FILES = PARTS | {
    "tiny.q4_0.gguf": fixture("mistral-Q4_0"),
    "tiny-F16.gguf": fixture("biased-F16"),
    "tiny-BF16.gguf": fixture("qwen2-BF16"),
    "mmproj-F16.gguf": fixture("biased-F16"),
    "small-Q8_0.gguf": fixture("gemma-Q8_0"),
    "large-Q8_0.gguf": fixture("gemma2-Q8_0"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {name: path.read_bytes() for name, path in FILES.items()} | {".gitattributes": b""}
    # A header then takes several requests, as a real one does.
    monkeypatch.setattr(remote, "_FIRST_BYTES", 1000)
    with local_hub({REPOSITORY: files}, tmp_path / "home") as server:
        use_in_this_process(server, monkeypatch)
        yield server


def downloaded(hub):
    return sorted(name for name in hub.fetched if name.endswith(".gguf"))


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_0", ["tiny.q4_0.gguf"]),
        ("f16", ["tiny-F16.gguf"]),
        ("F32", [*PARTS]),
        ("large-Q8_0.gguf", ["large-Q8_0.gguf"]),
    ],
)
def test_a_tag_fetches_only_its_files_and_then_works_offline(hub, monkeypatch, tag, files):
    model = find_checkpoint(f"{REPOSITORY}:{tag}", None, False)
    tensors = {name: each[1:] for name, each in model.header.tensors.items()}
    assert not downloaded(hub)
    model.fetch_weights()
    assert downloaded(hub) == files

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in (None, model.commit):
        again = find_checkpoint(f"{REPOSITORY}:{tag}", revision, False)
        again.fetch_weights()
        assert {name: each[1:] for name, each in again.header.tensors.items()} == tensors
    with pytest.raises(StartupError, match=f"BF16 in the hub cache.*It has {files[0]}"):
        find_checkpoint(f"{REPOSITORY}:BF16", None, False)


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        (":Q6_K", r"no GGUF file for Q6_K\. It has F32/\S+00001\S+, large-Q8_0\.gguf, small"),
        (":Q4", "no GGUF file for Q4"),
        (":Q8_0", r"several GGUF files for Q8_0: large-Q8_0\.gguf, small-Q8_0\.gguf\."),
        ("", r"holds GGUF files: F32/.*tiny\.q4_0\.gguf\. Name one"),
    ],
)
def test_a_tag_that_names_no_one_file_lists_what_there_is(hub, tag, cause):
    with pytest.raises(StartupError, match=cause):
        find_checkpoint(REPOSITORY + tag, None, False)


@pytest.mark.parametrize(
    ("metadata", "tensors", "flags", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, {}, "the mamba architecture"),
        ({"tokenizer.ggml.model": "t5"}, {}, {}, "the tokenizer 't5'"),
        ({}, {"blk.1.attn_v.weight": None}, {}, "lacks layers.1.self_attn.v_proj"),
        ({}, {}, {"load_format": "safetensors"}, "--load-format safetensors doesn't read"),
        ({}, {}, {"enable_lora": True, "lora_modules": [f"a={REPOSITORY}:F16"]}, "and not GGUF"),
        ({}, {}, {"tokenizer_mode": "mistral"}, "for --tokenizer-mode mistral"),
    ],
)
def test_a_refusal_comes_before_the_download(hub, tmp_path, metadata, tensors, flags, cause):
    path = edited(tmp_path / "edited", metadata, tensors)
    hub.models[REPOSITORY]["tiny-Q5_0.gguf"] = path.read_bytes()
    with pytest.raises(StartupError, match=cause):
        endstop.LLM(f"{REPOSITORY}:Q5_0", **flags)
    assert not downloaded(hub)


def test_a_tag_on_the_hub_answers_a_chat_under_a_schema(hub):
    schema = {"type": "object", "properties": {"city": {"const": "Zürich 🦙"}}}
    schema |= {"required": ["city"], "additionalProperties": False}
    flags = {"quantization": "gguf", "load_format": "gguf"}  # as vLLM's users may give
    with endstop.LLM(f"{REPOSITORY}:Q4_0", **OPTIONS, **flags) as llm:
        reply = llm.chat([{"role": "user", "content": "Where?"}], guided_json=schema, seed=0)
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"city": "Zürich 🦙"}
    assert reply["model"] == f"{REPOSITORY}:Q4_0"


def test_another_tokenizer_takes_the_place_of_one_that_endstop_lacks(tmp_path):
    path = edited(tmp_path / "model.gguf", {"tokenizer.ggml.model": "t5"})
    with endstop.LLM(path, tokenizer=str(fixture("biased-F16")), **OPTIONS) as llm:
        assert llm.complete("The", guided_choice=["lamp"])["choices"][0]["text"] == "lamp"


def test_a_path_may_name_any_part_a_folder_and_a_tag_or_a_file_with_no_suffix(tmp_path):
    second = FIXTURES / f"{SPLIT}-00002-of-00002.gguf"
    for name in (second, f"{FIXTURES}:F32"):
        assert find_checkpoint(str(name), None, False).path == fixture(SPLIT)
    blob = shutil.copy(fixture("gemma-Q8_0"), tmp_path / "sha256-0")
    assert find_checkpoint(str(blob), None, False).header.metadata["gemma.block_count"] == 2
    with pytest.raises(StartupError, match=r"absent\.gguf is not a folder or a file"):
        find_checkpoint("absent.gguf", None, False)
    with pytest.raises(StartupError, match="--load-format gguf needs a GGUF file"):
        find_checkpoint(str(tiny_model()), None, False).fetch_weights("gguf")


def test_a_task_runs_on_a_copy_of_its_file_but_not_on_another_of_the_same_commit(hub):
    fitted, other = (find_checkpoint(f"{REPOSITORY}:{tag}", None, False) for tag in ("F32", "F16"))
    for model in (fitted, other):
        model.fetch_weights()
    tasks = {"mine": SimpleNamespace(model=base_checkpoint(fitted))}
    copy = find_checkpoint(str(fixture(SPLIT)), None, False)
    LoadedBase(copy, "auto").check(tasks)
    assert base_checkpoint(copy).name == str(fixture(SPLIT))
    with pytest.raises(StartupError, match="whose weights differ"):
        LoadedBase(other, "auto").check(tasks)
