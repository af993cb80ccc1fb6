"""Suppressed tokens: against transformers' `generate`, and beside a constraint."""

import json
import re
import shutil
from dataclasses import replace
from random import Random

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, GenerationConfig

import endstop
from endstop.contract.constraint import JsonSchema, Regex
from endstop.contract.request import Sampling
from endstop.worker.cpu.sampler import KernelSampler
from endstop.worker.decode.rows import SamplingRow
from endstop.worker.decode.sampler import Sampler
from endstop.worker.drafts.drafter import Drafter
from endstop.worker.drafts.proposer import Proposer
from tests.models import tiny_model
from tests.worker.decode.test_beam_search import beams, constrained, search, transformers_beams
from tests.worker.decode.test_sampler import WIDTH, mask_of
from tests.worker.engines import BYTES, EOS, core_for, greedy, run

NOT_TEXT = [*range(128, 256), *range(257, 275)]
TOKENS = st.frozensets(st.sampled_from([0, 31, 32, 700, WIDTH - 1]))


@pytest.fixture(scope="module")
def core(tiny_llama):
    core = core_for(tiny_llama, cpu_kernels="on")
    core.sampling.drafter = Drafter(Proposer(BYTES), [1.0] * 257)
    return core


def suppressing(always, at_first=(), **fields):
    lists = {"suppress_tokens": frozenset(always), "begin_suppress_tokens": frozenset(at_first)}
    return Sampling(**{"temperature": 0} | lists | fields)


@st.composite
def cases(draw):
    """A row, and the tokens that it may get."""
    always, at_first, allowed = draw(TOKENS), draw(TOKENS), draw(TOKENS)
    reply, draft = draw(st.sampled_from([([], []), ([], [1]), ([1], [])]))
    # A top_k of 1 takes the path that truncates, and still leaves only the best token.
    fields = draw(st.sampled_from([{}, {"temperature": 1, "top_k": 1}]))
    sampling = suppressing(always | {-1, WIDTH + 40}, at_first, **fields)
    row = SamplingRow(
        sampling, 0.5, mask_of(allowed) if allowed else None, (), [1, *reply], 1, draft
    )
    allowed = allowed or set(range(WIDTH))
    return row, allowed - always - (set() if reply or draft else at_first) or allowed


def check_suppression(sampler, examples, device="cpu"):
    """The best other token is taken, if the mask has one."""

    @settings(max_examples=examples)
    @given(st.lists(cases(), min_size=1, max_size=4), st.integers(0, 99))
    def check(batch, seed):
        logits = torch.randn(len(batch), WIDTH, generator=torch.Generator().manual_seed(seed))
        logits[:, [0, 31, 32, 700, WIDTH - 1]] += 20
        given_logits = logits.to(device, copy=True)
        tokens = sampler.sample(given_logits, [row for row, _ in batch]).tolist()
        rows = zip(logits.tolist(), batch, strict=True)
        assert tokens == [max(allowed, key=row.__getitem__) for row, (_, allowed) in rows]
        assert torch.equal(given_logits.cpu(), logits)

    check()


def test_torchs_sampler_and_the_kernel_suppress():
    check_suppression(Sampler(WIDTH, [], torch.device("cpu")), 60)
    check_suppression(KernelSampler(WIDTH, []), 60)


@pytest.mark.parametrize("seed", range(3))
def test_replies_and_beams_are_those_of_transformers(tiny_llama, core, seed):
    model, prompt = AutoModelForCausalLM.from_pretrained(tiny_llama), Random(seed).randbytes(20)

    def reply(prompt, sampling):
        request = search(prompt, 1, 12, beam_search=None, sampling=sampling)
        return run(core, request)[0].choices[0].tokens

    usual = reply(prompt, suppressing(NOT_TEXT))
    # The prompt then holds that reply, so the drafts are of tokens that are now suppressed.
    prompt = [*prompt, *usual, *prompt]
    always = [*NOT_TEXT, *usual[2::2]]
    at_first = reply(prompt, suppressing(always))[:1]
    sampling = suppressing(always, at_first)
    options = {"suppress_tokens": always, "begin_suppress_tokens": at_first, "max_new_tokens": 12}
    assert [reply(prompt, sampling)] == transformers_beams(model, prompt, 1, EOS, **options)
    [found] = run(core, search(prompt, 3, 12, sampling=sampling))
    expected = transformers_beams(model, prompt, 3, EOS, **options)
    assert [choice.tokens for choice in beams(found)] == expected


@pytest.mark.parametrize("make", [greedy, search])
def test_a_constraint_gets_a_suppressed_token_only_where_it_allows_no_other(core, make):
    request = make(b"Go", max_tokens=12, sampling=suppressing(b"abx", b"x"))
    [result] = run(core, constrained(request, Regex("x[abcd]{4}a[ab]")))
    assert result.error is None
    assert result.choices
    assert all(re.fullmatch("x[cd]{4}a[ab]", each.text) for each in result.choices.values())


@pytest.mark.parametrize("seed", range(6))
def test_a_closed_document_is_valid_whatever_is_suppressed(core, seed):
    items = {"type": "array", "items": {"type": ["string", "integer", "null"]}, "minItems": 2}
    schema = {"type": "object", "properties": {"a": items}, "required": ["a"]}
    random = Random(seed)
    tokens = range(275) if seed == 0 else [*b'"]}', EOS, *random.sample(range(256), 40 * seed)]
    request = (greedy, search)[seed % 2](b"Go", max_tokens=24, close=True)
    request = replace(request, sampling=suppressing(tokens, temperature=1, seed=seed))
    [result] = run(core, constrained(request, JsonSchema(json.dumps(schema))))
    assert result.error is None
    assert result.choices
    for choice in result.choices.values():
        jsonschema.validate(json.loads(choice.text), schema)


def test_a_served_model_follows_its_generation_config_as_transformers_does(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = torch.tensor([range(260, 280)])
    usual = model.generate(prompt, max_new_tokens=8)[0, 20:].tolist()
    lists = {"suppress_tokens": usual[1:3], "bad_words_ids": [usual[:1]]}
    config = GenerationConfig(do_sample=False, max_new_tokens=8, **lists)
    config.save_pretrained(folder)
    expected = model.generate(prompt, config)[0, 20:].tolist()
    with endstop.LLM(str(folder), cpu_threads=1, drafts=False, dtype="float32") as llm:
        bias = {str(usual[0]): 100}
        [choice] = llm.complete(prompt[0].tolist(), logit_bias=bias, logprobs=0)["choices"]
    assert expected != usual
    table = model(torch.tensor([[*prompt[0], *expected]])).logits[0, 19:-1].log_softmax(1)
    # A logprob is the model's own, from before anything is suppressed.
    logprobs = table[range(8), expected].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)
