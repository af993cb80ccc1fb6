"""Real `endstop serve` processes for tests."""

import atexit
import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.conftest import SMOL
from tests.forking import Forked
from tests.models import tiny_smol

START_SECONDS = 240
COLD = ("-m", "endstop")


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen | Forked
    log: Path

    @property
    def pid(self):
        return self.process.pid

    @functools.cached_property
    def url(self):
        """The address, without /v1. The server prints it once it is ready."""
        deadline = time.monotonic() + START_SECONDS
        while not (ready := re.search(r"Ready at (https?://\S+)/v1", self.output())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server didn't start:\n{self.output()}")
            time.sleep(0.05)
        return ready[1]

    def output(self):
        return self.log.read_text(errors="replace")


def environment(extra=None):
    """This process's variables, less any that would change a setting."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("ENDSTOP_")}
    return kept | (extra or {})


def _can_fork(arguments, env):
    """Libraries read variables as they are imported, and Ray and the JSON log set some first."""
    early = any(word.startswith(("--ray", "--log-format")) for word in arguments)
    return not early and all(name.startswith("ENDSTOP_") for name in env or {})


@contextlib.contextmanager
def launch(*args, env=None, program=None, command="serve"):
    """Start `endstop serve ARGS` on a free loopback port, without waiting for it.

    It is forked with its imports done, where that changes nothing. `program` gives the arguments
    of a new interpreter instead: pass `COLD` to test the imports or the interpreter's exit.
    """
    arguments = [command, *map(str, args), "--port", "0"]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        if not program and _can_fork(arguments, env):
            process = Forked(arguments, environment(env), log.name)
        else:
            process = subprocess.Popen(
                [sys.executable, *(program or COLD), *arguments],
                env=environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
            process.wait()


@contextlib.contextmanager
def serve(*args, **options):
    """Run `endstop serve ARGS`, which name the model too, and wait until it is ready."""
    with launch(*args, **options) as server:
        assert server.url
        yield server


def _shared(model):
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(serve(model, "--cpu-threads", 1))


@functools.cache
def smol_server():
    """One server of the 135M model, for every test that needs a real model and no special flags."""
    return _shared(SMOL)


@functools.cache
def tiny_server():
    """The same with tiny random weights, on which a token costs a small fraction as much."""
    return _shared(tiny_smol())
