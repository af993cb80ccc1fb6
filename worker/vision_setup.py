"""What images add to each stage of loading a model. For a text model they add nothing."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from endstop.images.processor import NoImages, open_processor
from endstop.worker.backend import TorchBackend
from endstop.worker.decode.choice import Choice
from endstop.worker.model.images import ImageInputs
from endstop.worker.options import DEFAULT_IMAGE_CACHE_BYTES
from endstop.worker.schedule.cache import CacheManager
from endstop.worker.schedule.scheduler import Scheduler
from endstop.worker.schedule.whole_images import WholeImageScheduler
from endstop.worker.sizing import show_bytes
from endstop.worker.step.core import EngineCore
from endstop.worker.step.image_queue import ImageQueue
from endstop.worker.vision.memory import working_bytes
from endstop.worker.vision.opening import open_tower
from endstop.worker.vision.tower import Tower

log = logging.getLogger(__name__)

# A GPU encodes an image sooner than one thread resizes it.
_RESIZING_THREADS = {"cpu": 1, "cuda": 4}


@dataclass
class TextOnly:
    _why: NoImages
    weight_bytes = working_bytes = 0
    summary = ""

    def ways_to_make_room(self) -> list[str]:
        return []

    def read(self) -> None:
        return None

    def scheduler(self, cache: CacheManager, max_sequences: int) -> Scheduler[Choice]:
        return Scheduler(cache, max_sequences)

    def queue(self, core: EngineCore) -> NoImages:
        return self._why


class WithImages:
    def __init__(self, tower: Tower, dtype: torch.dtype, backend: TorchBackend) -> None:
        self._tower, processor, device = tower, tower.processor, backend.device.type
        self._threads = _RESIZING_THREADS[device]
        self._cache_bytes = backend.options.image_cache_bytes or DEFAULT_IMAGE_CACHE_BYTES[device]
        self.weight_bytes = tower.size(dtype)
        self.working_bytes = working_bytes(
            processor.config.vision_config, processor.most_patches, tower.dtype.itemsize
        )
        """What encoding the largest image takes on the device. On a CPU that includes the cache."""
        if device == "cpu":
            self.working_bytes += self._cache_bytes + (self._threads + 1) * processor.pixel_bytes
        self._total = show_bytes(self.weight_bytes + self.working_bytes)
        self.summary = f", and a vision tower (up to {self._total})"

    def ways_to_make_room(self) -> list[str]:
        return [f"pass --language-model-only, since images take {self._total}"]

    def read(self) -> ImageInputs:
        self._tower.read()
        return ImageInputs.of(self._tower.processor.family, self._tower.processor.config)

    def scheduler(self, cache: CacheManager, max_sequences: int) -> Scheduler[Choice]:
        kind = WholeImageScheduler if self._tower.processor.longest_run > 1 else Scheduler
        return kind(cache, max_sequences)

    def queue(self, core: EngineCore) -> ImageQueue:
        return ImageQueue(core, self._tower, self._cache_bytes, self._threads)


def open_vision(
    source: Path, config: Any, dtype: torch.dtype, backend: TorchBackend
) -> TextOnly | WithImages:
    """Call this before the backend reads its weights, since it may raise `max_tokens`."""
    options = backend.options
    processor = open_processor(
        source, config, options.language_model_only, options.mm_processor_kwargs
    )
    if isinstance(processor, NoImages):
        return TextOnly(processor)
    tower = open_tower(source, processor, options, backend.tower_layers(dtype), dtype)
    if isinstance(tower, NoImages):
        return TextOnly(tower)
    least = processor.longest_run + backend.max_sequences - 1
    if processor.longest_run > 1 and backend.max_tokens < least:
        if options.max_num_batched_tokens:
            log.warning(
                "--max-num-batched-tokens is raised to %d, since this model computes each image "
                "in one step. --language-model-only leaves it as it is",
                least,
            )
        backend.max_tokens = least
    return WithImages(tower, dtype, backend)
