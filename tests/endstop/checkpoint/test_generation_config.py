import json

import pytest
from transformers import GenerationConfig

from endstop.assembly import open_model
from endstop.checkpoint.generation_config import (
    APPLIED,
    IRRELEVANT,
    NEUTRAL_VALUES,
    GenerationDefaults,
    read_generation_defaults,
)
from endstop.checkpoint.hub import Checkpoint
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.contract.request import Sampling
from tests.gateway.rig import Rig
from tests.tokenizers import sentencepiece_like

NEUTRAL_ONLY_AS_NULL = (
    *("max_time", "exponential_decay_length_penalty", "watermarking_config", "dola_layers"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)
NOT_APPLIED = [*NEUTRAL_VALUES, *NEUTRAL_ONLY_AS_NULL]


def folder_with(path, encoding="utf-8", **values):
    path.mkdir(exist_ok=True)
    (path / "generation_config.json").write_text(json.dumps(values), encoding=encoding)
    return Checkpoint(path.name, path)


def test_sampling_comes_from_the_chosen_config_and_end_ids_from_the_models_too(tmp_path):
    model = folder_with(tmp_path, temperature=0.6, top_p=None, top_k=20, eos_token_id=[1, 2])
    other = folder_with(tmp_path / "other", "utf-16", top_k=-1, max_new_tokens=9, eos_token_id=3)
    assert [read_generation_defaults(c, model) for c in ("auto", "vllm", str(other.folder))] == [
        GenerationDefaults(Sampling(temperature=0.6, top_k=20), None, {1, 2}),
        GenerationDefaults(Sampling(), None, {1, 2}),
        GenerationDefaults(Sampling(), 9, {1, 2, 3}),
    ]


def test_a_model_without_one_gets_neutral_values(tmp_path):
    defaults = read_generation_defaults("auto", Checkpoint("bare", tmp_path))
    assert defaults == GenerationDefaults(Sampling(), None, frozenset())


def test_a_bad_value_or_folder_is_named(tmp_path):
    model = folder_with(tmp_path, top_p=7)
    with pytest.raises(StartupError, match=r"generation_config\.json, top_p"):
        read_generation_defaults("auto", model)
    with pytest.raises(StartupError, match="--generation-config must be"):
        read_generation_defaults("atuo", model)
    assert read_generation_defaults("vllm", model).sampling == Sampling()


def test_each_of_transformers_keys_is_honoured_or_named_or_has_no_bearing():
    ours = [*APPLIED, *NOT_APPLIED, *IRRELEVANT]
    assert len(ours) == len(set(ours))
    assert not GenerationConfig().to_dict().keys() - ours


def test_a_file_of_transformers_defaults_names_nothing(tmp_path):
    values = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    assert read_generation_defaults("auto", folder_with(tmp_path, **values)).ignored == {}


@pytest.mark.parametrize("key", [*NOT_APPLIED, "chat_format"])
def test_a_value_that_isnt_applied_is_reported(tmp_path, key):
    model = folder_with(tmp_path, **{key: 3}, top_k=3)
    assert read_generation_defaults("auto", model).ignored == {key: 3}
    assert read_generation_defaults("vllm", model).ignored == {}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"max_length": 100, "use_cache": False, "num_beams": 1, "suppress_tokens": [5]}, None),
        ({"max_length": 99, "max_new_tokens": 9}, None),
        ({"max_length": 99, "typical_p": 0.5}, '"max_length": 99, "typical_p": 0.5'),
        ({"bad_words_ids": [[5], [6, 7]]}, '"bad_words_ids": [[6, 7]]'),
        ({"a\nb": "c\n"}, r'"a\nb": "c\n"'),
    ],
)
def test_the_start_names_them_in_one_line(tmp_path, caplog, values, named):
    folder_with(tmp_path, **values)
    sentencepiece_like().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    open_model(ServeSettings(model=str(tmp_path), max_model_len=100))
    warnings = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert [each.partition("applied: ")[2] for each in warnings] == [named] * bool(named)


def test_suppressed_tokens_apply_with_any_config_unless_they_are_overridden(tmp_path):
    bad_words = {"bad_words_ids": [[7], [2], [8, 9]], "eos_token_id": 2}
    model = folder_with(tmp_path, suppress_tokens=[5], begin_suppress_tokens=[2], **bad_words)
    other = str(folder_with(tmp_path / "other", suppress_tokens=[6]).folder)
    for choice, tokens in (("auto", {5, 7}), ("vllm", {5, 7}), (other, {5, 6, 7})):
        expected = Sampling(suppress_tokens=tokens, begin_suppress_tokens={2})
        assert read_generation_defaults(choice, model).sampling == expected
    cleared = {"suppress_tokens": [], "begin_suppress_tokens": []}
    overrides = ServeSettings(override_generation_config=cleared).override_generation_config
    assert read_generation_defaults("auto", model, overrides).sampling == Sampling()


def test_a_config_that_says_not_to_sample_is_greedy_unless_it_is_overridden(tmp_path):
    model = folder_with(tmp_path, do_sample=False, temperature=0.6)
    assert read_generation_defaults("auto", model).sampling.temperature == 0
    assert read_generation_defaults("auto", model, {"temperature": 1}).sampling.temperature == 1


@pytest.mark.parametrize(
    "values", [{"suppress_tokens": 5}, {"bad_words_ids": [5]}, {"stop_strings": [""]}]
)
def test_a_malformed_list_is_named(tmp_path, values):
    with pytest.raises(StartupError, match=f"json, {min(values)}: "):
        read_generation_defaults("auto", folder_with(tmp_path, **values))


@pytest.mark.parametrize("stops", ["END", ["END"]])
def test_its_stop_strings_are_for_requests_that_give_none(tmp_path, stops):
    defaults = read_generation_defaults("auto", folder_with(tmp_path, stop_strings=stops))
    rig = Rig(stop_strings=defaults.stop_strings)
    for send in (rig.chat, rig.complete):
        bodies = ({}, {"stop": None}, {"stop": "x"}, {"stop": []}, {"ignore_eos": True})
        found = [rig.request(send(**fields)).stops.strings for fields in bodies]
        assert found == [("END",), ("END",), ("x",), (), ()]
    assert rig.request(rig.post("/v1/responses", input="Hi")).stops.strings == ("END",)
