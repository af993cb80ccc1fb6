"""Greedy tokens and logprobs against plain transformers, on every path through the engine."""

from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from endstop.assembly import open_model
from endstop.config.settings import ServeSettings
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from endstop.worker.cpu.program import ProgramModel
from endstop.worker.model.configs.architectures import text_model_config
from endstop.worker.model.families import FAMILIES
from tests.conftest import SMOL
from tests.worker.engines import (
    BYTES,
    core_for,
    empty_cache,
    greedy,
    hub_model,
    run,
    save_random_model,
)
from tests.worker.model.agreement import (
    PATHS,
    check_agreement,
    random_prompts,
    reference_logprobs,
    reference_model,
)
from tests.worker.model.families import BY_LAYER, TINY, mostly_slow

GRANITE = "ibm-granite/granite-4.0-350m"


def test_every_supported_architecture_is_tested():
    assert {text_model_config(make()).model_type for make in TINY.values()} == set(FAMILIES)


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("name", mostly_slow())
def test_tiny_models_agree_with_transformers(name, options, tiny_model):
    core = check_agreement(tiny_model(name), BYTES, random_prompts(1, 32, 53), 12, options)
    compiled = options.get("cpu_kernels") == "on" and name not in BY_LAYER
    assert isinstance(core.model, ProgramModel) == compiled


@pytest.mark.parametrize("name", ["llama-biased", "qwen3_5_moe", "gpt_oss", "gemma4-small", "gpt2"])
def test_sixteen_bit_weights_lose_nothing_on_the_kernels_in_float32(name, tmp_path):
    folder = save_random_model(tmp_path, TINY[name](), torch.bfloat16)
    options = {"cpu_kernels": "on", "dtype": "float32"}
    check_agreement(folder, BYTES, random_prompts(5, 40), 10, options)


def check_nearer_than_bfloat16(folder, core, prompt):
    """The kernels' default rounding must cost under a quarter of what bfloat16 arithmetic does."""
    reference, scored = reference_model(folder), (range(len(prompt) - 1), prompt[1:])
    exact = reference_logprobs(reference, prompt)[scored]
    with torch.no_grad():
        logits = reference.bfloat16()(input_ids=torch.tensor([prompt])).logits[0]
    theirs = logits.float().log_softmax(1)[scored]
    [result] = run(core, greedy(prompt, 0, score_prompt=True))
    ours = torch.tensor([each.value for each in result.prompt_scores])
    assert (ours - exact).abs().median() < (theirs - exact).abs().median() / 4


@pytest.mark.parametrize("name", ["llama-biased", "qwen3_5_moe", "gpt_oss", "gemma4-small", "gpt2"])
def test_the_kernels_default_is_nearer_to_float32_than_bfloat16_is(name, tmp_path):
    folder = save_random_model(tmp_path, TINY[name](), torch.bfloat16)
    core = core_for(folder, cpu_kernels="on", drafts=False)
    check_nearer_than_bfloat16(folder, core, *random_prompts(100))


@pytest.mark.slow
def test_with_the_defaults_a_real_model_is_near_float32_and_the_same_in_any_batch():
    folder = hub_model(SMOL)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.encode(topics["specialnames"][:1000])
    vocabulary = read_vocabulary(tokenizer, frozenset({tokenizer.eos_token_id}))
    core = core_for(folder, vocabulary, max_model_len=256, cpu_kernels="on", drafts=False)
    requests = [greedy(text[:100] + text[end - 5 : end], 6) for end in range(110, 190, 10)]
    alone = []
    for request in requests:
        empty_cache(core, 128)
        alone.append(run(core, request)[0].choices[0].logprobs)
    assert [result.choices[0].logprobs for result in run(core, *requests)] == alone
    check_nearer_than_bfloat16(folder, core, text[:64])


@pytest.mark.slow
@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2"])
def test_real_models_agree_with_transformers(name, options):
    folder = hub_model(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [
        "The capital of France is",
        "A lighthouse keeper wrote in her log every night for thirty years. The last entry, "
        "found after the storm had passed over the island, said only this:",
    ]
    prompts = [tokenizer.encode(text) for text in texts]
    vocabulary = read_vocabulary(tokenizer, frozenset({tokenizer.eos_token_id}))
    options = options | {"dtype": "float32", "max_model_len": 256, "kv_cache_memory_bytes": 2**28}
    check_agreement(folder, vocabulary, prompts, 8, options)


@pytest.mark.slow
def test_granite_4_has_transformers_tokens_and_logprobs():
    """The one check of its real weights: from the settings to a reply, as a server starts."""
    folder = hub_model(GRANITE)
    model = open_model(ServeSettings(model=str(folder)))
    text = "<|start_of_role|>user<|end_of_role|>I'VE 1234567 naïve  HTMLParsers/\r\n\n 🦙. Say hi."
    text += "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
    prompt = model.tokenizer.encode(text)
    # The class that tokenizer_config.json names, GPT-2's, would split this text in other places.
    assert prompt == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids

    core = core_for(folder, model.vocabulary, max_model_len=256, cpu_kernels="on", dtype="float32")
    assert isinstance(core.model, ProgramModel)
    [choice] = run(core, greedy(prompt, 8))[0].choices.values()
    table = reference_logprobs(reference_model(folder), prompt + choice.tokens)
    best = table[len(prompt) - 1 : -1].max(1)
    assert choice.tokens == best.indices.tolist()
    values = torch.tensor([each.value for each in choice.logprobs])
    torch.testing.assert_close(values, best.values, atol=1e-3, rtol=0)
