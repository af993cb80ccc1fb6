"""Start a server on a free loopback port, and stop it afterwards."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile

import httpx
import psutil


def wait_until_ready(url: str, server: subprocess.Popen[bytes], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with httpx.Client(base_url=url) as client:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get("v1/models").is_success:
                    return
            time.sleep(0.1)
    raise SystemExit(f"error: the server didn't answer at {url}")


@contextmanager
def serving(
    *arguments: str, module: str = "endstop", quiet: bool = True
) -> Iterator[tuple[str, int]]:
    """Run `python -m MODULE serve ARGUMENTS`, and give its URL and process id.

    A quiet server's log is shown only after a failure.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", module, "serve", *arguments, f"--port={port}"]
    with (
        TemporaryFile() as log,
        subprocess.Popen(
            command, stdout=log if quiet else None, stderr=subprocess.STDOUT
        ) as server,
    ):
        try:
            wait_until_ready(url := f"http://127.0.0.1:{port}", server, 600)
            yield url, server.pid
        except BaseException:
            log.seek(0)
            sys.stderr.buffer.writelines(log.readlines()[-20:])
            raise
        finally:
            server.terminate()


def resident_bytes(pid: int) -> int:
    """The resident memory of a process and all its descendants."""
    server, total = psutil.Process(pid), 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total
