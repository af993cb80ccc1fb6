"""Beam search in the real engine, against transformers' own."""

import json
import re
from dataclasses import replace
from random import Random

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from endstop.contract.constraint import Constraint, JsonSchema, Literals, Regex
from endstop.contract.request import BeamOptions, Sampling, Stops, Thinking
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from endstop.worker.step.request_table import RequestState
from tests.conftest import SMOL
from tests.grammar_cache.grammars import BACKENDS, record
from tests.worker.engines import BYTES, EOS, Result, core_for, greedy, hub_model, run

# Two layers of two heads, keys and values, in float32. Heads are padded to 32 or less.
PAGE_BYTES = 16 * 2 * 2 * 32 * 2 * 4
PROMPT = b"A prompt of more than one page."


def search(prompt, width=3, max_tokens=10, **fields):
    return greedy(
        prompt,
        max_tokens,
        **{"choices": tuple(range(width)), "beam_search": BeamOptions(), "stops": Stops()} | fields,
    )


def beams(result):
    assert result.error is None
    choices = list(result.choices.values())
    assert list(result.choices) == list(range(len(choices)))
    assert [choice.end.last for choice in choices] == [False] * (len(choices) - 1) + [True]
    return choices


def texts(result):
    return [choice.text for choice in beams(result)]


def constrained(request, shape, **options):
    compiler = Compiler(BYTES)
    plan = compiler.plans(Constraint(shape, **options))[0]
    return RequestState(replace(request, plan=plan), compiler.load(plan, compiler.compile(plan)))


def transformers_beams(model, prompt, width, eos, **options):
    found = model.generate(
        torch.tensor([list(prompt)]),
        do_sample=False,
        num_beams=width,
        num_return_sequences=width,
        eos_token_id=eos,
        pad_token_id=eos,
        **options,
    )
    rows = found[:, len(prompt) :].tolist()
    return [row[: row.index(eos) + 1] if eos in row else row for row in rows]


@pytest.fixture(scope="module")
def core(tiny_llama):
    return core_for(tiny_llama)


@pytest.fixture(scope="module")
def smol():
    tokenizer = AutoTokenizer.from_pretrained(hub_model(SMOL))
    vocabulary = read_vocabulary(tokenizer, frozenset({tokenizer.eos_token_id}))
    return tokenizer, core_for(hub_model(SMOL), vocabulary)


@pytest.mark.parametrize("seed", range(12))
def test_beams_are_those_of_transformers(tiny_llama, core, seed):
    random = Random(seed)
    prompt, width = random.choices(range(128), k=20), random.randint(2, 5)
    penalty, least = random.choice([0.0, 0.7, 1.0, 2.0]), random.choice([0, 4])
    # The end token is made likely, and tokens that aren't text on their own are left out.
    bias = {EOS: random.uniform(1, 4)} | dict.fromkeys([*range(128, 256), *range(257, 275)], -100.0)
    expected = transformers_beams(
        AutoModelForCausalLM.from_pretrained(tiny_llama),
        prompt,
        width,
        EOS,
        max_new_tokens=12,
        min_new_tokens=least,
        length_penalty=penalty,
        sequence_bias=[[[token], value] for token, value in bias.items()],
    )
    request = search(
        prompt,
        width,
        12,
        beam_search=BeamOptions(penalty),
        stops=Stops(min_tokens=least),
        sampling=Sampling(logit_bias=tuple(bias.items())),
    )
    assert [choice.tokens for choice in beams(*run(core, request))] == expected


@pytest.mark.slow
def test_a_real_model_s_beams_are_those_of_transformers_with_no_end_token_shown(smol):
    tokenizer, core = smol
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    model = AutoModelForCausalLM.from_pretrained(hub_model(SMOL), dtype=torch.float32)
    expected = transformers_beams(model, prompt, 3, tokenizer.eos_token_id, max_new_tokens=10)
    found = beams(*run(core, search(prompt)))
    assert [choice.tokens for choice in found] == expected
    assert "stop" in {choice.end.reason for choice in found}
    assert [choice.text for choice in found] == tokenizer.decode(expected, skip_special_tokens=True)


def test_a_beam_s_logprobs_are_those_of_its_own_text(core):
    for choice in beams(*run(core, search(PROMPT))):
        [scored] = run(core, greedy([*PROMPT, *choice.tokens], 0, score_prompt=True))
        expected = [each.value for each in scored.prompt_scores[len(PROMPT) - 1 :]]
        assert [each.value for each in choice.logprobs] == pytest.approx(expected, abs=1e-4)


def test_each_beam_has_its_own_stops(core):
    letters = Sampling(logit_bias=tuple((byte, 20.0) for byte in b"abc"))
    request = search(PROMPT, 6, 12, sampling=letters, stops=Stops(("ab", "cc", "ba")))
    found = beams(*run(core, request))
    assert any(choice.end.stop_reason for choice in found)
    for choice in found:
        drawn = bytes(choice.tokens).decode()
        first = re.search("ab|cc|ba", drawn)
        assert choice.text == (drawn[: first.start()] if first else drawn)
        assert choice.end.stop_reason == (first and first[0])


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_the_end_token_ends_a_beam_unless_it_is_ignored(core, ignore_eos):
    eager = Sampling(logit_bias=((EOS, 50.0),))
    request = search(PROMPT, sampling=eager, stops=Stops(ignore_eos=ignore_eos))
    best = beams(*run(core, request))[0]
    assert (best.text, best.end.completion_tokens) == ("", 10 if ignore_eos else 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("budget", [16, 21, 40])
def test_every_beam_is_valid_and_differs_within_any_budget(core, backend, budget):
    schema = record(a={"type": "string"}, b={"type": "integer"})
    request = search(PROMPT, 4, budget, close=True, stops=Stops(("}",)))
    state = constrained(request, JsonSchema(json.dumps(schema)), backend=backend)
    found = beams(*run(core, state))
    assert len({choice.text for choice in found}) == len(found) == 4
    for choice in found:
        jsonschema.validate(json.loads(choice.text), schema)
        assert choice.end.completion_tokens <= budget


@pytest.mark.parametrize("options", [("yes", "no"), ("",)])
def test_a_narrow_constraint_gives_fewer_choices(core, options):
    state = constrained(search(PROMPT, 5), Literals(options))
    assert sorted(texts(*run(core, state))) == sorted(options)


def test_beams_reason_before_their_constraint(core):
    thinking = Thinking((), "</t>", tuple(b"</t>"), (10,), budget=3)
    state = constrained(search(PROMPT, 3, 20, thinking=thinking), Regex("[0-9]{2}"))
    for choice in beams(*run(core, state)):
        assert re.fullmatch("[0-9]{2}", choice.deltas[-1])
        assert choice.end.reasoning_tokens == 8


@pytest.mark.parametrize("shape", [Literals(("yes", "no")), Regex("yes|no")])
def test_a_search_for_more_answers_than_exist_reasons_once_and_reports_its_tokens(core, shape):
    thinking = Thinking((), "</t>", tuple(b"</t>"), (10,), budget=30)
    before = core.stats.generation_tokens
    found = beams(*run(core, constrained(search(PROMPT, 3, 80, thinking=thinking), shape)))
    drawn = core.stats.generation_tokens - before
    assert sorted(choice.deltas[-1] for choice in found) == ["no", "yes"]
    assert drawn <= 3 * (30 + len("</t>\nyes")) + 12
    assert sum(each.end.completion_tokens + each.end.searched_tokens for each in found) == drawn


@pytest.mark.parametrize(
    "tight",
    [
        {"kv_cache_memory_bytes": 5 * PAGE_BYTES, "max_model_len": 64},
        {"max_num_seqs": 2},
        {"max_num_batched_tokens": 5, "enable_prefix_caching": False},
    ],
    ids=["pages", "places", "tokens"],
)
def test_a_search_is_the_same_in_a_crowd_that_preempts_it(tiny_llama, core, tight):
    def requests():
        return search(PROMPT, 4, 24), greedy(b"Another.", 30), search(b"A third.", 3, 24)

    crowded = run(core_for(tiny_llama, **tight), *requests())
    for request, together in zip(requests(), crowded, strict=True):
        [alone] = run(core, request)
        assert [each.tokens for each in together.choices.values()] == [
            each.tokens for each in alone.choices.values()
        ]


@pytest.mark.parametrize("pages", [5, 500])
def test_cancelling_at_any_step_leaks_nothing(tiny_llama, pages):
    core = core_for(tiny_llama, kv_cache_memory_bytes=pages * PAGE_BYTES, max_model_len=64)
    scheduler = core.scheduler
    for steps in range(25):
        core.add(state := RequestState(search(PROMPT, 4, 30, stops=Stops(ignore_eos=True))))
        assert not [event for _ in range(steps) for event in core.step()]
        core.cancel(state)
        assert core.idle
        assert (scheduler.running, len(scheduler.waiting)) == ([], 0)
        assert scheduler.cache.pool.free == scheduler.cache.pool.size


def test_beams_share_their_pages_and_a_pass_with_other_requests(core):
    states = [
        RequestState(search(PROMPT * 10, 4, 6, stops=Stops(ignore_eos=True))),
        RequestState(greedy(b"Other", 6)),
    ]
    results, pool, steps = {state: Result() for state in states}, core.scheduler.cache.pool, 0
    for state in states:
        core.add(state)
    while not core.idle:
        steps += 1
        for state, event in core.step():
            results[state].add(event)
        assert pool.size - pool.free <= len(PROMPT) * 10 // 16 + 4 + 2
    assert steps <= 8
    assert len(beams(results[states[0]])) == 4


@pytest.mark.parametrize("seed", range(40))
def test_a_search_under_a_schema_always_finds_its_width(core, seed):
    random = Random(seed)
    kinds = [{"type": "boolean"}, {"enum": ["ab", "abc"]}, {"type": "integer"}, {"type": "string"}]
    schema = record(**{name: random.choice(kinds) for name in "abc"[: random.randint(1, 3)]})
    request = search(random.randbytes(9), 2, random.choice([36, 60]), close=True)
    [result] = run(core, constrained(request, JsonSchema(json.dumps(schema))))
    assert len(set(texts(result))) == 2
    for text in texts(result):
        jsonschema.validate(json.loads(text), schema)
