"""Refuses a checkpoint that lacks some of its model's tensors, before they are downloaded."""

from typing import Any

from endstop.checkpoint.hub import Checkpoint, GgufCheckpoint
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.worker.model.configs.architectures import text_model_config
from endstop.worker.weights.layouts import MISTRAL


def check_tensor_names(settings: ServeSettings, model: Checkpoint, config: Any) -> None:
    """Checks only weights that are still on the hub. The worker checks those on its disk."""
    if isinstance(model, GgufCheckpoint):
        _check_gguf(settings, model, config)
        return
    if not (found := model.tensors_to_fetch(settings.worker.load_format)):
        return

    import torch

    from endstop.worker.weights.files import Tensors, plain_name
    from endstop.worker.weights.formats import format_of
    from endstop.worker.weights.mistral import MistralTensors
    from endstop.worker.weights.reader import WeightReader, meta_model_of

    (layout, names), stored_format = found, format_of(config, settings.worker.quantization)
    outline = meta_model_of(text_model_config(config), "eager")
    tensors: Tensors = dict.fromkeys(map(plain_name, names), torch.empty(0))
    if layout is MISTRAL:
        tensors = MistralTensors(tensors, outline.config.head_dim, stored_format)
    WeightReader(outline, tensors, outline.dtype, stored_format).check_names()


def _check_gguf(settings: ServeSettings, model: GgufCheckpoint, config: Any) -> None:
    if (load_format := settings.worker.load_format) not in ("auto", "gguf", "dummy"):
        raise StartupError(f"{model.name} is GGUF, which --load-format {load_format} doesn't read.")
    if load_format == "dummy" or model.weight_files(load_format):
        return

    from endstop.worker.weights.formats import format_of
    from endstop.worker.weights.gguf.tensors import GgufTensors
    from endstop.worker.weights.reader import WeightReader, meta_model_of

    outline = meta_model_of(config, "eager")
    tensors = GgufTensors(model.header, outline, outline.device)
    WeightReader(outline, tensors, outline.dtype, format_of(config, None)).check_names()
