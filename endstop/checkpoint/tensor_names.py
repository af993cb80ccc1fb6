"""Refuses a checkpoint that lacks some of its model's tensors, before they are downloaded."""

from typing import Any

from endstop.checkpoint.hub import Checkpoint
from endstop.config.settings import ServeSettings
from endstop.worker.model.architectures import text_model_config
from endstop.worker.weights.layouts import MISTRAL


def check_tensor_names(settings: ServeSettings, model: Checkpoint, config: Any) -> None:
    """Checks only weights that are still on the hub. The worker checks those on its disk."""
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
