"""Transformers' own vision tower and projector, without the text model that surrounds them."""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import AutoModel

from endstop.contract.errors import StartupError
from endstop.images.processor import ImageProcessor, Pixels
from endstop.worker.vision.layers import TOWER_ATTENTION, TowerLayers
from endstop.worker.weights.files import Tensors, plain_name
from endstop.worker.weights.formats import StoredFormat
from endstop.worker.weights.formats.unpacking import StoredLayer


class ImageFeatures(NamedTuple):
    embeddings: torch.Tensor
    """[placeholders, `ImageInputs.depth`, hidden size], on the host."""
    columns: int = 0
    """Under M-RoPE, the placeholders in each row of the image."""


def meta_tower(processor: ImageProcessor) -> Any:
    """Return transformers' model on the meta device, with only the tower's submodules."""
    with torch.device("meta"):
        module = AutoModel.from_config(
            copy.deepcopy(processor.config),
            dtype=torch.float32,
            attn_implementation=TOWER_ATTENTION,
            trust_remote_code=False,
        )
    for name in [name for name, _ in module.named_children()]:
        if name not in processor.family.tower:
            delattr(module, name)
    return module.eval()


@dataclass(eq=False)
class Tower:
    """A tower takes no memory until `read` is called."""

    processor: ImageProcessor
    _module: Any
    _tensors: Tensors
    _format: StoredFormat | None
    _layers: TowerLayers

    def __post_init__(self) -> None:
        self.dtype = self._layers.dtype
        self._arguments = inspect.signature(self._module.get_image_features).parameters.keys()

    def missing(self) -> list[str]:
        names = map(plain_name, self._module.state_dict())
        return [name for name in names if not (name in self._tensors or self._is_quantised(name))]

    def size(self, stored: torch.dtype) -> int:
        weights = sum(each.numel() for each in self._module.parameters())
        return int(weights * self._layers.weight_bytes(stored))

    def read(self) -> None:
        module, device = self._module, self._layers.device
        for each in module.modules():
            for name, buffer in each.named_buffers(recurse=False):
                setattr(each, name, torch.empty_like(buffer, device=device))
        module.initialize_weights()  # This computes buffers such as RoPE's frequencies.
        state = {name: self._tensor(plain_name(name)) for name in module.state_dict()}
        try:
            module.load_state_dict(state, assign=True)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()
            raise StartupError(f"the vision tower doesn't fit config.json: {cause}") from None
        del state
        self._tensors = {}
        self._layers.adopt(module.requires_grad_(False))

    @torch.inference_mode()
    def encode(self, pixels: Pixels, pause: Callable[[], None]) -> ImageFeatures:
        """Call `pause` every few milliseconds."""
        with self._layers.slices(pause):
            parts = [self._embed(part) for part in self._parts(pixels)]
            embeddings = torch.cat(parts) if len(parts) > 1 else parts[0]
        if not self.processor.family.mrope:
            return ImageFeatures(embeddings)
        merged = self.processor.config.vision_config.spatial_merge_size
        return ImageFeatures(embeddings, int(pixels["image_grid_thw"][0, 2]) // merged)

    def _parts(self, pixels: Pixels) -> Iterator[Pixels]:
        if not self.processor.family.in_tiles:
            yield pixels
            return
        tiles = pixels["pixel_values"]
        for index in range(tiles.shape[1]):
            yield {"pixel_values": tiles[:, index : index + 1]}

    def _embed(self, pixels: Pixels) -> torch.Tensor:
        layers, inputs = self._layers, {}
        for name in pixels.keys() & self._arguments:
            tensor = torch.from_numpy(pixels[name]).to(layers.device)
            inputs[name] = tensor.to(layers.dtype) if tensor.is_floating_point() else tensor
        output = self._module.get_image_features(**inputs, return_dict=True)
        levels = (output.pooler_output, *(output.get("deepstack_features") or ()))
        return torch.stack([level[0] for level in levels], 1).cpu()

    def _is_quantised(self, name: str) -> bool:
        layer, _, part = name.rpartition(".")
        return bool(part == "weight" and self._format and self._format.bits(self._tensors, layer))

    def _tensor(self, name: str) -> torch.Tensor:
        """A tower is small beside its text model, so a quantised one is dequantised."""
        if self._format and self._is_quantised(name):
            layer = StoredLayer(self._tensors, name.removesuffix(".weight"))
            return self._format.read(layer).dequantise()
        return self._tensors[name]
