"""Models that read images, through their towers and their graphs, against transformers.

The errors are judged as in `models.py`.
"""

import json
import tempfile
from dataclasses import replace
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from random import Random
from time import perf_counter, sleep
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from endstop.contract.events import Logprob
from endstop.contract.request import PromptImage, Request
from endstop.images.processor import ImageProcessor, open_processor
from endstop.worker.engine import LoadedModel
from endstop.worker.loading import load
from endstop.worker.options import WorkerOptions
from endstop.worker.step.image_queue import ImageQueue
from endstop.worker.step.request_table import RequestState
from loadtest.gpu import models
from loadtest.gpu.processes import in_parallel
from loadtest.shapes import SHAPES, config_of, made_up_vocabulary

# fmt: off
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-vl-2b": {  # M-RoPE and DeepStack
        "model_type": "qwen3_vl",
        "text_config": SHAPES["qwen3-0.6b"] | {
            "model_type": "qwen3_vl_text", "hidden_size": 2048, "intermediate_size": 6144,
        },
        "vision_config": {
            "depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16,
            "out_hidden_size": 2048, "deepstack_visual_indexes": [5, 11, 17],
        },
        "pixels": {"patch_size": 16, "size": {"shortest_edge": 2**12, "longest_edge": 2**21}},
    },
    "gemma-3-1b with SigLIP": {  # bidirectional attention, with the larger Gemmas' tower
        "model_type": "gemma3",
        "text_config": SHAPES["gemma-3-1b"],
        "vision_config": {
            "num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304,
            "num_attention_heads": 16, "image_size": 896, "patch_size": 14,
            "vision_use_head": False,
        },
        "pixels": {"size": {"height": 896, "width": 896}},
    },
}
# fmt: on
_PROMPTS = (((1024, 768),), ((320, 480), (640, 200)), ())
"""The sizes of each prompt's images. They run together, and the last is only text."""
_TEXT_TOKENS = 12


def check_images() -> None:
    width, height = _PROMPTS[0][0]
    print(f"Errors as in `models`, and the time to the first token of a {width}x{height} image:\n")
    print("| Model | Endstop | transformers in bfloat16 | Verdict | Served as | First token |")
    print("| --- " * 6 + "|")
    wrong, results = [], in_parallel(compare, list(MODELS.values()), 1)
    for name, (result, seconds) in zip(MODELS, results, strict=True):
        print(f"| {name} | {result.row()} | {seconds * 1000:,.0f} ms |")
        wrong += [] if result.agrees else [name]
    if wrong:
        raise SystemExit(f"error: these models disagree with transformers: {', '.join(wrong)}")


def compare(shape: dict[str, Any], device: Any = "cuda") -> tuple[models.Comparison, float]:
    """Also return the seconds from the file of a new image to the first token."""
    with tempfile.TemporaryDirectory() as name:
        processor = _save_model(shape, folder := Path(name), device)
        options = WorkerOptions(device, "bfloat16", 2048, kv_cache_memory_bytes=2**30)
        loaded = load(folder, made_up_vocabulary(processor.token_id + 2), options)
        requests = [_request(processor, sizes, seed) for seed, sizes in enumerate(_PROMPTS)]
        replies = _generate(loaded, requests)
        timed = replace(_request(processor, _PROMPTS[0], len(_PROMPTS)), max_tokens=1)
        started = perf_counter()
        _generate(loaded, [timed])
        seconds, summary = perf_counter() - started, loaded.summary
        del loaded
        exact, theirs = (
            _reference(folder, dtype, device, processor, requests, replies)
            for dtype in (torch.float32, torch.bfloat16)
        )
    return models.Comparison.of(replies, exact, theirs, summary), seconds


def _save_model(shape: dict[str, Any], folder: Path, device: str) -> ImageProcessor:
    config = config_of(**{key: value for key, value in shape.items() if key != "pixels"})
    config.image_token_id = config.text_config.vocab_size - 2
    torch.manual_seed(0)
    with torch.device(device):
        module = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for weight in module.requires_grad_(False).parameters():
        if weight.ndim > 1 and not weight.any():  # Gemma 3's projector starts as zeros.
            weight.normal_(0, 0.02)
    module.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(shape["pixels"]))
    processor = open_processor(folder, config, False, None)
    assert isinstance(processor, ImageProcessor)
    return processor


def _request(
    processor: ImageProcessor, sizes: tuple[tuple[int, int], ...], seed: int
) -> Request[Any]:
    words, pixels, images = Random(seed), np.random.default_rng(seed), []
    prompt = words.choices(range(processor.token_id), k=_TEXT_TOKENS)
    for width, height in sizes:
        noise = pixels.integers(256, size=(height, width, 3), dtype=np.uint8)
        Image.fromarray(noise).save(file := BytesIO(), "JPEG")
        data, start = file.getvalue(), len(prompt)
        prompt += [processor.token_id] * processor.spell(width, height).count(
            processor.family.token
        )
        images.append(PromptImage(data, sha256(data).digest(), start, len(prompt)))
        prompt += words.choices(range(processor.token_id), k=_TEXT_TOKENS)
    return models.sampled_request(prompt, seed, processor.token_id, images=tuple(images))


def _generate(loaded: LoadedModel, requests: list[Request[Any]]) -> list[list[Logprob]]:
    queue, jobs = loaded.images, list(map(RequestState, requests))
    assert isinstance(queue, ImageQueue), queue
    for job in jobs:
        (queue if job.request.images else loaded.core).add(job)
    left = sum(len(each.images) for each in requests)
    while left:
        if queue.encode_next(lambda: None):
            left -= 1
        else:
            sleep(0.001)  # Another thread is resizing the image.
    return models.finish(loaded.core, jobs)


@torch.inference_mode()
def _reference(
    folder: Path,
    dtype: torch.dtype,
    device: str,
    processor: ImageProcessor,
    requests: list[Request[Any]],
    replies: list[list[Logprob]],
) -> torch.Tensor:
    module: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    module.to(device)
    tables = []
    for request, reply in zip(requests, replies, strict=True):
        files, inputs = [processor.pixels(each.data) for each in request.images], {}
        for name in files[0] if files else ():
            if isinstance(files[0][name], np.ndarray) and name != "num_crops":
                tensor = torch.from_numpy(np.concatenate([each[name] for each in files]))
                inputs[name] = tensor.to(device, dtype if tensor.is_floating_point() else None)
        types = [token == processor.token_id for token in request.prompt] + [0] * (len(reply) - 1)
        name = "mm_token_type_ids" if processor.family.mrope else "token_type_ids"
        inputs[name] = torch.tensor([types], dtype=torch.int64, device=device)
        tables.append(models.likeliest_logprobs(module, list(request.prompt), reply, **inputs))
    return torch.cat(tables)
