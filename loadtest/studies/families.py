"""One client's tokens a second on the CPU kernels, for a Gemma, a mixture and a hybrid.

Each has a published shape and random bfloat16 weights. It is compared with a Llama that reads as
many bytes for a token, and with transformers' `generate` in the quicker of float32 and bfloat16.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from endstop.contract.request import Sampling
from endstop.worker.loading import load
from endstop.worker.options import WorkerOptions
from loadtest.gpu.speed import engine_rate, timed
from loadtest.shapes import SHAPES, active_bytes, config_of, made_up_vocabulary, random_module

_SMALL = ["gemma-3-1b", "mixture-1b-a400m", "qwen3.5-0.8b"]


def llama_like(config: Any) -> Any:
    """The Llama has the same vocabulary, width and depth, and an MLP that makes up the bytes."""
    same = ("vocab_size", "hidden_size", "num_hidden_layers")
    heads = {"num_attention_heads": config.hidden_size // 64, "num_key_value_heads": 2}
    llama = partial(config_of, "llama", **{name: getattr(config, name) for name in same}, **heads)
    least, more = (active_bytes(llama(intermediate_size=size)) for size in (32, 64))
    return llama(intermediate_size=32 + 32 * round((active_bytes(config) - least) / (more - least)))


def endstop(config: Any, steps: int) -> Callable[[], float]:
    options = WorkerOptions("cpu", max_model_len=2048, drafts=False, load_format="dummy")
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        core = load(Path(folder), made_up_vocabulary(config.vocab_size), options).core
    return partial(engine_rate, core, [128], steps, Sampling(), None)


def transformers(config: Any, dtype: torch.dtype, steps: int) -> float:
    """The prompt is one token, which favours transformers."""
    module = random_module(config, dtype, "meta").to_empty(device="cpu")
    module.tie_weights()
    noise = torch.empty(2**20, dtype=dtype).uniform_(-0.03, 0.03)
    for tensor in (*module.parameters(), *module.buffers()):
        for part in tensor.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    lengths = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": True, "top_k": 0}
    generate = partial(module.generate, torch.tensor([[5]]), **lengths)
    return steps / min(timed(generate, "cpu") for _ in range(2))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m loadtest.studies.families", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=_SMALL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args(argv)
    print("| Shape | Active GB | Tokens/s | Over the Llama (range) | Over transformers |")
    print("| --- " * 5 + "|")
    for name in args.shapes:
        config = config_of(**SHAPES[name])
        peer = max(
            transformers(config, t, args.steps // 2) for t in (torch.float32, torch.bfloat16)
        )
        ours, llama = (endstop(each, args.steps) for each in (config, llama_like(config)))
        rounds = [(ours(), llama()) for _ in range(args.rounds)]
        del ours, llama
        rate, ratios = median(each for each, _ in rounds), [a / b for a, b in rounds]
        cells = (
            f"{name} | {active_bytes(config) / 1e9:.2f} | {rate:.1f}",
            f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) | {rate / peer:.1f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
