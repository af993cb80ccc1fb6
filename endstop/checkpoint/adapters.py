"""The LoRA adapters that the settings name, from folders or the hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from endstop.checkpoint.hub import Checkpoint, find_checkpoint, first_line
from endstop.config.lora_modules import LoraModule
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.worker.model.architectures import text_model_config


def find_adapters(settings: ServeSettings) -> tuple[tuple[str, Path], ...]:
    """Each one's name and folder, with its weights fetched."""
    return tuple((module.name, _fetch(module, settings)) for module in settings.lora_modules)


def check_adapters(settings: ServeSettings, config: Any) -> None:
    """Refuses any that the worker would, without the base model's weights."""
    if not settings.lora_modules:
        return

    from endstop.worker.weights.adapters import read_adapter
    from endstop.worker.weights.reader import WeightReader, outline_of

    outline = outline_of(text_model_config(config), "eager")
    for name, folder in find_adapters(settings):
        # A reader matches each adapter to the model's layers as it is made.
        WeightReader(outline, {}, outline.dtype, adapters=[read_adapter(name, folder)])


def _fetch(module: LoraModule, settings: ServeSettings) -> Path:
    from endstop.worker.weights.adapters import WEIGHTS_FILE, read_adapter_config

    try:
        checkpoint = find_checkpoint(module.path, None, False, settings.download_dir)
    except StartupError as error:
        raise type(error)(f"the adapter {module.name}: {error.message}") from None
    read_adapter_config(module.name, checkpoint.folder)
    if checkpoint.commit and not (checkpoint.folder / WEIGHTS_FILE).exists():
        _download(checkpoint, WEIGHTS_FILE)
    return checkpoint.folder


def _download(checkpoint: Checkpoint, file: str) -> None:
    cache = checkpoint.folder.parents[2]  # CACHE/models--NAME/snapshots/COMMIT
    try:
        hf_hub_download(checkpoint.name, file, revision=checkpoint.commit, cache_dir=cache)
    except errors.RemoteEntryNotFoundError:
        raise StartupError(f"{checkpoint.name} has no {file}.") from None
    except Exception as error:
        raise StartupError(f"Can't download {checkpoint.name}: {first_line(error)}") from None
