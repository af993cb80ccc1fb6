"""A bound on the memory that a vision tower takes for one image, beside its weights."""

from typing import Any

# A slice's activations and the kernels' scratch memory take up to this, and less in a narrow tower.
_MOST_SCRATCH = 2**27


def working_bytes(vision_config: Any, patches: int, itemsize: int) -> int:
    """`itemsize` is that of the tower's activations. Nothing grows with the patches' square."""

    def field(*names: str) -> Any:
        return next(filter(None, (getattr(vision_config, name, 0) for name in names)), 0)

    width = field("mm_embed_dim", "hidden_size")
    pixels = 3 * field("model_patch_size", "patch_size") ** 2 * (field("temporal_patch_size") or 1)
    # Qwen keeps features from several layers, and each is copied twice on its way out.
    levels = 1 + len(field("deepstack_visual_indexes") or ())
    features = levels * field("out_hidden_size") // (field("spatial_merge_size") or 1) ** 2
    # Attention holds the embeddings, the residual, a norm, Q, K and V, and RoPE's floats.
    attention = width * (6 * itemsize + 7 * 4)
    # A CPU runs an MLP in slices, but a GPU's slice can be the whole image.
    mlp = (4 * width + 3 * field("intermediate_size")) * min(itemsize, 2)
    largest = max(attention, mlp, 2 * features * itemsize)
    scratch = min(_MOST_SCRATCH, (1024 + width) * 2**16)
    return int(scratch + patches * (largest + (features + 2 * pixels) * itemsize))
