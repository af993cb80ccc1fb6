"""Where a token's time goes as one constrained reply grows: in the pass, or around it."""

import argparse
import json
from time import perf_counter
from typing import Any

from endstop.assembly import open_model
from endstop.config.settings import ServeSettings
from endstop.contract.constraint import Constraint, JsonSchema
from endstop.contract.request import Request, Sampling, Stops
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.worker.loading import load
from endstop.worker.options import WorkerOptions
from endstop.worker.step.request_table import RequestState

_ITEM = {"properties": {"id": {"type": "integer"}, "colour": {"enum": ["red", "green", "blue"]}}}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.studies.long_reply", description=__doc__
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args(argv)
    model = open_model(ServeSettings.read(model=args.model))
    model.checkpoint.fetch_weights()
    core = load(model.checkpoint.folder, model.vocabulary, WorkerOptions()).core
    schema = {"items": _ITEM | {"required": ["id", "colour"]}, "minItems": args.tokens // 10}
    compiler = Compiler(model.vocabulary)
    plan = compiler.plans(Constraint(JsonSchema(json.dumps(schema)), backend=args.backend))[0]
    request = Request(
        "long",
        tuple(model.tokenizer.encode("A long list in JSON:")),
        args.tokens,
        sampling=Sampling(seed=0),
        stops=Stops(("the end",)),
        plan=plan,
        close=True,
    )
    core.add(RequestState(request, compiler.load(plan, compiler.compile(plan))))

    forward, in_passes = core.model.forward, [0.0]

    def timed(batch: Any) -> Any:
        started = perf_counter()
        logits = forward(batch)
        in_passes[0] += perf_counter() - started
        return logits

    core.model.forward = timed  # type: ignore[method-assign]
    print(f"{plan.backend}\n\n| Up to token | In the pass, ms a token | Around it |")
    print("| --- " * 3 + "|")
    while not core.idle:
        first, started, in_passes[0] = core.stats.generation_tokens, perf_counter(), 0
        while not core.idle and core.stats.generation_tokens < first + args.tokens // 4:
            core.step()
        last, around = core.stats.generation_tokens, perf_counter() - started - in_passes[0]
        inside, outside = (1000 * each / (last - first) for each in (in_passes[0], around))
        print(f"| {last} | {inside:.2f} | {outside:.2f} |", flush=True)


if __name__ == "__main__":
    main()
