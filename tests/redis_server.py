"""A real redis-server on a free loopback port."""

import contextlib
import shutil
import subprocess

import psutil
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.processes import free_port, wait_until

PASSWORD = "s3cret-pass"


class RedisServer:
    def __init__(self, arguments):
        self.arguments = arguments
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        command = ["redis-server", *self.arguments, "--port", str(self.port), "--bind", "127.0.0.1"]
        command += ["--requirepass", PASSWORD]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._answers, 120)

    def stop(self):
        self.client.close()
        if self.process.poll() is None:
            # One that saves its data may have forked.
            for each in [self.process, *psutil.Process(self.process.pid).children()]:
                with contextlib.suppress(psutil.Error):
                    each.kill()
        self.process.wait()

    def entries(self):
        return self.client.keys("endstop:grammar:*")

    def _answers(self):
        """Not while it is reading what it had saved."""
        assert self.process.poll() is None
        with contextlib.suppress(redis.ConnectionError):
            return redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0)).ping()


@contextlib.contextmanager
def redis_server(*arguments):
    if shutil.which("redis-server") is None:
        pytest.skip("redis-server isn't installed")
    server = RedisServer(arguments or ("--save", ""))
    server.start()
    try:
        yield server
    finally:
        server.stop()
