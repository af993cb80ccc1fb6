"""Drafts change how many passes a reply takes, and nothing else."""

import json
from dataclasses import replace
from functools import cache
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.contract.constraint import Constraint, GrammarText, JsonSchema, Regex
from endstop.contract.request import Sampling, Stops, Thinking
from endstop.gateway.tools.syntax import HERMES
from endstop.gateway.tools.toolset import Toolset
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.worker.drafts import costs, drafter, statistics
from endstop.worker.drafts.drafter import Drafter
from endstop.worker.drafts.proposer import Proposal, Proposer
from endstop.worker.step.request_table import RequestState
from tests.conftest import SMOL
from tests.grammar_cache.grammars import record, smol
from tests.worker.engines import BYTES, core_for, empty_cache, greedy, hub_model, run

PERSON = record(name={"type": "string", "maxLength": 6}, tags={"items": {"enum": ["a", "bc"]}})
SHAPES = {
    "free": None,
    "schema": JsonSchema(json.dumps(PERSON)),
    "regex": Regex("(yes|no), [a-c]{2,9}!*"),
    "gbnf": GrammarText('root ::= ("ab" [0-9])+'),
    "tools": Toolset(HERMES, {"f": PERSON, "g": record()}, required=True, several=True).tag(),
}
ALL_SPARE = [1000.0] * 65
"""The costs of a device on which every token after the first is free."""


@cache
def grammar_of(name, backend):
    if SHAPES[name] is None:
        return None
    compiler = Compiler(BYTES)
    plan = compiler.plans(Constraint(SHAPES[name], backend=backend))[0]
    return compiler.load(plan, compiler.compile(plan))


class Prophet(Proposer):
    """Knows each reply, and gets a share of its guesses wrong."""

    def __init__(self, replies, wrong):
        super().__init__(BYTES)
        self.replies, self.wrong, self.random = replies, wrong, Random(0)

    def proposals(self, reply):
        for token in [*self.replies[reply.request.id, reply.index][reply.generated :], 97, 98, 99]:
            token = self.random.randrange(258) if self.random.random() < self.wrong else token
            yield Proposal(token, 1.0, (), None, {})
        yield Proposal(None, 0.0, (), None, {})


@pytest.fixture(scope="module")
def core(tiny_llama):
    # On the kernels a logit is the same in any batch, so not even a tie can differ.
    return core_for(tiny_llama, cpu_kernels="on", max_num_batched_tokens=64)


@st.composite
def requests(draw):
    letters = st.sampled_from(b'abc", \n')
    sampling = Sampling(
        temperature=draw(st.sampled_from([0, 1])),
        top_p=draw(st.sampled_from([1, 0.8])),
        frequency_penalty=draw(st.sampled_from([0, 0.7])),
        repetition_penalty=draw(st.sampled_from([1, 1.4])),
        logit_bias=tuple((letter, 2.5) for letter in b'abc"'),
        seed=draw(st.integers(0, 99)),
    )
    stops = Stops(
        tuple(draw(st.lists(st.text("abc!", min_size=2, max_size=3), max_size=2))),
        frozenset(draw(st.lists(letters, max_size=1))),
        min_tokens=draw(st.sampled_from([0, 7])),
    )
    request = greedy(
        draw(st.lists(letters, min_size=1, max_size=30)),
        draw(st.integers(8, 90)),
        sampling=sampling,
        stops=stops,
        choices=tuple(range(draw(st.integers(1, 3)))),
        close=draw(st.booleans()),
        stream=draw(st.booleans()),
        thinking=draw(st.sampled_from([None, Thinking((), "ca", tuple(b"ca"), (10,), 6)])),
    )
    backend = draw(st.sampled_from(["xgrammar", "llguidance"]))
    return request, grammar_of(draw(st.sampled_from(list(SHAPES))), backend)


def outcomes(core, work, pages, drafts):
    core.sampling.drafter = drafts
    empty_cache(core, pages)
    results = run(core, *(RequestState(*each) for each in work))
    assert not any(result.error for result in results)
    return {
        (request.id, index): (c.tokens, c.text, c.logprobs, replace(c.end, cached_tokens=0))
        for (request, _), result in zip(work, results, strict=True)
        for index, c in result.choices.items()
    }


@settings(max_examples=40)
@given(st.lists(requests(), min_size=1, max_size=3), st.sampled_from([8, 12, 99]))
def test_replies_are_the_same_with_any_drafts_or_none(core, work, pages):
    plain = outcomes(core, work, 99, None)
    replies = {key: tokens for key, (tokens, *_) in plain.items()}
    for proposer in (Prophet(replies, 0), Prophet(replies, 0.2), Proposer(BYTES)):
        assert outcomes(core, work, pages, Drafter(proposer, ALL_SPARE)) == plain


def test_right_drafts_save_passes_survive_preemption_and_leave_a_true_prefix_cache(core):
    work = [(greedy([letter] * 20, 70), None) for letter in b"abc"]
    plain = outcomes(core, work, 99, None)
    prophet = Prophet({key: tokens for key, (tokens, *_) in plain.items()}, 0.1)
    accepted, preemptions = core.stats.accepted_draft_tokens, core.scheduler.preemptions
    assert outcomes(core, work, 10, Drafter(prophet, ALL_SPARE)) == plain
    assert core.stats.accepted_draft_tokens > accepted + 100
    assert core.scheduler.preemptions > preemptions

    [(tokens, _, logprobs, _)] = outcomes(core, work[:1], 99, core.sampling.drafter).values()
    core.sampling.drafter = None
    [result] = run(core, greedy([*work[0][0].prompt, *tokens[:50]], 20))
    assert (result.choices[0].end.cached_tokens, result.choices[0].logprobs) == (64, logprobs[50:])


@pytest.mark.parametrize(("sequences", "longest"), [(1, 7), (6, 2), (16, 0)])
def test_drafts_take_only_the_compute_that_is_spare(core, sequences, longest):
    class Unsure(Proposer):
        def proposals(self, reply):
            yield Proposal(0, 0.1, (), None, {})
            while True:
                yield Proposal(0, 1.0, (), None, {})

    # Eight tokens cost what one does, and each further one costs an eighth of that.
    core.sampling.drafter = Drafter(Unsure(BYTES), [100 * max(size / 8, 1) for size in range(65)])
    before = core.stats.draft_tokens
    core.add(state := RequestState(greedy([1], 30, choices=tuple(range(sequences)))))
    core.step(), core.step()
    core.cancel(state)
    assert core.stats.draft_tokens - before == longest


def test_guessing_that_never_pays_gets_a_small_share_of_the_time(core, monkeypatch):
    now = [0.0]

    class Slow(Proposer):
        def proposals(self, reply):
            now[0] += 0.5
            yield Proposal(None, 0.0, (), None, {})

    monkeypatch.setattr(drafter, "perf_counter", lambda: now[0])
    core.sampling.drafter = Drafter(Slow(BYTES), [1.0] * 65)
    run(core, greedy([1], 600, choices=(0, 1), logprobs=None))
    assert 0 < now[0] / 600 < 0.03


def test_one_slow_trial_at_the_start_does_not_turn_drafts_off(monkeypatch):
    monkeypatch.setattr(
        costs, "_time", lambda _, __, size: 0.5 if size == 2 else max(size, 8) / 100
    )
    table = costs.measure_passes(None, None, 256, 256)
    assert [round(100 * table[size]) for size in (1, 2, 8, 16, 200)] == [8, 8, 8, 16, 200]


def test_a_very_slow_model_is_timed_at_few_sizes(monkeypatch):
    timed = []
    monkeypatch.setattr(costs, "_time", lambda _, __, size: timed.append(size) or max(size, 8.0))
    table = costs.measure_passes(None, None, 256, 256)
    assert timed == [1, 8, 64]
    assert [round(table[size]) for size in (1, 2, 8, 16, 200)] == [8, 8, 8, 16, 200]


def test_what_is_remembered_is_bounded(monkeypatch):
    monkeypatch.setattr(statistics, "MAX_CONTEXTS", 10)
    memory = statistics.DraftStatistics()
    for number in range(500):
        memory.note([number, -1], number)
    assert len(memory.counts) == 10
    assert len(memory.counts[-1]) < 10


FACTS = record(name={"type": "string"}, age={"type": "integer"}, city={"type": "string"})


@pytest.fixture(scope="module")
def ask():
    bench = smol()
    core = core_for(hub_model(SMOL), bench.vocabulary, max_num_batched_tokens=64)
    core.sampling.drafter = Drafter(Proposer(bench.vocabulary), ALL_SPARE)
    grammar = bench.grammar(FACTS)

    def ask(text, salt):
        """The reply, and the share of its tokens that needed no pass of their own."""
        messages = [{"role": "user", "content": f"As JSON: {text}"}]
        prompt = bench.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        before = core.stats.accepted_draft_tokens
        request = greedy(prompt, 60, stops=Stops(), cache_salt=salt)
        choice = run(core, RequestState(request, grammar))[0].choices[0]
        return choice.text, (core.stats.accepted_draft_tokens - before) / len(choice.tokens)

    ask.memory = core.sampling.drafter.proposer.statistics.counts
    return ask


def test_earlier_replies_help_later_ones_of_the_same_salt_alone(ask):
    text = "Amara Okafor, 36, lives in Lisbon."
    reply, cold = ask(text, "one")
    ask("Bjorn Lindqvist, 71, lives in Tallinn.", "one")
    assert ask("Chiyo Tanabe, 25, lives in Osaka.", "one")[1] > max(cold, 0.6)
    assert ask(text, "two") == (reply, cold)


def test_no_value_is_remembered(ask):
    ask('Dmitri "Dima" Volkov, 44, lives in Quito, Ecuador.', "one")
    kept = {outcome for counts in ask.memory.values() for outcome in counts if outcome >= 0}
    texts = [smol().vocabulary.tokens[token].decode() for token in kept]
    assert texts
    assert all(text.strip('{}:," \n') in "name age city" for text in texts)
