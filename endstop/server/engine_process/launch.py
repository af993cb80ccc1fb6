"""Starts the engine's process: by a fork where that is safe, and otherwise as a new interpreter."""

import gc
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress

from endstop.server.engine_process import host
from endstop.server.engine_process.channel import encode


def can_fork(device: str) -> bool:
    """A fork shares the imports of torch and transformers, which saves seconds and memory.

    A forked process can't use CUDA if its parent has, as any imported library may have. On macOS,
    the system's own libraries aren't safe after a fork.
    """
    import torch

    return sys.platform == "linux" and (device == "cpu" or not torch.cuda.device_count())


def fork(
    job: host.EngineJob, calls: socket.socket, answers: socket.socket, unused: list[socket.socket]
) -> int:
    """Return the process id. The child closes its copies of the `unused` sockets."""
    # A garbage collection writes to every object, and the two processes would then share no page.
    gc.freeze()
    if pid := os.fork():
        return pid
    try:
        for each in unused:
            each.close()
        host.run(job, calls, answers)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def spawn(
    job: host.EngineJob, calls: socket.socket, answers: socket.socket, sender: socket.socket
) -> int:
    """Return the process id. `sender` is the other end of `calls`, and carries the job first."""
    for each in (calls, answers):
        each.set_inheritable(True)
    pid = os.posix_spawn(
        sys.executable,
        [sys.executable, "-P", "-m", host.__name__, str(calls.fileno()), str(answers.fileno())],
        os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        # Otherwise a Ctrl-C during its imports would print a traceback.
        setsigmask=(signal.SIGINT, signal.SIGTERM),
    )
    calls.close()
    with suppress(ConnectionError):  # The wait for the model reports how the process ended.
        sender.sendall(encode(job))
    return pid
