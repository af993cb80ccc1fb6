"""Published checkpoints on the meta device: their configs and tensor names, with no values.

Each file in published/ says where its config and its names come from.
"""

import json
import re
from pathlib import Path

import torch
from transformers import AutoConfig

from endstop.worker.model.configs.architectures import text_model_config
from endstop.worker.model.modules import ATTENTION
from endstop.worker.weights.files import plain_name
from endstop.worker.weights.formats import format_of
from endstop.worker.weights.reader import WeightReader, meta_model_of

PUBLISHED = {path.stem: path for path in sorted(Path(__file__).with_name("published").iterdir())}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def published_config(name, most_experts=None):
    fields = json.loads(PUBLISHED[name].read_bytes())["config"]
    text = fields.get("text_config") or fields
    for key in _EXPERT_COUNTS:
        if most_experts and text.get(key):
            text[key] = min(text[key], most_experts)
    return AutoConfig.for_model(**fields)


class MetaTensors(dict):
    """Only names that the checkpoint has are here. `read` is those that were asked for."""

    def __init__(self, name, outline, block):
        self.read = set()
        names = {plain_name(each) for each in json.loads(PUBLISHED[name].read_bytes())["tensors"]}

        def published(key):
            return re.sub(r"experts\.\d+", "experts.{e}", re.sub(r"(?<=layers\.)\d+", "{n}", key))

        for key, blank in outline.state_dict().items():
            for stored, tensor in _spellings(plain_name(key), blank.shape, block):
                scaled = f"{published(stored)}_scale_inv" in names
                if published(stored) in names:
                    self[stored] = tensor.to(torch.float8_e4m3fn) if scaled else tensor

    def __getitem__(self, name):
        self.read.add(name)
        return super().__getitem__(name)


def _spellings(name, shape, block):
    """Each way in which a checkpoint might hold one of transformers' tensors."""

    def blank(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    yield name, blank(*shape)
    if len(shape) == 2:
        yield f"{name}_scale_inv", blank(*(-(-side // block) for side in shape if block))
    if len(shape) == 3 and ".experts." in name:
        count, rows, columns = shape
        yield f"{name}_blocks", blank(count, columns, rows // 32, 16, dtype=torch.uint8)
        yield f"{name}_scales", blank(count, columns, rows // 32, dtype=torch.uint8)
        prefix, stack = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for key in (f"{prefix}.{index}.{part}.weight" for index in range(count) for part in parts):
            yield from _spellings(key, (rows // len(parts), columns), block)


def published_weights(name, most_experts=None):
    """A reader, and the tensors that it reads from."""
    config = published_config(name, most_experts)
    outline = meta_model_of(text_model_config(config), ATTENTION)
    block = (getattr(config, "quantization_config", {}).get("weight_block_size") or [0])[0]
    tensors = MetaTensors(name, outline, block)
    return WeightReader(outline, tensors, torch.bfloat16, format_of(config, None)), tensors
