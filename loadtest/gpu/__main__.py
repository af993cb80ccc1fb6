"""Checks and speed on a GPU, in parts of under 8 minutes, with the most telling first.

The command needs no network, and fits its models and batches to the card that it finds.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from loadtest.gpu import attention, delta_rule, images, models, products, server, speed
from loadtest.gpu.processes import room_for, run_part

_PART_SECONDS = 450
_TESTS = ["tests/worker/cuda", "tests/worker/model", "tests/worker/weights"]
# The tests that are left out need downloaded weights, or replace the card with a stand-in.
_CHOSEN_TESTS = "cuda and not (real or test_launcher or test_launches or test_starting)"


def run_tests() -> None:
    command = [sys.executable, "-m", "pytest", "-q", *_TESTS, "-k", _CHOSEN_TESTS]
    command += ["-n", str(room_for(2**31, "cuda"))]
    raise SystemExit(subprocess.run(command, cwd=Path(__file__).parents[2]).returncode)


PARTS: dict[str, Callable[[], None]] = {
    "start": server.check_start,
    "models": models.check_models,
    "images": images.check_images,
    "products": products.check_products,
    "attention": attention.check_attention,
    "delta-rule": delta_rule.check_delta_rule,
    "compile": speed.compile_runs,
    **{run: partial(speed.measure_run, run) for run in speed.USUAL_RUNS},
    "http": server.measure_streams,
    "tests": run_tests,
}
OTHER_PARTS = {run: partial(speed.measure_run, run) for run in speed.OTHER_RUNS}


def main() -> None:
    every_part = PARTS | OTHER_PARTS
    parser = argparse.ArgumentParser(prog="python -m loadtest.gpu", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"by default {', '.join(PARTS)}. There are also {', '.join(OTHER_PARTS)}.",
    )
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in every_part]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(every_part)}.")
    if not torch.cuda.is_available():
        raise SystemExit("error: torch finds no CUDA device")
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    failed = [name for name in names if not run_part(name, every_part[name], _PART_SECONDS)]
    if failed:
        raise SystemExit(f"error: these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
