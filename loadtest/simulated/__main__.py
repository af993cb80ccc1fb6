"""How busy the host keeps a SIMULATED device, at contexts of 1,000 tokens.

The scheduler, guides, drafts and gateway are real. For Qwen's own vocabulary of 151,643 tokens:

pip install --no-deps --target qwen qwen-agent
python -m loadtest.simulated qwen/qwen_agent/utils/qwen.tiktoken
"""

import argparse
import atexit
import gc
import json
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil

from endstop.assembly import open_model
from endstop.config.settings import ServeSettings
from endstop.contract.constraint import Constraint, JsonSchema
from endstop.contract.request import Request, Sampling, Stops
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.worker.loading import load
from endstop.worker.options import WorkerOptions
from endstop.worker.step.request_table import RequestState
from loadtest.harness.servers import serving
from loadtest.harness.streams import stream_together
from loadtest.harness.tokenizer import save_tokenizer
from loadtest.shapes import QWEN_SAMPLING, SHAPES, config_of
from loadtest.simulated.device import SPEEDS, SimulatedBackend
from loadtest.simulated.scripts import PROSE, SCHEMA, Scripts

_CONTEXT, _LONG_CONTEXT = 1000, 100_000
_PENALTIES: dict[str, Any] = {"repetition_penalty": 1.05, "presence_penalty": 1.5}


class Work(NamedTuple):
    grammar: bool
    penalties: bool = False


WORK = {
    "text": ("Free text", Work(False)),
    "grammar": ("A grammar", Work(True)),
    "penalties": ("Penalties", Work(False, True)),
    "both": ("A grammar and penalties", Work(True, True)),
}


class Steps(NamedTuple):
    tokens_per_second: float
    idle: float
    host_seconds: float
    """The step thread's CPU time for one step."""


class Bench:
    """The engine without a gateway, stepped by this thread."""

    def __init__(self, folder: Path, device: str, sequences: int) -> None:
        vocabulary = open_model(ServeSettings.read(model=str(folder))).vocabulary
        options = WorkerOptions(max_num_seqs=sequences, load_format="dummy")
        self._backend = SimulatedBackend(options, Scripts(folder), SPEEDS[device])
        with patch("endstop.worker.loading.choose_backend", return_value=self._backend):
            self._core = load(folder, vocabulary, options).core
        self._drafter = self._core.sampling.drafter
        compiler, self._tokens = Compiler(vocabulary), len(vocabulary) - 2
        plan = compiler.plans(Constraint(JsonSchema(json.dumps(SCHEMA))))[0]
        self._grammar = compiler.load(plan, compiler.compile(plan))
        self._random = Random(0)
        self._prefix = tuple(self._random.choices(range(self._tokens), k=_LONG_CONTEXT))
        gc.collect()
        gc.freeze()  # as a server does
        atexit.register(gc.unfreeze)

    def run(
        self, size: int, work: Work, steps: int, drafts: bool, longest: int = _CONTEXT
    ) -> Steps:
        core, clock = self._core, self._backend.clock
        core.sampling.drafter = self._drafter if drafts else None
        jobs = [self._job(work, _CONTEXT if index else longest) for index in range(size)]
        for job in jobs:
            core.add(job)
        while min(job.choices[0].generated for job in jobs) < 8:
            self._step(jobs)

        def totals() -> tuple[float, ...]:
            now = time.perf_counter()
            busy = clock.busy_seconds - max(clock.free_at - now, 0)
            return now, busy, time.thread_time(), core.stats.generation_tokens

        before = totals()
        for _ in range(steps):
            self._step(jobs)
        seconds, busy, host, tokens = (b - a for a, b in zip(before, totals(), strict=True))
        for job in jobs:
            core.cancel(job)
        return Steps(tokens / seconds, 1 - busy / seconds, host / steps)

    def _step(self, jobs: list[RequestState]) -> None:
        self._core.step()
        if len(self._core.scheduler.running) + len(self._core.scheduler.waiting) < len(jobs):
            raise SystemExit("error: a request failed or ended")

    def _job(self, work: Work, context: int) -> RequestState:
        """Prompts differ only at their ends, so that little time goes on reading them."""
        prompt = (*self._prefix[: context - 8], *self._random.choices(range(self._tokens), k=8))
        sampling = replace(Sampling(**QWEN_SAMPLING), **_PENALTIES if work.penalties else {})
        request = Request(str(prompt[-8:]), prompt, 4000, sampling=sampling, stream=True)
        request = replace(request, stops=Stops(ignore_eos=True), close=work.grammar)
        return RequestState(request, self._grammar if work.grammar else None)


def report_engine(folder: Path, device: str, args: argparse.Namespace) -> None:
    bench, rounds, steps = Bench(folder, device, max(args.sequences)), args.rounds, args.steps
    print("| Sequences | Work | Idle | Host, ms a step | Rate with drafts | Host with one 100k |")
    print("| --- " * 6 + "|")
    for size in args.sequences:
        for name, work in map(WORK.__getitem__, args.work):
            ways = ((False, _CONTEXT), (True, _CONTEXT), (False, _LONG_CONTEXT))
            runs = [[bench.run(size, work, steps, *way) for way in ways] for _ in range(rounds)]
            idle = median(plain.idle for plain, _, _ in runs)
            host = median(plain.host_seconds for plain, _, _ in runs)
            drafts = median(b.tokens_per_second / a.tokens_per_second for a, b, _ in runs)
            long = median(c.host_seconds / a.host_seconds for a, _, c in runs)
            cells = f"{idle:.1%} | {host * 1e3:.1f} | {drafts:.2f} | {long:.2f}"
            print(f"| {size} | {name} | {cells} |", flush=True)


def _chats(size: int, work: Work, tokens: int) -> list[dict[str, Any]]:
    fields = {"max_tokens": tokens, "ignore_eos": True, **QWEN_SAMPLING}
    fields |= _PENALTIES if work.penalties else {}
    fields |= {"structured_outputs": {"json": SCHEMA}} if work.grammar else {}
    prompts = (f"{PROSE[: 4 * _CONTEXT]} {index}" for index in range(size))
    return [fields | {"messages": [{"role": "user", "content": each}]} for each in prompts]


def _cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def report_http(folder: Path, device: str, args: argparse.Namespace) -> None:
    flags = ["--load-format=dummy", "--device=cpu", f"--max-num-seqs={max(args.sequences)}"]
    with (
        patch.dict(os.environ, SIMULATED_DEVICE=device),
        serving(str(folder), *flags, module="loadtest.simulated.server") as (url, pid),
    ):
        [engine] = (gateway := psutil.Process(pid)).children()
        clocks = [partial(_cpu_seconds, each) for each in (engine, gateway, psutil.Process())]
        print("| Streams | Work | Tokens/s | Of the device's rate (range) | Tokens a chunk", end="")
        print(" | Cores: engine, gateway, clients |\n" + "| --- " * 6 + "|")
        for size in args.sequences:
            for name, work in map(WORK.__getitem__, args.work):
                chats = _chats(size, work, 2 * args.steps)
                runs = sorted(stream_together(url, chats, clocks) for _ in range(args.rounds))
                most, middle = size / SPEEDS[device].pass_seconds(size), runs[len(runs) // 2]
                share, low, high = (r.tokens_per_second / most for r in (middle, runs[0], runs[-1]))
                cells = f"{middle.tokens_per_second:,.0f} | {share:.0%} ({low:.0%}-{high:.0%})"
                cores = ", ".join(f"{each:.2f}" for each in middle.cores)
                cells += f" | {middle.tokens_per_chunk:.2f} | {cores}"
                print(f"| {size} | {name} | {cells} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m loadtest.simulated",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("vocabulary", type=Path, help="a tiktoken file")
    parser.add_argument("--sequences", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--devices", nargs="+", choices=SPEEDS, default=list(SPEEDS))
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200, help="in each round")
    parser.add_argument(
        "--parts", nargs="+", choices=["engine", "http"], default=["engine", "http"]
    )
    args = parser.parse_args(argv)
    with TemporaryDirectory() as name:
        save_tokenizer(args.vocabulary, folder := Path(name))
        config_of(**SHAPES["qwen3-8b"], max_position_embeddings=2**17).save_pretrained(folder)
        for device in args.devices:
            at_64, at_256 = (f"{1e3 * each:g} ms" for each in SPEEDS[device])
            print(f"\nThe device is SIMULATED: {at_64} a pass of 64 tokens, and {at_256} of 256.\n")
            if "engine" in args.parts:
                report_engine(folder, device, args)
            if "http" in args.parts:
                report_http(folder, device, args)


if __name__ == "__main__":
    main()
