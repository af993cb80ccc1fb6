import gc
import os
from pathlib import Path

# This shortens the spinning of torch's idle threads, but only if it comes before torch.
import endstop.worker  # noqa: F401

# isort: split
import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported.
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
# Tests run two at a time, so a second thread would only wait for a core.
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"

# Folders with long files start first, so that two processes end together on the short ones.
LONGEST_FIRST = ("worker", "deploy", "api", "endstop", "clients", "gateway/upstream", "loadtest")


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would start the files with most tests first


def pytest_unconfigure():
    gc.unfreeze()  # Native libraries report what is still frozen at exit as leaks.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that last, and scanning them again and again is slow."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, one process runs the whole of a file, so that its fixtures start once."""
    if not hasattr(config, "workerinput"):
        return

    def rank(item):
        if item.get_closest_marker("xdist_group"):
            return -1
        inside = [item.path.is_relative_to(ROOT / "tests" / each) for each in LONGEST_FIRST]
        return [*inside, True].index(True)

    items.sort(key=rank)
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}/{item.path.stem}"))
