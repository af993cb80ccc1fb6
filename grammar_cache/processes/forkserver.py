"""The fork server: `python -m endstop.grammar_cache.processes.forkserver`.

It does the imports and indexes the vocabulary once, so a killed child is replaced in milliseconds.
Its standard input is a socket to the parent. The parent sends a pickled factory for the state that
all jobs share, and then one socket descriptor for each child that it wants. That socket closes
however the parent dies, and the fork server then kills itself and every child.

Pickle is safe here: both ends are this program, on sockets that nothing else can reach.
"""

import contextlib
import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import traceback
import types
from typing import Any, NoReturn

from endstop.contract.errors import EndstopError

LENGTH = struct.Struct("!Q")
MAX_CHILD_BYTES = 4 * 1024**3
CHILD_STACK_BYTES = 8 * 1024**2


class _Stub:
    def __init__(self, *args: object, **kwargs: object) -> None:
        pass


def _import_xgrammar_alone() -> None:
    """Import xgrammar with stubs for torch and transformers, which compiling never uses.

    Without those two, this process is a quarter of the size, and starts in a fifth of the time.
    """
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None
    importlib.import_module("tvm_ffi")

    def attribute(name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Stub

    for name in ("torch", "transformers"):
        modules[name] = types.ModuleType(name)
        modules[name].__getattr__ = attribute
    importlib.import_module("xgrammar")


def _send(channel: socket.socket, message: object) -> None:
    """The length comes first, since the parent's event loop can't block in `pickle.load`."""
    body = pickle.dumps(message)
    channel.sendall(LENGTH.pack(len(body)) + body)


def _serve(state: object, channel: socket.socket) -> NoReturn:
    """A child's loop, which answers each job with its result or its `EndstopError`."""
    try:
        # Where the system refuses a limit, only the time limit bounds a child's memory.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_STACK, (CHILD_STACK_BYTES, CHILD_STACK_BYTES))
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_CHILD_BYTES, MAX_CHILD_BYTES))
        channel.setblocking(True)
        _send(channel, os.getpid())
        stream = channel.makefile("rb")
        while stream.peek(1):
            job, arguments = pickle.load(stream)
            try:
                _send(channel, job(state, *arguments))
            except EndstopError as error:
                _send(channel, error)
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc(limit=-20)
    finally:
        os._exit(0)


def main() -> None:
    control = socket.socket(fileno=os.dup(0))
    with control.makefile("rb") as stream:
        factory = pickle.load(stream)
    control.sendall(b"\0")
    _import_xgrammar_alone()
    state = pickle.loads(factory)()
    # Walking or validating one level of a schema takes many frames.
    sys.setrecursionlimit(10_000)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    with contextlib.suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as channel:
                if os.fork() == 0:
                    control.close()
                    os.close(0)
                    _serve(state, channel)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
