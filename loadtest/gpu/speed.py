"""The engine's speed on random weights of published models' shapes.

Sampling is Qwen3's default. Drafts are off, since random tokens can't be guessed.
"""

import gc
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any

import torch

from endstop.contract.constraint import Constraint, JsonSchema
from endstop.contract.errors import EndstopError
from endstop.contract.guide import Grammar
from endstop.contract.request import Request, Sampling, Stops
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.worker.engine import LoadedModel
from endstop.worker.loading import load
from endstop.worker.model.inspection import state_layout
from endstop.worker.options import WorkerOptions
from endstop.worker.schedule.pages import PAGE
from endstop.worker.step.core import EngineCore
from endstop.worker.step.request_table import Outcome, RequestState
from endstop.worker.weights.rounding import ROUNDINGS
from loadtest.gpu.fitting import SHORT, fitted_batch, fitted_config
from loadtest.gpu.processes import free_bytes, in_parallel, room_for
from loadtest.shapes import (
    QWEN_SAMPLING,
    SHAPES,
    STORED,
    active_bytes,
    config_of,
    made_up_vocabulary,
    random_module,
    save_random_checkpoint,
)

USUAL_RUNS = ("qwen3-8b:bfloat16", "llama-8b:awq", "qwen3-30b-a3b:int4", "qwen3.6-27b:int4")
"""Sixteen bits, a quantised checkpoint, a mixture of experts and a hybrid."""
OTHER_RUNS = ("llama-8b:bfloat16", "llama-8b:fp8", "gemma-3-27b:int4")
_BATCHES = (*([SHORT] * n for n in (1, 16, 64, 256)), [4000] * 16, [32_000] + [SHORT] * 63)
"""Each sequence's prompt length."""
_STEPS = 60
_REPLY_TOKENS = 1000
FIELDS = {
    "code": {"enum": ["red", "green"]},
    "count": {"type": "integer"},
    "ok": {"type": "boolean"},
}
# No reply gets to the end of this schema, and it has no free string in which one could stay.
ENDLESS_SCHEMA = {"items": {"properties": FIELDS, "required": list(FIELDS)}, "minItems": 40}


def timed(work: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    started = perf_counter()
    work()
    wait()
    return perf_counter() - started


def bandwidth(device: str) -> float:
    """Bytes read and written in a second of copying."""
    source = torch.ones(2**31 if device == "cuda" else 2**24, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * len(source) / min(timed(lambda: target.copy_(source), device) for _ in range(10))


def transformers_rate(module: Any, lengths: Sequence[int], steps: int, device: str) -> float:
    """The rate of transformers' `generate` on one batch, less the time of reading the prompts."""
    prompts = torch.randint(module.config.vocab_size, (len(lengths), max(lengths)), device=device)

    def seconds(tokens: int) -> float:
        fields = {"max_new_tokens": tokens, "min_new_tokens": tokens, **QWEN_SAMPLING}
        fields |= {"do_sample": True, "attention_mask": torch.ones_like(prompts)}
        return timed(lambda: module.generate(prompts, **fields), device)

    seconds(2)
    return len(lengths) * steps / (seconds(steps + 2) - seconds(2))


def checked_step(core: EngineCore) -> list[Outcome]:
    events = core.step()
    for _, event in events:
        if isinstance(event, EndstopError):
            raise SystemExit(f"error: a request failed: {event}")
    return events


def engine_rate(
    core: EngineCore,
    lengths: Sequence[int],
    steps: int,
    sampling: Sampling,
    grammar: Grammar | None,
) -> float:
    random, stops = Random(), Stops(ignore_eos=True)
    prompts = [tuple(random.choices(range(256), k=length)) for length in lengths]
    jobs = [
        RequestState(
            Request(str(index), prompt, _REPLY_TOKENS, sampling=sampling, stops=stops), grammar
        )
        for index, prompt in enumerate(prompts)
    ]
    for job in jobs:
        core.add(job)
    while min(job.choices[0].generated for job in jobs) < 4:
        checked_step(core)
    before, started = core.stats.generation_tokens, perf_counter()
    for _ in range(steps):
        checked_step(core)
    rate = (core.stats.generation_tokens - before) / (perf_counter() - started)
    for job in jobs:
        core.cancel(job)
    return rate


def state_bytes(config: Any, lengths: list[int]) -> int:
    """The keys and values that the sequences read in a step, and the state that they rewrite."""
    layout = state_layout(random_module(config, torch.bfloat16, "meta"))
    kv = (
        4 * s.kv_heads * s.head_size * min(n, s.window) for s in layout.kv.values() for n in lengths
    )
    return sum(kv) + 2 * layout.slot_bytes * len(lengths)


def load_random(config: Any, weights: str, device: Any, **options: Any) -> LoadedModel:
    with tempfile.TemporaryDirectory() as folder:
        if weights in STORED:
            save_random_checkpoint(config, Path(folder), weights)
        else:
            config.save_pretrained(folder)
            options |= {"load_format": "dummy"}
        rounding = weights if weights in ROUNDINGS else None
        chosen = WorkerOptions(device, "bfloat16", drafts=False, quantization=rounding, **options)
        return load(Path(folder), made_up_vocabulary(config.vocab_size), chosen)


def compile_runs() -> None:
    """Fill Triton's cache with each run's kernels, so that no run waits for them."""
    for run in in_parallel(compile_run, USUAL_RUNS, room_for(6 * 2**30, "cuda")):
        print(f"The kernels of {run} are compiled.")


def compile_run(run: str) -> str:
    """A few layers have all of a model's kernels, and a small vocabulary all but the sampler."""
    shape, weights = run.split(":")
    small: dict[str, Any] = {"num_hidden_layers": 4, "vocab_size": 1024}
    config = config_of(**SHAPES[shape] | small)
    load_random(config, weights, "cuda", enforce_eager=True, kv_cache_memory_bytes=2**29)
    return run


def measure_run(run: str) -> None:
    shape, weights = run.split(":")
    context = max(map(max, _BATCHES)) + _REPLY_TOKENS
    config = fitted_config(shape, weights, free_bytes("cuda"), max_position_embeddings=context)
    print(f"{shape} on {torch.cuda.get_device_name()}")
    benchmark(config, weights, _BATCHES, _STEPS, "cuda")


def benchmark(
    config: Any, weights: str, batches: Sequence[list[int]], steps: int, device: str, **options: Any
) -> None:
    """transformers runs only beside 16-bit weights and short prompts."""
    ours = measure_engine(config, weights, batches, steps, device, **options)
    if weights != "bfloat16":
        return
    gc.collect()
    module = random_module(config, torch.bfloat16, device)
    print("\n| Prompts | transformers | Endstop's ratio |\n" + "| --- " * 3 + "|")
    for lengths, rate in ours.items():
        if max(lengths) <= SHORT:
            theirs = transformers_rate(module, lengths, steps, device)
            print(f"| {_described(lengths)} | {theirs:,.0f} | {rate / theirs:.1f} |")


def measure_engine(
    config: Any, weights: str, batches: Sequence[list[int]], steps: int, device: str, **options: Any
) -> dict[tuple[int, ...], float]:
    """Prints a table, and gives the free rate of each batch, as it was fitted to the memory."""
    speed, most = bandwidth(device), max(map(len, batches))
    loaded = load_random(config, weights, device, max_num_seqs=most, **options)
    core, scheduler = loaded.core, loaded.core.scheduler
    compiler = Compiler(made_up_vocabulary(config.vocab_size))
    plan = compiler.plans(Constraint(JsonSchema(json.dumps(ENDLESS_SCHEMA))))[0]
    grammar = compiler.load(plan, compiler.compile(plan))

    def fits(lengths: list[int]) -> bool:
        """The first replies grow while the other prompts are read."""
        chunk, layout = scheduler.cache.max_tokens, core.model.state.layout
        growth = steps + 2 * PAGE + 2 * sum(lengths) // chunk
        pages = sum(layout.pages_needed(length + growth, chunk) for length in lengths)
        return len(lengths) <= scheduler.max_sequences and pages <= scheduler.cache.pool.size

    print(f"{loaded.summary}. Copies run at {speed / 1e9:,.0f} GB/s. Tokens a second:\n")
    print("| Prompts | Free | With a grammar | Bandwidth limit | Share of it |")
    print("| --- " * 5 + "|")
    rates = {}
    for lengths in dict.fromkeys(tuple(fitted_batch(each, fits)) for each in batches):
        rate_with = partial(engine_rate, core, lengths, steps, Sampling(**QWEN_SAMPLING))
        rates[lengths], masked = rate_with(None), rate_with(grammar)
        state = state_bytes(config, [length + steps // 2 for length in lengths])
        limit = len(lengths) * speed / (active_bytes(config, weights, len(lengths)) + state)
        cells = " | ".join(f"{rate:,.0f}" for rate in (rates[lengths], masked, limit))
        print(f"| {_described(lengths)} | {cells} | {rates[lengths] / limit:.0%} |")
    return rates


def _described(lengths: Sequence[int]) -> str:
    return " and ".join(f"{n} of {length:,} tokens" for length, n in Counter(lengths).items())
