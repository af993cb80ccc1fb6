"""Throughput with random LoRA adapters mixed in one server, over that of its base model.

python -m loadtest.studies.adapters -- --quantization int4

It starts the server. Both sides get the same prompts and write the same number of tokens.
"""

import argparse
import json
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from endstop.checkpoint.hub import find_checkpoint
from endstop.checkpoint.pretrained import load_config
from endstop.worker.model.configs.architectures import text_model_config
from endstop.worker.weights.adapters import CONFIG_FILE, WEIGHTS_FILE
from endstop.worker.weights.reader import WeightReader, meta_model_of, shape_of
from loadtest.client import drive
from loadtest.harness.servers import serving
from loadtest.workloads import free_text


def save_random_adapters(model: str, folders: list[Path], rank: int) -> None:
    """Each adapter changes every linear layer but the head, too little to spoil the text."""
    config = text_model_config(load_config(find_checkpoint(model, None, False)))
    outline = meta_model_of(config, "eager")
    layers = WeightReader(outline, {}, outline.dtype).linear_layers()
    torch.manual_seed(0)
    for folder in folders:
        tensors = {}
        for name, layer in layers:
            if layer is not outline.get_output_embeddings():
                (outputs, inputs), key = shape_of(layer), f"base_model.model.{name}"
                tensors[f"{key}.lora_A.weight"] = torch.randn(rank, inputs) / inputs**0.5
                tensors[f"{key}.lora_B.weight"] = torch.randn(outputs, rank) * 0.01
        folder.mkdir()
        save_file(tensors, folder / WEIGHTS_FILE)
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
        (folder / CONFIG_FILE).write_text(json.dumps(settings))


def _row(url: str, adapters: list[str], clients: int, rounds: int, tokens: int) -> str:
    random, base, mixed = Random(clients), list[float](), list[float]()
    count = max(clients, len(adapters))
    for index in range(rounds):
        bodies = [free_text(random) | {"max_tokens": tokens} for _ in range(count)]
        for speeds, models in [(base, []), (mixed, adapters)][:: -1 if index % 2 else 1]:
            speeds.append(drive(url, bodies, clients, models=models).tokens_per_second)
    ratios = [ours / theirs for ours, theirs in zip(mixed, base, strict=True)]
    share = f"{median(ratios):.0%} ({min(ratios):.0%}-{max(ratios):.0%})"
    return f"| {clients} | {median(base):.1f} | {median(mixed):.1f} | {share} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.studies.adapters", description=__doc__
    )
    parser.add_argument("flags", nargs="*", help="for `endstop serve`, after --")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64, help="in each reply")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args(argv)
    names = [f"adapter-{number}" for number in range(args.adapters)]
    with TemporaryDirectory() as temporary:
        folders = [Path(temporary, name) for name in names]
        save_random_adapters(args.model, folders, args.rank)
        lora = ["--enable-lora", "--lora-modules", *(f"{each.name}={each}" for each in folders)]
        with serving(args.model, *args.flags, *lora) as (url, _):
            _row(url, names, len(names), rounds=1, tokens=2)  # a warm-up
            rows = [_row(url, names, each, args.rounds, args.tokens) for each in args.clients]
    print("| Clients | Base, tokens/s | Mixed, tokens/s | Share: median (range) |")
    print("| --- | --- | --- | --- |", *rows, sep="\n")


if __name__ == "__main__":
    main()
