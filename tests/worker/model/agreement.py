"""Runs prompts down every path through the engine, and compares each with plain transformers."""

import random
from itertools import cycle

import pytest
import torch
from transformers import AutoConfig

from endstop.contract.request import BeamOptions, Sampling
from tests.worker.engines import core_for, empty_cache, greedy, reference_class, run

PASS_TOKENS = 24
# Beams that are broken UTF-8 can have one text, and then count as one.
ASCII = Sampling(logit_bias=tuple((token, -100.0) for token in range(128, 258)))
PATHS = [
    pytest.param({"cpu_kernels": "on"}, id="kernels"),
    pytest.param({"cpu_kernels": "off"}, id="torch"),
    pytest.param(
        {"device": "cuda", "dtype": "float32"},
        id="cuda",
        marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    ),
]


def random_prompts(*lengths):
    generator = random.Random(0)
    return [[generator.randrange(256) for _ in range(length)] for length in lengths]


def reference_model(folder):
    kind = reference_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def reference_logprobs(reference, tokens):
    return reference(input_ids=torch.tensor([tokens])).logits[0].log_softmax(1)


class KnownDrafts:
    """Drafts of three tokens from the known replies, of which all, one, none or two are right."""

    def __init__(self, replies):
        self.proposer = self
        self.accepted = set()
        self._replies = replies
        self._right = cycle((3, 1, 0, 2))
        self._drafted = set()

    def propose(self, choices, tokens, room, reserve):
        drafts = {}
        for choice in choices:
            draft = self._replies[choice.request.prompt][choice.generated : -1][:3]
            if len(draft) == 3 and (tokens := tokens + 3) <= PASS_TOKENS and reserve(choice, 3):
                right = next(self._right)
                drafts[choice] = draft[:right] + [token ^ 1 for token in draft[right:]]
        self._drafted = set(drafts)
        return drafts

    def learn(self, choice, drawn):
        if choice in self._drafted:
            self.accepted.add(len(drawn) - 1)

    def forget(self, *_):
        pass

    earn = charge_stall = forget

    def is_worth_a_stall(self, tokens):
        return True


def check_agreement(folder, vocabulary, prompts, new_tokens, options, reference=None, error=3e-4):
    reference = reference or reference_model(folder)
    options = {"max_num_batched_tokens": PASS_TOKENS, "drafts": False} | options
    core = core_for(folder, vocabulary, **options)
    requests = [greedy(prompt, new_tokens) for prompt in prompts]
    layout = core.model.state.layout

    def fresh_pool(pages=128):
        empty_cache(core, pages)

    def together():
        return [result.choices[0] for result in run(core, *requests)]

    def close(values, expected):
        torch.testing.assert_close(torch.tensor(values), expected, atol=error, rtol=0)

    alone = []
    for request in requests:
        fresh_pool()
        alone.append(run(core, request)[0].choices[0])
    fresh_pool()
    mixed = together()
    # From here on, passes are launched ahead, as they are on a GPU.
    core._backend.asynchronous = True
    cached = together()
    for choice, prompt in zip(cached, prompts, strict=True):
        assert (len(prompt) - 1) // 16 * 16 <= choice.end.cached_tokens < len(prompt)

    replies = {tuple(prompt): choice.tokens for prompt, choice in zip(prompts, alone, strict=True)}
    core.sampling.drafter = drafter = KnownDrafts(replies)
    drafted = together()
    assert {0, 3} < drafter.accepted
    fresh_pool(layout.pages_needed(max(map(len, prompts)) + new_tokens, PASS_TOKENS))
    forked = run(core, *(greedy(prompt, new_tokens, choices=(0, 1, 2)) for prompt in prompts))
    assert core.scheduler.preemptions
    core.sampling.drafter = None

    for index, prompt in enumerate(prompts):
        tokens = alone[index].tokens
        table = reference_logprobs(reference, prompt + tokens)
        top = table[len(prompt) - 1 : -1, : len(vocabulary)].topk(3)
        assert tokens == top.indices[:, 0].tolist()
        assert len(forked[index].choices) == 3
        ways = (each[index] for each in (alone, mixed, cached, drafted))
        for choice in (*ways, *forked[index].choices.values()):
            assert choice.tokens == tokens
            values = [[entry.value, *(v for _, v in entry.top)] for entry in choice.logprobs]
            close(values, top.values[:, [0, 0, 1, 2]])

    # The last prompt is in the prefix cache, which must not stand in for its scores.
    fresh_pool()
    beams = {"choices": (0, 1, 2), "beam_search": BeamOptions(), "sampling": ASCII}
    [search] = run(core, greedy(prompt, 5, **beams))
    [scored] = run(core, greedy(prompt, 0, score_prompt=True))
    close([each.value for each in scored.prompt_scores], table[range(len(prompt) - 1), prompt[1:]])
    assert scored.choices[0].end.completion_tokens == 0

    assert len({tuple(beam.tokens) for beam in search.choices.values()}) == 3
    for beam in search.choices.values():
        rows = reference_logprobs(reference, prompt + beam.tokens)[len(prompt) - 1 :]
        close([each.value for each in beam.logprobs], rows[range(len(beam.tokens)), beam.tokens])
    return core
