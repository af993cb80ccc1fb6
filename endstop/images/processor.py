"""A model's image processor, which gives the gateway tokens and the worker pixels."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endstop.contract.errors import BadRequest, StartupError
from endstop.images.families import VISION_FAMILIES, Settings, VisionFamily

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BYTES_PER_PIXEL = 64

Pixels = Mapping[str, "NDArray[Any]"]
"""The processor's arrays for one image, by transformers' names."""


@dataclass(frozen=True)
class NoImages:
    """Stands for the processor of a model that can't be given images."""

    reason: str

    def refusal(self, param: str) -> BadRequest:
        message = f"This model can't read images, since {self.reason}. Send text only."
        return BadRequest(message, param, "unsupported_parameter")


NO_TOWER = NoImages("it has no vision tower that Endstop knows")


@dataclass(frozen=True)
class ImageProcessor:
    family: VisionFamily
    config: Any
    _processor: Any

    @property
    def token_id(self) -> int:
        return int(self.config.image_token_id)

    @property
    def pad_id(self) -> int:
        """The token that the text model is given in a placeholder's place."""
        text = self.config.text_config
        return text.pad_token_id if text.pad_token_id in range(text.vocab_size) else 0

    @property
    def longest_run(self) -> int:
        """The most tokens that must be computed in one pass."""
        if self.family.bidirectional(self.config) == "none":
            return 1
        return self.family.most_tokens(self._processor, self.config)

    @property
    def most_patches(self) -> int:
        return self.family.most_patches(self._processor, self.config)

    @property
    def pixel_bytes(self) -> int:
        """A bound on the memory that `pixels` takes, which keeps a few copies as it works."""
        processor = self._processor
        if self.family.in_tiles:
            area = (
                processor.size["longest_edge"] ** 2 + processor.max_image_size["longest_edge"] ** 2
            )
        else:
            area = self.most_patches * self.config.vision_config.patch_size**2
        return int(area * _BYTES_PER_PIXEL)

    def spell(self, width: int, height: int) -> str:
        """Return the text that replaces the family's marker, or raise `ValueError`."""
        text = self.family.spell(self._processor, self.config, height, width)
        if self.family.token not in text:
            raise ValueError("it is too narrow for a single patch")
        return text

    def pixels(self, data: bytes) -> Pixels:
        """This uses no torch, and mostly releases the GIL, so any thread may call it."""
        from endstop.images.decoding import decode

        unpadded = {"do_pad": False} if self.family.in_tiles else {}  # Tiles have one size.
        return dict(self._processor([decode(data)], return_tensors="np", **unpadded))


def open_processor(
    source: Path, config: Any, is_off: bool, overrides: Settings | None
) -> ImageProcessor | NoImages:
    """`source` is a checkpoint's folder or a GGUF file. A text model reads and imports nothing."""
    family = VISION_FAMILIES.get(config.model_type)
    if source.is_file():
        return NoImages("Endstop reads only the text model from a GGUF file")
    if not (family and config.vision_config):
        return NO_TOWER
    if is_off:
        return NoImages("images are turned off by --language-model-only or --limit-mm-per-prompt")
    import transformers

    kind = getattr(transformers, family.processor)
    if unknown := (overrides or {}).keys() - kind.valid_kwargs.__annotations__.keys():
        raise StartupError(
            f"--mm-processor-kwargs has {min(unknown)}, which {family.processor} doesn't take."
        )
    try:
        if not (settings := family.settings(_saved_settings(source), config)):
            return NoImages("its checkpoint has no preprocessor_config.json")
        processor = ImageProcessor(family, config, kind(**settings | (overrides or {})))
        processor.spell(640, 480)
    except Exception as error:
        raise StartupError(
            f"Can't set up the image processor: {error!s:.300}. Check preprocessor_config.json "
            "and --mm-processor-kwargs, or pass --language-model-only."
        ) from None
    return processor


def _saved_settings(folder: Path) -> Settings:
    """Newer checkpoints keep the settings inside processor_config.json."""

    def read(file: Path) -> Settings:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    nested = read(folder / "processor_config.json").get("image_processor")
    return nested or read(folder / "preprocessor_config.json")
