"""Checkpoints written by compressed-tensors and by transformers, and their own logprobs."""

import json
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
)

from tests.worker.engines import BYTES, core_for, greedy, run

SETTINGS = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}
DECOMPRESSED = "decompressed"
LAYERS = ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")


def our_logprobs(folder, tokens, vocabulary=BYTES, **options):
    core = core_for(folder, vocabulary, **{"dtype": "float32", "max_model_len": 128} | options)
    (result,) = run(core, greedy(tokens, 0, score_prompt=True))
    assert result.error is None
    return torch.tensor([entry.value for entry in result.prompt_scores])


def their_logprobs(folder, tokens):
    """By transformers, which dequantises as it loads, so activations aren't rounded."""
    options = {"dtype": torch.float32}
    if fields := json.loads((folder / "config.json").read_text()).get("quantization_config"):
        settings = SETTINGS.get(fields["quant_method"], CompressedTensorsConfig)
        options["quantization_config"] = settings(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(folder, **options).float()
    with torch.no_grad():
        table = model(torch.tensor([tokens])).logits[0].log_softmax(1)
    return table[range(len(tokens) - 1), tokens[1:]]


def compress_layers(model, groups, ignore=()):
    """Round to the nearest level and compress in place. Gives what would write the config."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    named = {f"group_{index}": group for index, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=named, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            scale, zero = calculate_qparams(*_ranges(layer.weight, scheme.weights), scheme.weights)
            layer.weight_scale.data = scale.view_as(layer.weight_scale)
            layer.weight_zero_point.data = zero.view_as(layer.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def _ranges(weight, args):
    outputs, inputs = weight.shape
    tile = {
        "tensor": (outputs, inputs),
        "channel": (1, inputs),
        "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]
    signs = torch.stack((-weight, weight)).detach()
    low, high = torch.nn.functional.max_pool2d(signs, tile, ceil_mode=True)
    return -low, high


def save_compressed(source, folder, groups, ignore=("lm_head", "re:.*gate$")):
    """Each stored matrix becomes a module of its name, since transformers stacks the experts.

    What the library decompresses is in the folder `DECOMPRESSED` inside.
    """
    tensors, tree = load_file(source / "model.safetensors"), torch.nn.Module()
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        weight, parent = tensors.pop(name).float(), tree
        *path, leaf, _ = name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        if leaf == "embed_tokens":
            layer = torch.nn.Embedding.from_pretrained(weight)
        else:
            layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
            layer.weight = torch.nn.Parameter(weight)
        parent.add_module(leaf, layer)
    compressor = compress_layers(tree, groups, ignore)
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    compressor.update_config(folder)
    save_file(tensors | tree.state_dict(), folder / "model.safetensors", {"format": "pt"})
    compressor.decompress_model(tree)
    plain = {name: each for name, each in tree.state_dict().items() if name.endswith(".weight")}
    save_with_config(source, folder / DECOMPRESSED, tensors | plain, None)
    return folder


def round_to_fp8(name, weight, block, scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    return Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert({name: weight})


def save_fp8(source, folder, block, scale_fmt="float"):
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith(LAYERS)]:
        tensors |= round_to_fp8(name, tensors[name], block, scale_fmt)
    fields = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt).to_dict()
    return save_with_config(source, folder, tensors, fields)


def save_mxfp4(source, folder):
    """Random bits, since any are valid, and transformers writes this format only on a GPU."""
    torch.manual_seed(0)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    return save_with_config(source, folder, tensors, {"quant_method": "mxfp4"})


def save_with_config(source, folder, tensors, fields):
    config = json.loads((source / "config.json").read_text())
    config |= {"quantization_config": fields} if fields else {}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
