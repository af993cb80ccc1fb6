"""A server with the default settings: that it starts and replies, and how fast it streams."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

import httpx
import jsonschema
import torch

from loadtest.gpu.fitting import fitted_config
from loadtest.gpu.processes import free_bytes, in_parallel
from loadtest.gpu.speed import ENDLESS_SCHEMA, FIELDS
from loadtest.harness.servers import serving
from loadtest.harness.streams import full_batch_rate
from loadtest.harness.tokenizer import save_tokenizer, write_tiktoken
from loadtest.shapes import QWEN_SAMPLING, made_up_vocabulary

_SHAPE = "qwen3-8b"
_SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
_REPEATS = 3
_STREAMS = (64, 256)
_STREAM_TOKENS = 400


def check_start() -> None:
    config, card = _fitted()
    print(f"{card}, with torch {version('torch')} and Triton {version('triton')}.")
    started = perf_counter()
    # The log says whether a failed check or capture made the server take a slower way.
    with random_server(config, "cuda", quiet=False) as url:
        print(f"{_SHAPE} started in {perf_counter() - started:.0f} s.")
        check_replies(url)


def check_replies(url: str) -> None:
    """The first request reads its prompt, and the others find it in the prefix cache."""
    body = {
        "messages": [{"role": "user", "content": "Describe the parcel. " * 20}],
        "structured_outputs": {"json": _SCHEMA},
        "max_tokens": 200,
        "seed": 1,
        "logprobs": True,
        **QWEN_SAMPLING,
    }
    choices = []
    for _ in range(_REPEATS):
        response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60)
        if response.is_error:
            raise SystemExit(f"error: the server answered {response.text}")
        choices += response.json()["choices"]
    jsonschema.validate(reply := json.loads(choices[0]["message"]["content"]), _SCHEMA)
    print(f"A constrained reply is valid: {json.dumps(reply)}")
    if choices != choices[:1] * _REPEATS:
        raise SystemExit("error: a seeded request gave other tokens or logprobs when repeated")
    print(f"With a seed, {_REPEATS} requests gave the same tokens and logprobs.")


def measure_streams() -> None:
    config, _ = _fitted()
    print(f"{_SHAPE} over HTTP, streamed. Tokens a second:\n")
    with random_server(config, "cuda") as url:
        # The server cuts its context to the pages that it has, and all streams must run at once.
        context = httpx.get(f"{url}/v1/models").json()["data"][0]["max_model_len"]
        held = context // (_STREAM_TOKENS + 64)
        print_stream_rates(url, sorted({min(size, held) for size in _STREAMS}))


def print_stream_rates(url: str, sizes: list[int]) -> None:
    fields = {"max_tokens": _STREAM_TOKENS, "ignore_eos": True, **QWEN_SAMPLING}
    constraint = {"structured_outputs": {"json": ENDLESS_SCHEMA, "on_length": "truncate"}}
    print("| Streams | Free | With a grammar |\n" + "| --- " * 3 + "|")
    for size in sizes:
        chats = [{"messages": [{"role": "user", "content": str(n)}]} for n in range(size)]
        free, masked = (
            full_batch_rate(url, [chat | fields | more for chat in chats])
            for more in ({}, constraint)
        )
        print(f"| {size} | {free:,.0f} | {masked:,.0f} |")


def _fitted() -> tuple[Any, str]:
    """Another process looks at the card, so that this one holds none of it beside the server."""
    [(card, free)] = in_parallel(_look_at, ["cuda"], 1)
    return fitted_config(_SHAPE, "bfloat16", free, max_position_embeddings=2**17), card


def _look_at(device: str) -> tuple[str, int]:
    return torch.cuda.get_device_name(), free_bytes(device)


@contextmanager
def random_server(config: Any, device: str, *flags: str, quiet: bool = True) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        config.save_pretrained(folder := Path(name))
        write_tiktoken(made_up_vocabulary(config.vocab_size).tokens[:-2], folder / "tokens")
        save_tokenizer(folder / "tokens", folder)
        flags = ("--load-format=dummy", f"--device={device}", *flags)
        with serving(name, *flags, quiet=quiet) as (url, _):
            yield url
