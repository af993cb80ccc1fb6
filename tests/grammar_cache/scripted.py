"""The real compiler, with plans that misbehave to order. Child processes import this too."""

import os
import signal
import time
from dataclasses import replace

from endstop.contract.constraint import Constraint, Literals
from endstop.contract.errors import BadRequest
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.compile.compiler import Compiler

BYTES = Vocabulary(
    tokens=(*(bytes([byte]) for byte in range(256)), b"</s>"),
    special=frozenset({256}),
    eos=frozenset({256}),
)


def scripted(*steps):
    """A constraint with one plan for each step: hang, slow, large, refuse, crash or ok."""
    return Constraint(Literals(("script", *steps)))


def step_of(plan):
    return plan.key.partition("#")[2]


class ScriptedCompiler(Compiler):
    def __init__(self, log, vocabulary):
        super().__init__(vocabulary)
        self._log = log

    def plans(self, constraint):
        plans = super().plans(constraint)
        if getattr(constraint.shape, "options", ())[:1] != ("script",):
            return plans
        steps = constraint.shape.options[1:]
        return [replace(plans[0], key=f"{plans[0].key}#{step}") for step in steps]

    def compile(self, plan):
        step = step_of(plan)
        if step:
            with open(self._log, "a") as log:
                print(step, os.getpid(), file=log)
        time.sleep({"hang": 600, "slow": 1}.get(step, 0))
        if step == "refuse":
            raise BadRequest("Refused to order.", code="scripted")
        if step == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        return bytes(17 * 2**20) if step == "large" else super().compile(plan)
