"""The chunked delta rule at full size: against the recurrent one, repeated, and timed."""

import time
from typing import NamedTuple

import torch

from endstop.worker.cuda.delta_rule import TOLERANCE, RandomPass
from endstop.worker.schedule.layout import DeltaShape

_SHAPES = {
    "qwen3.5-0.8b": DeltaShape(16, 16, 128, 128, 4),
    "qwen3.6-27b": DeltaShape(16, 48, 128, 128, 4),
}
_PROMPTS = (64, 512, 2048, 8192)
_REPEATS = 100
_MOST_SPANS = 256


class Outcome(NamedTuple):
    error: float
    """The worst difference between the forms, as a share of the largest result."""
    differing: int
    """How many runs in chunks gave other bits than the first."""
    chunked_seconds: float
    recurrent_seconds: float

    @property
    def is_right(self) -> bool:
        return self.error <= TOLERANCE and not self.differing


def check_delta_rule() -> None:
    print(
        "| Layer | Prompt | Worst error | Repeats that differed | Chunked | Recurrent | Verdict |"
    )
    print("| --- " * 7 + "|")
    wrong = False
    for name, shape in _SHAPES.items():
        for prompt in _PROMPTS:
            found = compare_forms(shape, prompt, _REPEATS, torch.bfloat16, torch.device("cuda"))
            wrong |= not found.is_right
            times = f"{found.chunked_seconds * 1e3:.2f} ms | {found.recurrent_seconds * 1e3:.2f} ms"
            errors, verdict = f"{found.error:.2%} | {found.differing}", ("WRONG", "right")
            print(f"| {name} | {prompt:,} | {errors} | {times} | {verdict[found.is_right]} |")
    if wrong:
        raise SystemExit("error: the chunked delta rule is wrong")


@torch.inference_mode()
def compare_forms(
    shape: DeltaShape, prompt: int, repeats: int, dtype: torch.dtype, device: torch.device
) -> Outcome:
    random_pass = RandomPass(shape, prompt, _MOST_SPANS, dtype, device)
    error, (first, _) = random_pass.error(), random_pass.run(True)
    same = torch.stack([(random_pass.run(True)[0] == first).all() for _ in range(repeats)])
    differing = int((~same).sum())  # Each read of a value also waits for the card.

    def seconds(chunked: bool) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            out = random_pass.run(chunked)[0]
        float(out[0, 0])
        return (time.perf_counter() - start) / repeats

    return Outcome(error, differing, seconds(True), seconds(False))
