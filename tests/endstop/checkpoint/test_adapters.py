"""Adapters from a hub, and that a bad one is found before the base model's weights are fetched."""

import json

import pytest
from huggingface_hub import constants

from endstop.assembly import open_model
from endstop.checkpoint.adapters import find_adapters
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from tests.endstop.checkpoint.local_hub import files_of, local_hub, use_in_this_process
from tests.endstop.lora_models import save_model_and_adapters


def changed(files, name, **fields):
    return files | {name: json.dumps(json.loads(files[name]) | fields).encode()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    base, adapters = save_model_and_adapters(tmp_path_factory.mktemp("lora"))
    base, sql = files_of(base), files_of(adapters["sql"])
    return {
        "acme/base": base,
        "acme/narrow": changed(base, "config.json", intermediate_size=64),
        "acme/sql": sql | {"optimizer.pt": b"1"},
        "acme/dora": changed(sql, "adapter_config.json", use_dora=True),
        "acme/pickled": {"adapter_config.json": b"{}", "adapter_model.bin": b"1"},
    }


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    with local_hub(models, tmp_path) as hub:
        use_in_this_process(hub, monkeypatch)
        yield hub


def settings(model, adapter):
    return ServeSettings.read(model=model, enable_lora=True, lora_modules={"mine": adapter})


def test_an_adapter_is_fetched_with_only_its_own_files_and_then_needs_no_hub(hub, monkeypatch):
    [(name, folder)] = found = find_adapters(settings("acme/base", "acme/sql"))
    assert (name, set(files_of(folder))) == ("mine", hub.fetched)
    assert hub.fetched == {"adapter_config.json", "adapter_model.safetensors"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_adapters(settings("acme/base", "acme/sql")) == found


@pytest.mark.parametrize(
    ("model", "adapter", "cause"),
    [
        ("acme/narrow", "acme/sql", "the adapter mine is for another model"),
        ("acme/base", "acme/dora", "the adapter mine has use_dora"),
        ("acme/base", "acme/pickled", "adapter_model.safetensors"),
        ("acme/base", "acme/base", "the adapter mine's adapter_config.json"),
        ("acme/base", "acme/absent", "the adapter mine: acme/absent is neither"),
        ("acme/base", "./absent", "the adapter mine: ./absent is not a folder"),
    ],
)
def test_a_bad_adapter_is_refused_before_the_base_weights_download(hub, model, adapter, cause):
    with pytest.raises(StartupError, match=cause):
        open_model(settings(model, adapter))
    assert "model.safetensors" not in hub.fetched
