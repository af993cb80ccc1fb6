"""A real redis-server on a free loopback port."""

import contextlib
import shutil
import socket
import subprocess

import pytest
import redis

from tests.processes import free_port, wait_until

PASSWORD = "s3cret-pass"


class RedisServer:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        command = ["redis-server", "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        command += ["--requirepass", PASSWORD]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._listening)

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def entries(self):
        return self.client.keys("endstop:grammar:*")

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextlib.contextmanager
def redis_server():
    if shutil.which("redis-server") is None:
        pytest.skip("redis-server isn't installed")
    server = RedisServer()
    server.start()
    try:
        yield server
    finally:
        server.stop()
