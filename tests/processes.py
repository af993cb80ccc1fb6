"""Waiting on things that other processes do."""

import asyncio
import socket
import time

import psutil

PATIENCE_SECONDS = 30


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=PATIENCE_SECONDS):
    """It asks less and less often, since asking takes CPU time from what it waits for."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(pause := min(1.5 * pause, 0.1))


async def until(condition):
    await asyncio.to_thread(wait_until, condition)
