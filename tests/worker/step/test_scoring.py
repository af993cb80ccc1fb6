"""Every option's score, whatever the cache, the crowd and the overlap do to its fork."""

import math
from random import Random

import pytest

from endstop.contract.events import Finished
from endstop.contract.request import BeamOptions, Query, Thinking
from endstop.worker.step.request_table import RequestState
from tests.worker.engines import greedy, run
from tests.worker.step.hash_model import FULL, HYBRID, WINDOWED, hash_core, reference_logprobs
from tests.worker.step.test_throttle import Dawdling

END = 7


def expected(layout, prompt, option):
    table = reference_logprobs(layout, [*prompt, *option])[len(prompt) - 1 :]
    return sum(float(table[at, token]) for at, token in enumerate([*option, END]))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layout", [FULL, WINDOWED, HYBRID], ids=["full", "windowed", "hybrid"])
@pytest.mark.parametrize("seed", range(8))
def test_scores_are_those_of_each_option_read_alone(layout, overlap, seed):
    random = Random(seed)

    def tokens(least, most):
        return tuple(random.choices(range(END), k=random.randint(least, most)))

    def request():
        options = tuple(dict.fromkeys(tokens(0, 20) for _ in range(random.randint(1, 30))))
        return greedy(
            random.choice(prompts),
            random.randint(1, 9),
            options=options,
            choices=tuple(range(random.randint(1, 3))),
            beam_search=random.choice([None, None, BeamOptions()]),
        )

    prompts = [tokens(1, 60) for _ in range(2)]
    requests = [request() for _ in range(4)]
    pages = random.choice([8, 300]) * len(layout.windows)
    sizes = {"slots": random.choice([5, 24]), "tokens": random.choice([8, 256])}
    core = hash_core(layout, pages, asynchronous=overlap, **sizes)
    for asked, result in zip(requests, run(core, *requests), strict=True):
        wanted = [expected(layout, asked.prompt, option) for option in asked.options]
        assert result.error is None
        assert result.choices
        for choice in result.choices.values():
            assert list(choice.end.options) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layout", [FULL, HYBRID], ids=["full", "hybrid"])
@pytest.mark.parametrize("beams", [None, BeamOptions()], ids=["sampled", "beams"])
def test_options_are_scored_after_the_reasoning_even_if_a_mask_is_late(layout, overlap, beams):
    prompt, options = (1, 2, 3), ((1,), (2, 3), (4, 5, 6))
    thinking = Thinking(opening=(), end="gg", closing=(6, 6), gap=(), budget=4)
    fields = {"options": options, "thinking": thinking, "beam_search": beams, "choices": (0, 1)}
    core = hash_core(layout, asynchronous=overlap)
    _, result = run(core, greedy([2], 40), RequestState(greedy(prompt, 20, **fields), Dawdling()))
    assert result.choices
    for choice in result.choices.values():
        thought = choice.tokens[: choice.end.reasoning_tokens]
        wanted = [expected(layout, [*prompt, *thought], option) for option in options]
        assert thought
        assert list(choice.end.options) == pytest.approx(wanted, abs=1e-4)


def test_a_request_can_score_both_its_prompt_and_its_options():
    prompt, options = (1, 2, 3, 4) * 5, ((1,), (2, 3))
    [result] = run(hash_core(FULL, tokens=8), greedy(prompt, options=options, score_prompt=True))
    table = reference_logprobs(FULL, list(prompt))[range(len(prompt) - 1), prompt[1:]]
    assert [each.value for each in result.prompt_scores] == pytest.approx(table.tolist(), abs=1e-4)
    wanted = [expected(FULL, prompt, option) for option in options]
    assert list(result.choices[0].end.options) == pytest.approx(wanted, abs=1e-4)


def test_the_prompt_is_read_once():
    core = hash_core(FULL, sequences=16)
    run(core, greedy([1] * 100, 1, options=tuple((first, 2) for first in range(END))))
    assert sum(map(sum, core.model.passes)) == 100 + 2 * END


def expected_of_query(layout, prompt, query, option):
    start = [*prompt, *query.suffix]
    table = reference_logprobs(layout, [*start, *option])[len(start) - 1 :]
    size, after = len(option), table[-1].exp()
    longer = {each[size] for each in query.options if each[:size] == option != each}
    ending = after[list(query.ends)].sum() if query.ends else 1 - after[list(longer)].sum()
    return sum(float(table[at, token]) for at, token in enumerate(option)) + math.log(ending)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layout", [FULL, WINDOWED, HYBRID], ids=["full", "windowed", "hybrid"])
@pytest.mark.parametrize("seed", range(16))
def test_each_query_gets_the_scores_that_it_would_get_alone(layout, overlap, seed):
    random = Random(seed)

    def tokens(least, most):
        # So few tokens make sequences share their starts, and some be the start of others.
        return tuple(random.choices(range(3), k=random.randint(least, most)))

    def query():
        options = tuple(dict.fromkeys(tokens(0, 6) for _ in range(random.randint(1, 12))))
        suffix = tokens(0, random.choice([2, 30]))
        return Query(suffix, options, random.choice([(), (END,), (5, END)]))

    def request():
        return greedy(tokens(1, 50), 0, queries=tuple(query() for _ in range(random.randint(1, 9))))

    requests = [request() for _ in range(3)]
    core = hash_core(
        layout,
        random.choice([8, 300]) * len(layout.windows),
        asynchronous=overlap,
        slots=random.choice([2, 24]),
        tokens=random.choice([8, 256]),
        sequences=random.choice([1, 3, 8]),
        cache_prefixes=random.random() < 0.7,
    )
    *results, stream = run(core, *requests, greedy([4] * 20, 30))
    assert stream.error is None
    for asked, result in zip(requests, results, strict=True):
        pairs = [(query, option) for query in asked.queries for option in query.options]
        wanted = [expected_of_query(layout, asked.prompt, *pair) for pair in pairs]
        assert list(result.choices[0].end.options) == pytest.approx(wanted, abs=1e-3)


def test_no_token_of_a_wide_tree_is_computed_twice_even_with_no_prefix_cache():
    options = tuple((first, second, 1) for first in range(END) for second in range(END))
    queries = tuple(Query((6, 6, a, b, 6), options) for a in range(4) for b in range(5))
    core = hash_core(FULL, sequences=16, cache_prefixes=False)
    run(core, greedy([1] * 100, 0, queries=queries))
    suffixes, each_tree = 2 + 4 + 20 * 2, END + END * END
    assert sum(map(sum, core.model.passes)) == 100 + suffixes + 20 * each_tree


def test_questions_with_answers_of_one_token_share_one_pass():
    queries = tuple(Query((first, 2, 3), ((4,), (5,))) for first in range(END))
    core = hash_core(FULL, sequences=16)
    run(core, greedy([1] * 100, 0, queries=queries))
    assert list(map(sum, core.model.passes)) == [100, 3 * END]


def test_a_prompt_that_arrives_during_long_queries_does_not_wait_for_them():
    queries = tuple(Query((a, b, *[1] * 200), ((4,), (5,))) for a in range(7) for b in range(7))
    core = hash_core(FULL, sequences=16, tokens=64)
    core.add(RequestState(greedy([1] * 10, 0, queries=queries, id="queries")))
    for _ in range(5):
        core.step()
    core.add(late := RequestState(greedy([2] * 150, 2, id="late")))
    ended = [each for _ in range(12) for each, event in core.step() if isinstance(event, Finished)]
    assert ended == [late]
