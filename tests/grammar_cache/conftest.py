import pytest

from endstop.grammar_cache import cache
from endstop.grammar_cache.processes.pool import ForkServer


class SharedForkServer(ForkServer):
    def close(self):
        """It outlives each cache, whose pools still kill their own children."""


@pytest.fixture(scope="module")
def fork_servers():
    started = {}
    yield started
    for server in started.values():
        ForkServer.close(server)


@pytest.fixture
def shared_fork_server(fork_servers, monkeypatch):
    """Caches with the same compiler and vocabulary share a fork server, which is slow to start."""

    def fork_server(make_state):
        make_compiler, vocabulary = make_state.args
        key = make_compiler, vocabulary.fingerprint
        if key not in fork_servers:
            fork_servers[key] = SharedForkServer(make_state)
        return fork_servers[key]

    monkeypatch.setattr(cache, "ForkServer", fork_server)
