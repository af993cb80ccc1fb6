"""A tiny checkpoint with random weights for each family that reads images.

Each has a tokenizer of single bytes, the family's real chat template and an image processor.
"""

import atexit
import json
import shutil
import tempfile
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.worker.engines import save_random_model
from tests.worker.model import families as text

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATES = Path(__file__).parents[1] / ".venv/data/trl/chat_templates"
VOCABULARY = 320
CONTEXT = 4096
IMAGE_TOKEN = 258
"""The placeholder's id in every family. The ids before it are those of `engines.BYTES`."""

_VIT = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {"depth": 3, "hidden_size": 32, "intermediate_size": 56, "num_heads": 2}
_QWEN_VIT |= {"out_hidden_size": 72, "num_position_embeddings": 16, "patch_size": 4}
_QWEN_PIXELS = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
_QWEN_PIXELS |= {"size": {"shortest_edge": 256, "longest_edge": 4096}}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_TOKENS += ["<|im_start|>", "<|im_end|>"]
_QWEN_IDS = {"vision_start_token_id": 259, "vision_end_token_id": 260, "video_token_id": 261}
_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
_SMOL_PIXELS = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
_GEMMA4_TOKENS = ["<|image|>", "<|image>", "<image|>", "<|turn>", "<turn|>", "<|channel>"]
_GEMMA4_TOKENS += ["<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
_GEMMA4_IDS = {"boi_token_id": 259, "eoi_token_id": 260, "audio_config": None}
_GEMMA4_PIXELS = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
_GEMMA4_VIT = _VIT | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
_GEMMA4_VIT |= {"position_embedding_size": 256}
_SEES_BOTH_WAYS = {"use_bidirectional_attention": "vision", "pad_token_id": 0}


def _text(name, **fields):
    config = text.TINY[name]().get_text_config().to_dict()
    return config | {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT} | fields


def _qwen(name, template, stacked=(), **fields):
    vision = _QWEN_VIT | ({"deepstack_visual_indexes": stacked} if stacked else {})
    return name, _text(name, **fields), vision, _QWEN_IDS, _QWEN_PIXELS, _QWEN_TOKENS, template


def _smol(kind):
    vision, fields = _VIT | {"image_size": 32}, {"scale_factor": 2, "tie_word_embeddings": False}
    fields |= {"pad_token_id": 0}
    return kind, _text("llama-biased"), vision, fields, _SMOL_PIXELS, _SMOL_TOKENS, "smolvlm"


def _gemma4(kind, decoder, vision):
    return kind, decoder, vision, _GEMMA4_IDS, _GEMMA4_PIXELS, _GEMMA4_TOKENS, "gemma4"


# Each function returns the model's type, its text and vision configs, the rest of its config, its
# processor's settings, its special tokens and the name of its chat template.
FAMILIES = {
    "idefics3": lambda: _smol("idefics3"),
    "smolvlm": lambda: _smol("smolvlm"),
    "qwen3_vl": lambda: _qwen("qwen3_vl", "qwen3_vl", [0, 1], num_hidden_layers=3),
    "qwen3_vl_moe": lambda: _qwen("qwen3_vl_moe", "qwen3_vl", [1]),
    "qwen3_5": lambda: _qwen("qwen3_5", "qwen3_5_nothink"),
    "qwen3_5_moe": lambda: _qwen("qwen3_5_moe", "qwen3_6"),
    "gemma3": lambda: (
        "gemma3",
        _text("gemma3"),
        _VIT | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 36, "boi_token_index": 259, "eoi_token_index": 260},
        {"size": {"height": 48, "width": 48}},
        [
            "<image_soft_token>",
            "<start_of_image>",
            "<end_of_image>",
            "<start_of_turn>",
            "<end_of_turn>",
        ],
        "gemma3",
    ),
    "gemma4-small": lambda: _gemma4(
        "gemma4",
        _text("gemma4-small", vocab_size_per_layer_input=VOCABULARY),
        _GEMMA4_VIT | {"use_clipped_linears": True},
    ),
    "gemma4-moe": lambda: _gemma4(
        "gemma4", _text("gemma4-moe", **_SEES_BOTH_WAYS), _GEMMA4_VIT | {"standardize": True}
    ),
    "gemma4_unified": lambda: _gemma4(
        "gemma4_unified",
        _text("gemma4_unified", **_SEES_BOTH_WAYS),
        {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}
        | {"mm_posemb_size": 128},
    ),
    "mistral3": lambda: (
        "mistral3",
        _text("mistral-small3"),
        _VIT | {"model_type": "pixtral", "image_size": 64, "head_dim": 16},
        {"tie_word_embeddings": False},
        {"size": {"longest_edge": 64}, "patch_size": 4},
        [
            "[IMG]",
            "[IMG_BREAK]",
            "[IMG_END]",
            "[INST]",
            "[/INST]",
            "[SYSTEM_PROMPT]",
            "[/SYSTEM_PROMPT]",
        ],
        "mistral_medium_3_5",
    ),
}


@cache
def tiny_vision_model(name, dtype=torch.float32):
    """Return the folder of a checkpoint that `endstop serve` can load."""
    kind, decoder, vision, fields, pixels, tokens, template = FAMILIES[name]()
    folder = Path(tempfile.mkdtemp(prefix="tiny-"))
    atexit.register(shutil.rmtree, folder)
    parts = {"text_config": decoder, "vision_config": dict(vision), "image_token_id": IMAGE_TOKEN}
    config = AutoConfig.for_model(kind, **parts, **fields)
    config.image_token_id = IMAGE_TOKEN
    save_random_model(folder, config, dtype)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    _byte_tokenizer(tokens, (TEMPLATES / f"{template}.jinja").read_text()).save_pretrained(folder)
    return folder


def _byte_tokenizer(special, template):
    tokenizer = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>", *special])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", bos_token="<s>", chat_template=template
    )


def noise(width=50, height=40, seed=0, format="PNG"):
    """Return the file of an image with random pixels."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := BytesIO(), format)
    return file.getvalue()
