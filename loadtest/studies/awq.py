"""Memory and speed of a server on an AWQ checkpoint of Llama 3 8B's shape, with random weights.

It writes 5.7 GB to a temporary folder. The tokenizer is SmolLM2's, and the head is still whole.
"""

import argparse
import resource
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import torch

from endstop.config.settings import DEFAULT_MODEL
from loadtest.client import drive
from loadtest.gpu.speed import timed
from loadtest.harness.servers import serving
from loadtest.shapes import SHAPES, active_bytes, config_of, save_random_checkpoint
from loadtest.studies.footprint import memory_of
from loadtest.workloads import free_text

_POOL_BYTES = 2**27


def read_bandwidth() -> float:
    """Bytes a second, by the quicker of two of torch's ways to read a gigabyte."""
    matrix = torch.rand(2**16, 2**12)  # A virtual machine may keep one copy of equal pages.
    ways = (matrix.sum, lambda: matrix @ matrix[0])
    return matrix.nbytes / min(timed(way, "cpu") for way in ways for _ in range(10))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m loadtest.studies.awq", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    args = parser.parse_args(argv)
    config, random = config_of(**SHAPES["llama-8b"]), Random(0)
    flags = [f"--tokenizer={DEFAULT_MODEL}", f"--kv-cache-memory-bytes={_POOL_BYTES}"]
    with TemporaryDirectory() as folder:
        save_random_checkpoint(config, Path(folder), "awq")
        with serving(folder, *flags, "--max-model-len=256") as (url, pid):
            bodies = [free_text(random) | {"max_tokens": args.tokens}] * args.rounds
            replies, memory = drive(url, bodies, 1).replies, memory_of(pid)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    rate = median((each.tokens - 1) / (each.arrivals[-1] - each.arrivals[0]) for each in replies)
    speed, size = read_bandwidth(), active_bytes(config, "awq")
    print(f"{memory}. The largest peaked at {peak / 1e6:.0f} MB.")
    print(f"{rate:.2f} tokens a second after the first. A step reads {size / 1e9:.2f} GB,")
    print(f"and memory gives {speed / 1e9:.1f} GB/s, so the limit is {speed / size:.2f}.")


if __name__ == "__main__":
    main()
