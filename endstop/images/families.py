"""The model families that read images, and how each writes an image as tokens.

The gateway must count an image's tokens without resizing it. So each `spell` function writes, from
the image's size alone, the text that transformers' processor writes from the resized pixels.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Settings = dict[str, Any]
Bidirectional = Literal["none", "sliding", "all"]
"""The layers in which the tokens of one image attend to each other in both directions."""


class VisionFamily(NamedTuple):
    """Names in quotes are transformers' own. Its PIL processors need no torchvision."""

    processor: str
    token: str
    """The placeholder, whose embedding the tower replaces."""
    marker: str
    """What a chat template writes for an image."""
    spell: Callable[[Any, Any, int, int], str]
    """Returns the text that replaces the marker, given the processor, config, height and width."""
    tower: tuple[str, ...]
    """The submodules that `get_image_features` uses."""
    most_patches: Callable[[Any, Any], int]
    """Returns the most patches that the tower takes at once, given the processor and config."""
    settings: Callable[[Settings, Any], Settings] = lambda saved, _: saved
    """Returns the processor's settings, given those in the checkpoint and the config."""
    in_tiles: bool = False
    """The processor cuts an image into tiles, each of which is encoded alone."""
    bidirectional: Callable[[Any], Bidirectional] = lambda _: "none"
    most_tokens: Callable[[Any, Any], int] = lambda *_: 1
    """If `bidirectional`, returns the most tokens of an image, given the processor and config."""
    mrope: bool = False
    """An image's tokens have positions in time, height and width (M-RoPE)."""


def _tile_patches(_: Any, config: Any) -> int:
    return int(config.vision_config.image_size // config.vision_config.patch_size) ** 2


def _spell_smolvlm(processor: Any, config: Any, height: int, width: int) -> str:
    _, rows, columns = processor.get_number_of_image_patches(height, width)
    edge = "<fake_token_around_image>"
    tile = "<image>" * (_tile_patches(processor, config) // config.scale_factor**2)
    lines = [
        "".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
        for row in range(1, rows + 1)
    ]
    return "".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{tile}{edge}"


def _spell_qwen(processor: Any, _: Any, height: int, width: int) -> str:
    patches: int = processor.get_number_of_image_patches(height, width)
    return "<|image_pad|>" * int(patches // processor.merge_size**2)


def _spell_gemma3(_: Any, config: Any, height: int, width: int) -> str:
    tokens = "<image_soft_token>" * config.mm_tokens_per_image
    return f"\n\n<start_of_image>{tokens}<end_of_image>\n\n"


def _gemma4_patches(processor: Any, _: Any) -> int:
    return int(processor.max_soft_tokens * processor.pooling_kernel_size**2)


def _spell_gemma4(processor: Any, config: Any, height: int, width: int) -> str:
    from transformers.models.gemma4.image_processing_pil_gemma4 import (
        get_aspect_ratio_preserving_size,
    )

    patch, pooling = processor.patch_size, processor.pooling_kernel_size
    patches = _gemma4_patches(processor, config)
    height, width = get_aspect_ratio_preserving_size(height, width, patch, patches, pooling)
    return f"<|image>{'<|image|>' * (height * width // (patch * pooling) ** 2)}<image|>"


def _unpooled(saved: Settings, _: Any) -> Settings:
    """The unified model's processor needs torchvision, and differs only in joining its patches."""
    side = saved.get("patch_size", 16) * saved.get("pooling_kernel_size", 3)
    return saved and saved | {"patch_size": side, "pooling_kernel_size": 1}


def _mistral_settings(saved: Settings, config: Any) -> Settings:
    """Mistral's own checkpoints have no file for the processor, so the config gives its size."""
    vision = config.vision_config
    side = vision.patch_size * config.spatial_merge_size
    size = {"longest_edge": vision.image_size}
    return {"size": size} | saved | {"patch_size": {"height": side, "width": side}}


def _spell_mistral(processor: Any, config: Any, height: int, width: int) -> str:
    import numpy as np
    from transformers.models.pixtral.image_processing_pil_pixtral import (
        get_resize_output_image_size,
    )

    side, blank = processor.patch_size["height"], np.broadcast_to(0, (3, height, width))
    longest = processor.size["longest_edge"]
    height, width = get_resize_output_image_size(blank, longest, side, "channels_first")
    return "[IMG_BREAK]".join(["[IMG]" * (width // side)] * (height // side)) + "[IMG_END]"


def _gemma4_bidirectional(config: Any) -> Bidirectional:
    return "sliding" if config.text_config.use_bidirectional_attention == "vision" else "none"


_SMOLVLM = VisionFamily(
    "Idefics3ImageProcessorPil",
    token="<image>",
    marker="<image>",
    spell=_spell_smolvlm,
    tower=("vision_model", "connector"),
    most_patches=_tile_patches,
    in_tiles=True,
)
_QWEN = VisionFamily(
    "Qwen2VLImageProcessorPil",
    token="<|image_pad|>",
    marker="<|image_pad|>",
    spell=_spell_qwen,
    tower=("visual",),
    most_patches=lambda processor, _: processor.size["longest_edge"] // processor.patch_size**2,
    mrope=True,
)
_GEMMA4 = VisionFamily(
    "Gemma4ImageProcessorPil",
    token="<|image|>",
    marker="<|image|>",
    spell=_spell_gemma4,
    tower=("vision_tower", "embed_vision"),
    most_patches=_gemma4_patches,
    bidirectional=_gemma4_bidirectional,
    most_tokens=lambda processor, _: processor.max_soft_tokens,
)

VISION_FAMILIES = {
    "gemma3": VisionFamily(
        "Gemma3ImageProcessorPil",
        token="<image_soft_token>",
        marker="<start_of_image>",
        spell=_spell_gemma3,
        tower=("vision_tower", "multi_modal_projector"),
        most_patches=_tile_patches,
        # Transformers' processor turns this off too, whatever the checkpoint says.
        settings=lambda saved, _: saved and saved | {"do_pan_and_scan": False},
        bidirectional=lambda _: "all",
        most_tokens=lambda _, config: config.mm_tokens_per_image,
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4._replace(tower=("embed_vision",), settings=_unpooled),
    "idefics3": _SMOLVLM,
    "mistral3": VisionFamily(
        "PixtralImageProcessorPil",
        token="[IMG]",
        marker="[IMG]",
        spell=_spell_mistral,
        tower=("vision_tower", "multi_modal_projector"),
        most_patches=_tile_patches,
        settings=_mistral_settings,
    ),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "smolvlm": _SMOLVLM._replace(processor="SmolVLMImageProcessorPil"),
}
"""The keys are the whole model's `model_type`. Each family is tested against transformers."""
