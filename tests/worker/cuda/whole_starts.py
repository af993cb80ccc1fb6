"""Starts published models and serves requests, through Triton's compiler and launcher, with no GPU.

    TRITON_INTERPRET=0 python -m tests.worker.cuda.whole_starts 80,90 [MODEL ...]

The numbers are compute capabilities. It prints a line of JSON for each start. The stand-ins are
the card under torch (card.py) and the driver's library under Triton (libcuda.c).
"""

import json
import logging
import sys
import tempfile
from dataclasses import replace
from functools import cache
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
import torch
import triton
from safetensors.torch import save_file

from endstop.contract.constraint import Constraint, Regex
from endstop.contract.request import Sampling
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.images.families import VISION_FAMILIES
from endstop.worker import loading
from endstop.worker.cuda.kernels import (
    attention,
    delta_chunks,
    delta_net,
    elementwise,
    products,
    routing,
    sampling,
)
from endstop.worker.cuda.matmul.products import _TILES
from endstop.worker.options import WorkerOptions
from endstop.worker.step.request_table import RequestState
from endstop.worker.vision_setup import TextOnly
from endstop.worker.weights.rounding import ROUNDINGS, round_int4
from loadtest.gpu.products import random_blocks
from loadtest.shapes import made_up_vocabulary
from tests.worker.cuda import machine_code
from tests.worker.cuda.card import H100, Card
from tests.worker.cuda.driver import install_driver
from tests.worker.cuda.scaled_mm import act_as_hopper
from tests.worker.engines import greedy, run
from tests.worker.model.images import image_inputs
from tests.worker.model.outlines import PUBLISHED, published_config, published_weights

# The first four have every kernel and the widest heads. The others add sinks and more formats.
STARTS = ("dense", "packed", "gemma-4-26b-a4b", "qwen3.6-27b")
OTHER_KINDS = ("gpt-oss-20b", "qwen3.5-122b-a10b-fp8", "gguf")
KERNELS = [
    each
    for module in (attention, delta_chunks, delta_net, elementwise, products, routing, sampling)
    for each in vars(module).values()
    if isinstance(each, triton.JITFunction)
]
VOCABULARY = made_up_vocabulary(151_669)
_FP8_CACHES = ("qwen3.5-122b-a10b-fp8", "packed")
_EXPERTS = 64
_PROMPTS = (1, 20, 33, 70, 130, 257, 513, 700, 1100, 2100, 4500)


def shallow(name, folder):
    """Saves a published config and its outline with two layers, of both kinds if it has two."""
    fields = (outline := json.loads(PUBLISHED[name].read_bytes()))["config"]
    text, full = fields.get("text_config") or fields, published_config(name).get_text_config()
    kinds = list(getattr(full, "layer_types", None) or [""])
    if len(set(kinds)) > 1:
        text["layer_types"] = [*dict.fromkeys(kinds)]
    elif "layer_types" in text:
        text["layer_types"] = kinds[:2]
    text["num_hidden_layers"] = 2
    (folder / "config.json").write_text(json.dumps(fields))
    (folder / "outline.json").write_text(json.dumps(outline))
    return folder / "outline.json"


def save_adapter(folder, width):
    folder.mkdir()
    (folder / "adapter_config.json").write_text("{}")
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    halves = {name.format("A"): torch.ones(8, width), name.format("B"): torch.ones(width, 8)}
    save_file(halves, folder / "adapter_model.safetensors")
    return folder


def start(name, folder, patch):
    # With more tokens than the default, some passes have no graph.
    options = {"load_format": "dummy", "max_num_batched_tokens": 4096}
    options["kv_cache_dtype"] = "fp8" if name in _FP8_CACHES else "auto"
    if name == "dense":
        shallow("qwen3-8b", folder)
        options["adapters"] = (("tuned", save_adapter(folder / "tuned", 4096)),)
    elif name == "packed":
        shallow("qwen3-8b", folder)
        options["quantization"] = "int4"
        patch.setitem(ROUNDINGS, "int4", ROUNDINGS["int4"]._replace(layers=round_with_an_order))
    elif name == "gguf":
        shallow("qwen3-8b", folder)
        options["quantization"] = "int4"
        patch.setitem(ROUNDINGS, "int4", ROUNDINGS["int4"]._replace(layers=as_gguf_blocks))
        # Each tile of each type is slow to compile, so one tile serves any number of rows.
        patch.setattr("endstop.worker.cuda.matmul.products._TILES", _TILES[1:3])
    else:
        if name.endswith("fp8"):
            act_as_hopper(patch)
        patch.setitem(PUBLISHED, name, shallow(name, folder))
        # These have the checkpoint's own tensors, which may be quantised.
        patch.setattr(loading, "open_weights", lambda *_: published_weights(name, _EXPERTS)[0])
        if (config := published_config(name)).model_type in VISION_FAMILIES:
            # No tower is read, but the text model has what images need.
            patch.setattr(TextOnly, "read", lambda _: image_inputs(config))
    return loading.load(folder, VOCABULARY, WorkerOptions(**options))


def round_with_an_order(weight):
    """As in an act-order checkpoint, whose own order would read as zeros on this card."""
    order = torch.arange(weight.shape[1], dtype=torch.int32, device=weight.device)
    return replace(round_int4(weight), order=order)


def as_gguf_blocks(weight):
    """These three types take every branch of the decoding."""
    outputs, inputs = weight.shape
    kind = "Q8_0" if outputs == inputs else "Q5_K" if outputs > inputs else "Q6_K"
    return random_blocks(kind, outputs, inputs, weight.device)


@cache
def plan_and_grammar():
    compiler = Compiler(VOCABULARY)
    plan = compiler.plans(Constraint(Regex(r"[^x]+x")))[0]
    return plan, compiler.load(plan, compiler.compile(plan))


def serve(loaded):
    """Passes of every range of sizes, with each way of choosing a token."""
    core, (plan, grammar) = loaded.core, plan_and_grammar()
    options = Sampling(top_p=0.9, top_k=50, repetition_penalty=1.2, logit_bias=((5, 1.0),))
    lengths = [n for n in _PROMPTS if n + 12 < loaded.max_model_len]
    batches = [[greedy([n % 256] * n, 2)] for n in lengths]
    batches += [[greedy([1], 3, sampling=options, choices=tuple(range(n)))] for n in (17, 65, 200)]
    batches.append([greedy([4] * 300, 3, choices=tuple(range(40)))])  # a shared prefix
    batches.append(
        [
            RequestState(greedy([0] * 9, 12, plan=plan), grammar),
            greedy([2] * lengths[-2], 1, score_prompt=True),
            greedy([3] * 9, 3, adapter=[*core.adapters][-1]),
        ]
    )
    for batch in batches:
        for result in run(core, *batch):
            assert result.error is None, result.error


def describe(kernel):
    # Disassembling is slow, and every card runs much the same code but for Hopper's `wgmma`.
    is_read = kernel.metadata.target.arch == 90 and "tt.dot" in kernel.asm["ttir"]
    code = machine_code.disassemble(kernel.asm["cubin"]) if is_read else ()
    loop = machine_code.longest_loop(code) if code else []
    return {
        "name": kernel.name,
        "capability": kernel.metadata.target.arch,
        "constants": {kernel.src.fn.arg_names[i]: v for (i,), v in kernel.src.constants.items()},
        "fp8_pages": kernel.src.signature.get("pages") == "*i8",
        "converts_fp8": "e4m3x2" in kernel.asm["ptx"],
        "shared_memory": kernel.metadata.shared,
        "hazards": len(machine_code.wgmma_hazards(code)),
        "loop": {name: loop.count(name) for name in ("BAR", "STS", "HMMA", "HGMMA")},
    }


def report(name, launches):
    compiled, late, warnings = [], [], BufferingHandler(100)
    logging.getLogger("endstop").handlers = [warnings]
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        card, loaded = Card(patch, H100), None

        def note(key, fn, compile, **_):
            compiled.append(fn.jit_function.device_caches[compile["device"]][0][key])
            if loaded or card.capturing:
                late.append(fn.name)

        patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", note)
        # What an earlier start compiled mustn't hide a kernel that this one forgets to.
        for kernel in KERNELS:
            kernel.device_caches.clear()
        with card:
            loaded = start(name, Path(folder), patch)
            launches.value = 0
            serve(loaded)
    return {
        "start": name,
        "summary": loaded.summary,
        "warnings": [each.getMessage() for each in warnings.buffer],
        "launches": launches.value,
        "compiled_late": late,
        "kernels": [describe(each) for each in compiled],
    }


def main(capabilities, *names):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        launches = install_driver(patch, folder, [int(each) for each in capabilities.split(",")])
        for name in names or STARTS + OTHER_KINDS:
            print(json.dumps(report(name, launches)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
