"""What a text model must do differently for the tokens of an image."""

from typing import Any, NamedTuple

from endstop.images.families import Bidirectional, VisionFamily


class ImageInputs(NamedTuple):
    depth: int = 1
    """How many embeddings a placeholder has. The first replaces the token's own, and each of the
    others is added to the output of one of the first layers (Qwen3-VL's DeepStack)."""
    mrope_section: tuple[int, ...] = ()
    """Under M-RoPE, how many of the frequencies follow time, height and width."""
    bidirectional: Bidirectional = "none"

    @classmethod
    def of(cls, family: VisionFamily, config: Any) -> "ImageInputs":
        section = config.text_config.rope_parameters["mrope_section"] if family.mrope else ()
        stacked = getattr(config.vision_config, "deepstack_visual_indexes", None) or ()
        return cls(1 + len(stacked), tuple(section), family.bidirectional(config))
