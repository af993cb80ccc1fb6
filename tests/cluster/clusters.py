"""Real `endstop serve --ray` processes for tests."""

import contextlib
from importlib.util import find_spec

import pytest

from tests.servers import serve

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")


@contextlib.contextmanager
def serve_on_ray(*args, **options):
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    with serve(*args, "--ray", **options) as server:
        yield server
