"""Whole models in bfloat16, through the engine and its graphs, against transformers.

The reference is transformers in float32. No fixed tolerance suits every depth and family, so our
error is held against that of transformers' own bfloat16 on the same tokens.
"""

import tempfile
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from endstop.contract.events import Delta, Finished, Logprob
from endstop.contract.request import Request, Sampling, Stops
from endstop.worker.loading import load
from endstop.worker.options import WorkerOptions
from endstop.worker.step.core import EngineCore
from endstop.worker.step.request_table import RequestState
from loadtest.gpu.processes import in_parallel, room_for
from loadtest.gpu.speed import checked_step
from loadtest.shapes import SHAPES, config_of, made_up_vocabulary, random_module

MODELS = ("qwen3-0.6b", "gemma-3-1b", "mixture-1b-a400m", "qwen3.5-0.8b")
"""Full attention, sliding windows, a mixture of experts and a hybrid."""
_PROMPTS = (3, 40, 300, 1500)
"""The longest prompt fills one of the largest graphs, and attention splits its context."""
_REPLY_TOKENS = 24
_ALTERNATIVES = 20
_MOST_MEDIAN_RATIO = 1.5
_MOST_WORST_RATIO = 3


class Errors(NamedTuple):
    """A position's error is the root mean square error of its likeliest logprobs."""

    median: float
    worst: float


class Comparison(NamedTuple):
    ours: Errors
    theirs: Errors
    summary: str

    @classmethod
    def of(
        cls, replies: list[list[Logprob]], exact: torch.Tensor, theirs: torch.Tensor, summary: str
    ) -> "Comparison":
        ours = torch.tensor([[value for _, value in at.top] for reply in replies for at in reply])
        return cls(_errors(ours, exact), _errors(theirs, exact), summary.partition(",")[0])

    def row(self) -> str:
        errors = [f"{each.median:.4f}, {each.worst:.4f}" for each in (self.ours, self.theirs)]
        return " | ".join((*errors, "agrees" if self.agrees else "WRONG", self.summary))

    @property
    def agrees(self) -> bool:
        return (
            self.ours.median <= _MOST_MEDIAN_RATIO * self.theirs.median
            and self.ours.worst <= _MOST_WORST_RATIO * self.theirs.worst
        )


def check_models() -> None:
    print("Errors in logprobs against transformers in float32, as the median and the worst:\n")
    print("| Model | Endstop | transformers in bfloat16 | Verdict | Served as |")
    print("| --- " * 5 + "|")
    configs, wrong = [config_of(**SHAPES[name]) for name in MODELS], []
    results = in_parallel(compare, configs, room_for(10 * 2**30, "cuda"))
    for name, result in zip(MODELS, results, strict=True):
        print(f"| {name} | {result.row()} |")
        wrong += [] if result.agrees else [name]
    if wrong:
        raise SystemExit(f"error: these models disagree with transformers: {', '.join(wrong)}")


def compare(config: Any, device: Any = "cuda") -> Comparison:
    torch.manual_seed(0)
    prompts = [Random(n).choices(range(config.vocab_size - 1), k=n) for n in _PROMPTS]
    with tempfile.TemporaryDirectory() as name:
        random_module(config, torch.bfloat16, device).save_pretrained(folder := Path(name))
        options = WorkerOptions(device, "bfloat16", 2048, kv_cache_memory_bytes=2**30)
        replies, summary = _generate(folder, config.vocab_size, options, prompts)
        exact, theirs = (
            _reference(folder, dtype, device, prompts, replies)
            for dtype in (torch.float32, torch.bfloat16)
        )
    return Comparison.of(replies, exact, theirs, summary)


def _generate(
    folder: Path, vocabulary: int, options: WorkerOptions, prompts: list[list[int]]
) -> tuple[list[list[Logprob]], str]:
    loaded = load(folder, made_up_vocabulary(vocabulary), options)
    jobs = [RequestState(sampled_request(prompt, seed)) for seed, prompt in enumerate(prompts)]
    for job in jobs:
        loaded.core.add(job)
    return finish(loaded.core, jobs), loaded.summary


def sampled_request(prompt: list[int], seed: int, *banned: int, **fields: Any) -> Request[Any]:
    """The reply is sampled, since a random model's greedy reply is one token over and over."""
    bias = tuple((token, -100.0) for token in banned)
    return Request(
        str(seed),
        tuple(prompt),
        _REPLY_TOKENS,
        sampling=Sampling(temperature=2, seed=seed, logit_bias=bias),
        stops=Stops(ignore_eos=True),
        logprobs=_ALTERNATIVES,
        **fields,
    )


def finish(core: EngineCore, jobs: list[RequestState]) -> list[list[Logprob]]:
    replies = {job: list[Logprob]() for job in jobs}
    while not core.idle:
        for job, event in checked_step(core):
            if isinstance(event, Delta | Finished):
                replies[job] += event.logprobs
    return list(replies.values())


@torch.inference_mode()
def _reference(
    folder: Path,
    dtype: torch.dtype,
    device: str,
    prompts: list[list[int]],
    replies: list[list[Logprob]],
) -> torch.Tensor:
    module: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    module.to(device)
    pairs = zip(prompts, replies, strict=True)
    return torch.cat([likeliest_logprobs(module, prompt, reply) for prompt, reply in pairs])


def likeliest_logprobs(
    module: Any, prompt: list[int], reply: list[Logprob], **inputs: torch.Tensor
) -> torch.Tensor:
    """[positions, alternatives]: transformers' logprobs of the tokens that we found likeliest."""
    tokens = torch.tensor([prompt + [each.token for each in reply[:-1]]], device=module.device)
    output = module(tokens, logits_to_keep=len(reply), use_cache=False, **inputs)
    likeliest = torch.tensor([[token for token, _ in each.top] for each in reply])
    logprobs: torch.Tensor = output.logits[0].float().log_softmax(1).cpu()
    return logprobs.gather(1, likeliest)


def _errors(got: torch.Tensor, exact: torch.Tensor) -> Errors:
    by_position = (got - exact).square().mean(1).sqrt()
    return Errors(float(by_position.median()), float(by_position.max()))
