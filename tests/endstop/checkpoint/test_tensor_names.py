"""A checkpoint that lacks tensors is refused before any of its weights are downloaded."""

import json
import re

import pytest
import torch
from safetensors.torch import load, save

from endstop.assembly import open_model
from endstop.checkpoint.hub import Checkpoint
from endstop.checkpoint.pretrained import load_config
from endstop.checkpoint.tensor_names import check_tensor_names
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from tests.endstop.checkpoint.local_hub import (
    COMMIT,
    files_of,
    local_hub,
    use_in_this_process,
    weights_fetched,
)
from tests.mistral_files import write_model
from tests.tokenizers import sentencepiece_like
from tests.worker.engines import save_random_model
from tests.worker.model.families import TINY, mostly_slow
from tests.worker.model.outlines import PUBLISHED, published_config
from tests.worker.peft_adapters import save_adapter
from tests.worker.weights.formats.make_fixtures import FIXTURES

ONE, MISTRALS = "model.safetensors", "consolidated.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub({}, tmp_path / "home") as server:
        use_in_this_process(server, monkeypatch)
        yield server


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    sentencepiece_like().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


def index(names, shard="shard.safetensors"):
    return json.dumps({"weight_map": dict.fromkeys(names, shard)}).encode()


def publish(hub, files, without=(), indexed=False):
    """Returns the repository's name."""
    files = dict(files)
    file = ONE if ONE in files else MISTRALS
    tensors = {name: each for name, each in load(files.pop(file)).items() if name not in without}
    if indexed:
        files |= {f"{file}.index.json": index(tensors), "shard.safetensors": save(tensors)}
    else:
        files[file] = save(tensors)
    hub.models[name := f"acme/model-{len(hub.models)}"] = files
    return name


@pytest.mark.parametrize("indexed", [False, True], ids=["header", "index"])
@pytest.mark.parametrize(
    ("source", "absent", "named"),
    [
        ("llama", "model.norm.weight", "norm.weight"),
        ("llama-biased", "model.layers.1.mlp.up_proj.bias", "layers.1.mlp.up_proj.bias"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.3.w3.weight", "3.up_proj.weight"),
        ("gemma4-moe", "model.layers.2.experts.down_proj", "layers.2.experts.down_proj"),
        ("granite4", "model.embed_tokens.weight", "embed_tokens.weight"),
        ("smolvlm", "lm_head.weight", "lm_head.weight"),
        ("awq", "model.layers.0.mlp.down_proj.scales", "layers.0.mlp.down_proj.scales"),
        ("consolidated", "layers.1.attention.wk.weight", "layers.1.self_attn.k_proj.weight"),
    ],
)
def test_a_missing_tensor_is_named_with_no_weights_fetched(
    hub, tokenizer, tmp_path, source, absent, named, indexed
):
    (folder := tmp_path / "source").mkdir()
    if source == "consolidated":
        write_model(folder)
    else:
        folder = save_random_model(folder, TINY[source]()) if source in TINY else FIXTURES / source
    whole, lacking = (publish(hub, files_of(folder), each, indexed) for each in ([], [absent]))
    with pytest.raises(StartupError, match=rf"lacks \S*{re.escape(named)}$"):
        open_model(ServeSettings(model=lacking, tokenizer=tokenizer))
    model = open_model(ServeSettings(model=whole, tokenizer=tokenizer))
    open_model(ServeSettings(model=lacking, tokenizer=tokenizer, load_format="dummy"))
    assert not weights_fetched(hub)
    model.checkpoint.fetch_weights()
    assert len(weights_fetched(hub)) == 1


def test_names_of_another_scheme_are_refused_in_one_short_line(hub, tokenizer):
    config = TINY["llama"]().to_json_string().encode()
    hub.models["acme/odd"] = {"config.json": config, ONE: save({"decoder.wte": torch.ones(1)})}
    with pytest.raises(StartupError, match=r"lacks embed_tokens.weight, \S+, \S+ and 18 more"):
        open_model(ServeSettings(model="acme/odd", tokenizer=tokenizer))
    assert not weights_fetched(hub)


def test_a_header_that_cant_be_read_is_left_for_the_download_to_report(hub, tokenizer):
    config = TINY["llama"]().to_json_string().encode()
    hub.models["acme/odd"] = {"config.json": config, ONE: b"1"}
    model = open_model(ServeSettings(model="acme/odd", tokenizer=tokenizer))
    assert model.checkpoint.tensors_to_fetch("auto") is None


def test_an_adapter_of_a_multimodal_model_is_checked_against_its_text_model(tokenizer, tmp_path):
    text = save_random_model(tmp_path / "text", TINY["llama"]())
    adapter = save_adapter(text, tmp_path / "adapter")
    tensors = load((file := adapter / "adapter_model.safetensors").read_bytes())
    parts = ("text_model", "vision_model.encoder")
    names = {name.replace("layers", f"{part}.layers"): name for name in tensors for part in parts}
    file.write_bytes(save({new: tensors[old].clone() for new, old in names.items()}))

    def opened(**changes):
        config = TINY["smolvlm"]()
        config.text_config.update(changes)
        config.save_pretrained(tmp_path / "base")
        lora = {"enable_lora": True, "lora_modules": {"mine": str(adapter)}}
        return open_model(
            ServeSettings.read(model=str(tmp_path / "base"), tokenizer=tokenizer, **lora)
        )

    assert load_config(opened().checkpoint).text_config.max_position_embeddings == 1024
    with pytest.raises(StartupError, match="the adapter mine is for another model"):
        opened(intermediate_size=64)


@pytest.mark.parametrize("name", mostly_slow(PUBLISHED, ["gemma-4-26b-a4b", "gpt-oss-20b"]))
def test_no_published_checkpoint_is_refused(name, tmp_path):
    config = published_config(name, most_experts=4)
    names = {
        each.format(n=layer, e=expert)
        for each in json.loads(PUBLISHED[name].read_bytes())["tensors"]
        for layer in range(config.get_text_config().num_hidden_layers)
        for expert in range(4)
    }
    (tmp_path / f"{ONE}.index.json").write_bytes(index(names))
    model = Checkpoint(name, tmp_path, COMMIT)
    assert set(model.tensors_to_fetch("auto")[1]) == names
    check_tensor_names(ServeSettings(), model, config)
