"""What a text model must do differently for the tokens of an image."""

from typing import Any, NamedTuple

import torch

from endstop.images.families import Bidirectional, VisionFamily
from endstop.worker.model.batch import SpanImages
from endstop.worker.schedule.layout import NO_WINDOW, KvShape

# Transformers' own, for a config that has none.
_QWEN3_VL_SECTION, _QWEN3_5_SECTION = (24, 20, 20), (11, 11, 10)


class ImageInputs(NamedTuple):
    depth: int = 1
    """How many embeddings a placeholder has. The first replaces the token's own, and each of the
    others is added to the output of one of the first layers (Qwen3-VL's DeepStack)."""
    mrope_section: tuple[int, ...] = ()
    """Under M-RoPE, how many of the frequencies follow time, height and width."""
    bidirectional: Bidirectional = "none"

    @classmethod
    def of(cls, family: VisionFamily, config: Any) -> "ImageInputs":
        usual = _QWEN3_5_SECTION if config.model_type.startswith("qwen3_5") else _QWEN3_VL_SECTION
        section = (
            config.text_config.rope_parameters.get("mrope_section", usual) if family.mrope else ()
        )
        stacked = getattr(config.vision_config, "deepstack_visual_indexes", None) or ()
        return cls(1 + len(stacked), tuple(section), family.bidirectional(config))

    def is_bidirectional(self, layer: KvShape) -> bool:
        is_sliding = layer.window != NO_WINDOW
        return self.bidirectional == "all" or (self.bidirectional == "sliding" and is_sliding)

    def rope_axes(self, frequencies: torch.Tensor) -> torch.Tensor | None:
        """Return the axis that each of RoPE's frequencies follows, or None without M-RoPE.

        Time, height and width take turns. Once an axis has had its share, time takes its turns.
        """
        if not self.mrope_section:
            return None
        turns = (divmod(pair, 3) for pair in range(len(frequencies)))
        axes = [axis if turn < self.mrope_section[axis] else 0 for turn, axis in turns]
        return torch.tensor(axes, device=frequencies.device)


def place_images(images: SpanImages, hidden: torch.Tensor, level: int, scale: float = 1) -> None:
    """Do a `program.PlaceImages` on the host. `hidden` is [tokens, hidden size]."""
    rows, embeddings = torch.from_numpy(images.rows), images.embeddings[:, level].to(hidden.dtype)
    if level:
        hidden.index_add_(0, rows, embeddings, alpha=scale)
    else:
        hidden.index_copy_(0, rows, embeddings * scale)
