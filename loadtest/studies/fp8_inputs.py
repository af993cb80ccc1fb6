"""What FP8 inputs cost in perplexity, by emulating a GPU's rounding in transformers on the CPU.

The weights of a 16-bit model are rounded to FP8 here, as an FP8 checkpoint's were.
"""

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.nn.functional import cross_entropy, max_pool2d
from transformers import AutoModelForCausalLM, AutoTokenizer

_PASSAGE_CHARACTERS = 1500  # as in `loadtest.quality`
_WHOLE_ROW = 2**20
_TILES = {"For each row": (1, _WHOLE_ROW), "For each block of 128 by 128": (128, 128)}


def rounded(x: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Round a matrix to FP8, with a scale for each tile."""
    (rows, columns), width = x.shape, min(width, x.shape[1])
    scales = max_pool2d(x.abs()[None], (height, width), ceil_mode=True)[0].clamp(1e-10) / 448
    scales = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def load(name: str, tile: tuple[int, int] | None, fp8_inputs: bool) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for layer in model.base_model.modules():
        if tile and isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data, *tile)
            if fp8_inputs:
                layer.register_forward_pre_hook(lambda _, x: rounded(x[0][0], 1, tile[1])[None])
                layer.register_forward_hook(lambda _, __, out: out.bfloat16().float())
    return model


def perplexity(model: Any, passages: list[torch.Tensor]) -> float:
    losses = [
        cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:], reduction="none")
        for tokens in passages
    ]
    return math.exp(torch.cat(losses).mean())


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.studies.fp8_inputs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=16)
    args = parser.parse_args(argv)
    texts = [text for _, text in sorted(topics.items()) if len(text) > _PASSAGE_CHARACTERS]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    passages = [
        torch.tensor([tokenizer.encode(text[:_PASSAGE_CHARACTERS])])
        for text in texts[: args.passages]
    ]
    print(f"With 16-bit weights: {perplexity(load(args.model, None, False), passages):.3f}")
    print("| Scales | FP8 weights | FP8 weights and inputs |\n| --- | --- | --- |")
    for name, tile in _TILES.items():
        scores = (perplexity(load(args.model, tile, each), passages) for each in (False, True))
        print(f"| {name} | {' | '.join(f'{score:.3f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
