import json

import pytest

from endstop.checkpoint import pretrained
from endstop.checkpoint.hub import Checkpoint
from endstop.checkpoint.tokenizers import load_tokenizer
from endstop.config.settings import ModelSettings
from endstop.contract.errors import StartupError, Unservable
from tests.tokenizers import sentencepiece_like


def model_in(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(str(folder), folder)


def tokenizer_of(settings, model, config):
    return load_tokenizer(settings, model, config.model_type, settings.gateway)


def test_end_ids_are_the_union_of_all_three_sources(tmp_path):
    tokenizer = sentencepiece_like()
    config = pretrained.load_config(model_in(tmp_path, model_type="llama", eos_token_id=[7, 8]))
    tokenizer.save_pretrained(tmp_path)
    loaded = tokenizer_of(ModelSettings(), Checkpoint("model", tmp_path), config)
    vocabulary = pretrained.load_vocabulary(loaded, config, frozenset({9}))
    assert vocabulary.eos == {tokenizer.eos_token_id, 7, 8, 9}


def test_a_model_with_no_tokenizer_can_borrow_one(tmp_path):
    model = model_in(tmp_path, model_type="gpt2")
    config = pretrained.load_config(model)
    with pytest.raises(StartupError, match="tokenizer"):
        tokenizer_of(ModelSettings(model=model.name), model, config)
    sentencepiece_like().save_pretrained(tmp_path / "other")
    settings = ModelSettings(model=model.name, tokenizer=str(tmp_path / "other"))
    assert (
        tokenizer_of(settings, model, config).tokenizer.get_vocab()
        == sentencepiece_like().get_vocab()
    )


def test_a_model_that_needs_its_own_code_is_unservable(tmp_path):
    model = model_in(tmp_path, model_type="novel", auto_map={"AutoConfig": "novel.Config"})
    (tmp_path / "novel.py").write_text("raise SystemExit")
    with pytest.raises(Unservable, match="architecture 'novel'"):
        pretrained.load_config(model)


def test_a_folder_without_safetensors_is_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(StartupError, match=r"no model\.safetensors"):
        model_in(tmp_path, model_type="llama").fetch_weights()


def test_a_chat_template_may_be_text_of_any_length():
    template = "{{ messages[0].content }}" + "x" * 5000
    assert pretrained.read_chat_template(template) == template
