"""The LoRA adapters that the settings name, from folders or the hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from endstop.checkpoint.hub import GgufCheckpoint, find_checkpoint
from endstop.config.lora_modules import LoraModule
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.worker.model.configs.architectures import text_model_config


def find_adapters(settings: ServeSettings) -> tuple[tuple[str, Path], ...]:
    """Fetches the adapters' weights, and returns each adapter's name and folder."""
    return tuple((module.name, _fetch(module, settings)) for module in settings.lora_modules)


def check_adapters(adapters: Sequence[tuple[str, Path]], config: Any) -> None:
    """Refuses any adapter that the worker would refuse, without the base model's weights."""
    if not adapters:
        return

    from endstop.worker.weights.adapters import read_adapter
    from endstop.worker.weights.reader import WeightReader, meta_model_of

    outline = meta_model_of(text_model_config(config), "eager")
    for name, folder in adapters:
        # The reader's constructor matches each adapter to the model's layers.
        WeightReader(outline, {}, outline.dtype, adapters=[read_adapter(name, folder)])


def _fetch(module: LoraModule, settings: ServeSettings) -> Path:
    from endstop.worker.weights.adapters import WEIGHTS_FILE, read_adapter_config

    try:
        checkpoint = find_checkpoint(module.path, None, False, settings.download_dir)
    except StartupError as error:
        raise type(error)(f"the adapter {module.name}: {error.message}") from None
    if isinstance(checkpoint, GgufCheckpoint):
        raise StartupError(f"the adapter {module.name} must be PEFT's folder, and not GGUF.")
    read_adapter_config(module.name, checkpoint.folder)
    if checkpoint.commit and not checkpoint.has(WEIGHTS_FILE):
        checkpoint.fetch([WEIGHTS_FILE])
        if not checkpoint.has(WEIGHTS_FILE):
            raise StartupError(f"{checkpoint.name} has no {WEIGHTS_FILE}.")
    return checkpoint.folder
