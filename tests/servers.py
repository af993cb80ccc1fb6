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

START_SECONDS = 240


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    log: Path

    @property
    def pid(self):
        return self.process.pid

    @functools.cached_property
    def url(self):
        """The address, without /v1. The server prints it once it is ready."""
        deadline = time.monotonic() + START_SECONDS
        while not (ready := re.search(r"Ready at (http://\S+)/v1", self.output())):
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


@contextlib.contextmanager
def launch(*args, env=None, program=("-m", "endstop"), command="serve"):
    """Start `endstop serve ARGS` on a free loopback port, without waiting for it."""
    command = [sys.executable, *program, command, *map(str, args), "--port", "0"]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            command, env=environment(env), stdin=subprocess.DEVNULL, stdout=log, stderr=log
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


@functools.cache
def smol_server():
    """One server of the 135M model, for every test that needs no special flags."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(serve(SMOL, "--cpu-threads", 1))
