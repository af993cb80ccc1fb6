"""Waiting on things that other processes do."""

import asyncio
import time

import psutil

PATIENCE_SECONDS = 30


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)
