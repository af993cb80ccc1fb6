"""How well a file of schemas is enforced, with no server or model.

Each line is `{"id": ..., "schema": ..., "tests": [{"valid": true, "data": ...}]}`.
"""

import argparse
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
from transformers import AutoTokenizer

from endstop.contract.constraint import Backend, Constraint, JsonSchema, Plan
from endstop.contract.errors import BadRequest
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.grammar_cache.decode.guides import Grammar
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from endstop.grammar_cache.validate.checking import find_violation
from loadtest import replay
from loadtest.instances import KeyRules

ROOMY = 1_000_000
_LISTED = "valid instances with no unlisted key"
_ORDERS = ("as they are", "with their optional keys last and in reverse")


class Survey:
    def __init__(self, model: str, budget: int) -> None:
        tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self._encode: Callable[[str], list[int]] = lambda text: tokenizer.encode(
            text, add_special_tokens=False
        )
        self._vocabulary = read_vocabulary(tokenizer, frozenset({tokenizer.eos_token_id}))
        self._compiler = Compiler(self._vocabulary)
        self._budget = budget
        self._choosers = {
            kind.__name__: kind(self._vocabulary) for kind in (replay.wandering, replay.stubborn)
        }
        self.counts: Counter[str] = Counter()
        self.writable: Counter[str] = Counter()
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.faults: dict[str, list[str]] = defaultdict(list)

    def add(self, case: dict[str, Any], backend: Backend) -> None:
        schema = json.dumps(case["schema"], separators=(",", ":"))
        constraint = Constraint(JsonSchema(schema), backend=backend)
        self.counts["schemas"] += 1
        try:
            plan, grammar = self._prepare(replace(constraint, disable_additional_properties=False))
            self.counts.update(["accepted", f"accepted on {plan.backend}"])
            if plan.loosened:
                self.faults["loosened"].append(f"{case['id']}: {', '.join(plan.loosened)}")
            self._instances(case, schema, grammar, plan)
            by_default = self._prepare(constraint)[1]
            self._completeness(case, by_default)
            if self._budget:
                self._simulate(case["id"], schema, by_default)
        except BadRequest as error:
            self.faults["refused"].append(f"{case['id']}: {error}")

    def _prepare(self, constraint: Constraint) -> tuple[Plan, Grammar]:
        start = time.thread_time()
        plan = self._compiler.plans(constraint)[0]
        compiled = self._compiler.compile(plan)
        middle = time.thread_time()
        grammar = self._compiler.load(plan, compiled)
        self.seconds[f"plan and compile, {plan.backend}"].append(middle - start)
        self.seconds[f"load, {plan.backend}"].append(time.thread_time() - middle)
        return plan, grammar

    def _instances(self, case: dict[str, Any], schema: str, grammar: Grammar, plan: Plan) -> None:
        wrong = defaultdict(list)
        for index, test in enumerate(case["tests"]):
            text = json.dumps(test["data"], ensure_ascii=False)
            steps = self.seconds[f"a token, {plan.backend}"]
            passes = replay.follow(grammar.guide(ROOMY), self._encode(text), steps)
            self.counts["valid instances" if test["valid"] else "invalid instances"] += 1
            if test["valid"] and not passes:
                wrong["reject a valid instance"].append(index)
            elif passes and not test["valid"]:
                if not find_violation(schema, text):
                    wrong["pass an invalid instance through grammar and check"].append(index)
                elif not plan.loosened:
                    wrong["claim to be exact, but need the check"].append(index)
        for fault, indices in wrong.items():
            self.faults[fault].append(f"{case['id']}: tests {indices}")

    def _completeness(self, case: dict[str, Any], grammar: Grammar) -> None:
        rules = KeyRules(case["schema"])
        for index, test in enumerate(case["tests"]):
            if not test["valid"] or rules.has_unlisted_key(test["data"]):
                continue
            self.counts[_LISTED] += 1
            values = test["data"], rules.optional_keys_last(test["data"])
            for order, value in zip(_ORDERS, values, strict=True):
                tokens = self._encode(json.dumps(value, ensure_ascii=False))
                if replay.follow(grammar.guide(ROOMY), tokens, []):
                    self.writable[order] += 1
                else:
                    fault = f"instances can't be written by default, {order}"
                    self.faults[fault].append(f"{case['id']}: test {index}")

    def _simulate(self, name: str, schema: str, grammar: Grammar) -> None:
        for kind, chooser in self._choosers.items():
            guide, choose = grammar.guide(self._budget), chooser(random.Random(name))
            reply = replay.generate(guide, self._vocabulary, choose, self._budget)
            violation = find_violation(schema, reply.text)
            if violation:
                cause = violation.keyword if reply.complete else "no document fits"
                self.faults[f"give no valid {kind} reply at the first draw"].append(
                    f"{name}: {cause}"
                )
            else:
                self.counts[f"valid {kind} replies"] += 1

    def report(self) -> str:
        lines = [f"{count:6} {name}" for name, count in self.counts.items()]
        for order, count in self.writable.items():
            share = count / self.counts[_LISTED]
            lines.append(f"{count:6} of the {_LISTED} ({share:.1%}) can be written, {order}")
        for name, seconds in sorted(self.seconds.items()):
            p50, p99, worst = np.percentile(seconds or [0], [50, 99, 100]) * 1000
            lines.append(f"{name}: p50 {p50:.3f} ms, p99 {p99:.3f} ms, max {worst:.3f} ms of CPU")
        for fault, cases in self.faults.items():
            lines += [f"{len(cases)} {fault}:", *(f"    {case}" for case in cases)]
        return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.schemas", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="auto", choices=["auto", *get_args(Backend)])
    parser.add_argument(
        "--max-tokens", type=int, default=256, help="of simulated replies; 0 for none"
    )
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth schema")
    args = parser.parse_args()
    survey = Survey(args.tokenizer, args.max_tokens)
    with args.file.open(encoding="utf-8-sig") as lines:
        for line in list(filter(str.strip, lines))[:: args.every]:
            survey.add(json.loads(line), args.backend)
    print(survey.report())


if __name__ == "__main__":
    main()
