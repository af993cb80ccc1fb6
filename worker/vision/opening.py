"""Finds a checkpoint's vision tower, or the reason why it has none that can be used."""

import logging
from pathlib import Path

import torch

from endstop.images.processor import ImageProcessor, NoImages
from endstop.worker.options import WorkerOptions
from endstop.worker.vision.layers import TowerLayers
from endstop.worker.vision.tower import Tower, meta_tower
from endstop.worker.weights.files import TensorFiles
from endstop.worker.weights.formats import format_of
from endstop.worker.weights.layouts import MISTRAL, find_layout
from endstop.worker.weights.random import RandomTensors

log = logging.getLogger(__name__)


def open_tower(
    source: Path,
    processor: ImageProcessor,
    options: WorkerOptions,
    layers: TowerLayers,
    dtype: torch.dtype,
) -> Tower | NoImages:
    """Some checkpoints keep the whole model's config and drop its tower. They still serve text."""
    module, layout = meta_tower(processor), find_layout(source, options.load_format, str(source))
    if not layout:
        return Tower(processor, module, RandomTensors(module, dtype, layers.device), None, layers)
    tensors = TensorFiles(layout.files(source), layers.device)
    stored_format = format_of(processor.config, options.quantization)
    tower = Tower(processor, module, tensors, stored_format, layers)
    if not (missing := tower.missing()):
        return tower
    reason = f"its checkpoint lacks the vision tower's {missing[0]}"
    if layout is MISTRAL:
        reason = f"Endstop reads only the text model from {MISTRAL.single_file}"
    log.warning("This model can't read images, since %s", reason)
    return NoImages(reason)
