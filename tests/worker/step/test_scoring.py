"""Every option's score, whatever the cache, the crowd and the overlap do to its fork."""

from random import Random

import pytest

from endstop.contract.request import BeamOptions, Thinking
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
