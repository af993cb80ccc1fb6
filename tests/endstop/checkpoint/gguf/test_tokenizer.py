"""A GGUF file's own tokenizer, chat template, end tokens and sampling defaults."""

import json

import pytest

from endstop.checkpoint.generation_config import read_generation_defaults
from endstop.checkpoint.gguf.tokenizer import gguf_tokenizer, gguf_vocabulary
from endstop.checkpoint.hub import find_checkpoint
from endstop.contract.errors import StartupError
from endstop.worker.weights.gguf.header import read_header
from tests.endstop.checkpoint.gguf.vocabularies import CASES, RECORDED, TEXT, write_vocabulary
from tests.worker.weights.gguf.files import edited, write_file
from tests.worker.weights.gguf.make_fixtures import VOCABULARY, fixture


@pytest.mark.parametrize("name", CASES)
def test_an_awkward_text_gets_llama_cpps_ids(tmp_path, name):
    header = read_header(write_vocabulary(tmp_path, name))
    tokenizer = gguf_tokenizer(header)
    assert tokenizer.encode(TEXT) == json.loads(RECORDED.read_text())[name]

    plain, vocabulary = TEXT.partition("<s>")[0], gguf_vocabulary(header, tokenizer, frozenset())
    ids = tokenizer.encode(plain, add_special_tokens=False)
    spelt = b"".join(vocabulary.tokens[token] for token in ids).decode()
    assert spelt == " " * vocabulary.drops_leading_space + plain
    assert tokenizer.decode(ids) == plain
    control, users = tokenizer.convert_tokens_to_ids(["<|end|>", "<think>"])
    assert vocabulary.special & {control, users} == {control}


def test_the_tokens_that_pad_the_embedding_have_no_bytes():
    header = read_header(fixture("mistral-Q4_0"))
    tokens = gguf_vocabulary(header, gguf_tokenizer(header), frozenset()).tokens
    assert [bool(each) for each in tokens] == [True] * (VOCABULARY - 8) + [False] * 8


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": "gpt2", "pre": "viking"}, "pre-tokenizer 'viking'"),
        ({"model": "gpt2", "pre": None}, "pre-tokenizer 'default'"),
        ({"model": "t5"}, "tokenizer 't5'"),
    ],
)
def test_an_unknown_tokenizer_is_refused_by_name(tmp_path, keys, cause):
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    with pytest.raises(StartupError, match=f"{cause}.*--tokenizer"):
        gguf_tokenizer(read_header(edited(tmp_path / "model.gguf", keys)))


def test_a_template_for_tools_is_used_for_tools(tmp_path):
    keys = {"tokenizer.chat_template": "chat", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = gguf_tokenizer(read_header(edited(tmp_path / "model.gguf", keys)))
    assert [tokenizer.get_chat_template(tools=each) for each in (None, [])] == ["chat", "tools"]


def test_the_defaults_are_the_files_and_not_those_beside_it(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}')
    tokens = ["a", "b", "c", "<end_of_turn>", "</s>", "<eos>"]
    keys = {
        "general.architecture": "gemma3",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.1,
        "general.sampling.mirostat": 0,
        "general.sampling.xtc_probability": 0.5,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1, 1, 1, 4, 4, 3],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.eot_token_id": 1,
        "tokenizer.ggml.suppress_tokens": [2],
    }
    model = find_checkpoint(str(write_file(tmp_path / "model.gguf", keys)), None, False)
    defaults = read_generation_defaults("auto", model)
    sampling = defaults.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 20, 1)
    assert (sampling.repetition_penalty, sampling.suppress_tokens) == (1.1, {2})
    assert defaults.ignored == {"xtc_probability": 0.5}
    assert defaults.eos == read_generation_defaults("vllm", model).eos == {0, 1, 3, 5}
