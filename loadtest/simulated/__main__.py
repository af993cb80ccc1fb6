"""How busy the host keeps a SIMULATED device, at contexts of 1,000 tokens.

The scheduler, guides, drafts and gateway are real. For Qwen's own vocabulary of 151,643 tokens:

pip install --no-deps --target qwen qwen-agent
python -m loadtest.simulated qwen/qwen_agent/utils/qwen.tiktoken
"""

import argparse
import atexit
import gc
import json
import time
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

from endstop.assembly import open_model
from endstop.config.settings import ServeSettings
from endstop.contract.constraint import Constraint, JsonSchema
from endstop.contract.request import Request, Sampling, Stops
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.worker.loading import load
from endstop.worker.options import WorkerOptions
from endstop.worker.step.request_table import RequestState
from loadtest.harness.servers import serving
from loadtest.harness.streams import full_batch_rate
from loadtest.harness.tokenizer import save_tokenizer
from loadtest.shapes import QWEN_SAMPLING, SHAPES, config_of
from loadtest.simulated.device import SimulatedBackend, pass_seconds
from loadtest.simulated.scripts import PROSE, SCHEMA, Scripts

_CONTEXT, _LONG_CONTEXT = 1000, 100_000
_PENALTIES: dict[str, Any] = {"repetition_penalty": 1.05, "presence_penalty": 1.5}


class Work(NamedTuple):
    grammar: bool
    penalties: bool = False


WORK = {
    "Free text": Work(False),
    "A grammar": Work(True),
    "Penalties": Work(False, True),
    "A grammar and penalties": Work(True, True),
}


class Steps(NamedTuple):
    tokens_per_second: float
    idle: float
    host_seconds: float
    """The step thread's CPU time for one step."""


class Bench:
    """The engine without a gateway, stepped by this thread."""

    def __init__(self, folder: Path, sequences: int) -> None:
        vocabulary = open_model(ServeSettings.read(model=str(folder))).vocabulary
        options = WorkerOptions(max_num_seqs=sequences, load_format="dummy")
        self._backend = SimulatedBackend(options, Scripts(folder))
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


def report_engine(folder: Path, sizes: list[int], rounds: int, steps: int) -> None:
    bench = Bench(folder, max(sizes))
    print("| Sequences | Work | Idle | Host, ms a step | Rate with drafts | Host with one 100k |")
    print("| --- " * 6 + "|")
    for size in sizes:
        for name, work in WORK.items():
            ways = ((False, _CONTEXT), (True, _CONTEXT), (False, _LONG_CONTEXT))
            runs = [[bench.run(size, work, steps, *way) for way in ways] for _ in range(rounds)]
            idle = median(plain.idle for plain, _, _ in runs)
            host = median(plain.host_seconds for plain, _, _ in runs)
            drafts = median(b.tokens_per_second / a.tokens_per_second for a, b, _ in runs)
            long = median(c.host_seconds / a.host_seconds for a, _, c in runs)
            cells = f"{idle:.1%} | {host * 1e3:.1f} | {drafts:.2f} | {long:.2f}"
            print(f"| {size} | {name} | {cells} |", flush=True)


def report_http(folder: Path, sizes: list[int], rounds: int, tokens: int) -> None:
    flags = ["--load-format=dummy", f"--max-num-seqs={max(sizes)}"]
    constraint = {"structured_outputs": {"json": SCHEMA}}
    with serving(str(folder), *flags, module="loadtest.simulated.server") as (url, _):
        print("| Streams | Work | Tokens/s | Of the device's rate (range) |\n" + "| --- " * 4 + "|")
        for size in sizes:
            for name, work in WORK.items():
                fields = {"max_tokens": tokens, "ignore_eos": True, **QWEN_SAMPLING}
                fields |= (_PENALTIES if work.penalties else {}) | (
                    constraint if work.grammar else {}
                )
                prompts = (f"{PROSE[: 4 * _CONTEXT]} {index}" for index in range(size))
                bodies = [fields | {"messages": [{"role": "user", "content": p}]} for p in prompts]
                rates = sorted(full_batch_rate(url, bodies) for _ in range(rounds))
                middle, low, high = (
                    rate * pass_seconds(size) / size
                    for rate in (median(rates), rates[0], rates[-1])
                )
                cells = f"{median(rates):,.0f} | {middle:.0%} ({low:.0%}-{high:.0%})"
                print(f"| {size} | {name} | {cells} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m loadtest.simulated",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("vocabulary", type=Path, help="a tiktoken file")
    parser.add_argument("--sequences", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200, help="in each round")
    parser.add_argument(
        "--parts", nargs="+", choices=["engine", "http"], default=["engine", "http"]
    )
    args = parser.parse_args(argv)
    print("The device is SIMULATED: a pass takes 10 ms for 64 tokens, and 20 ms for 256.\n")
    with TemporaryDirectory() as name:
        save_tokenizer(args.vocabulary, folder := Path(name))
        config_of(**SHAPES["qwen3-8b"], max_position_embeddings=2**17).save_pretrained(folder)
        if "engine" in args.parts:
            report_engine(folder, args.sequences, args.rounds, args.steps)
        if "http" in args.parts:
            report_http(folder, args.sequences, args.rounds, 2 * args.steps)


if __name__ == "__main__":
    main()
