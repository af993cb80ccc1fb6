"""The KV cache and recurrent slots on the device, and one forward pass's use of them."""

from functools import lru_cache, partial

import numpy as np
import torch
from triton import cdiv

from endstop.worker.cuda.attention import TritonAttention
from endstop.worker.cuda.delta_rule import can_chunk, delta_rule, step_width
from endstop.worker.cuda.inputs import BUCKETS, Inputs, Limits, Packing, padded_size
from endstop.worker.cuda.kernels import delta_net as kernels
from endstop.worker.cuda.kernels.elementwise import mix
from endstop.worker.cuda.shared_prefixes import shared_prefixes
from endstop.worker.cuda.tiling import BlockPlanner
from endstop.worker.model.batch import Batch
from endstop.worker.model.images import ImageInputs
from endstop.worker.model.program import DeltaWeights
from endstop.worker.model.state import FP8, TorchState
from endstop.worker.model.transfer import DeviceLists, upload_into
from endstop.worker.schedule.layout import LOGGED_TOKENS, DeltaShape, StateLayout
from endstop.worker.schedule.pages import PAGE, pages_for

_CHANNELS = 128
_SHORT_PASS = 512  # tokens. A longer pass is mostly prompts, whose spans are long.


class TritonState(TorchState):
    def __init__(
        self,
        layout: StateLayout,
        pages: int,
        slots: int,
        heads: int,
        dtype: torch.dtype,
        device: torch.device,
        limits: Limits,
        kv_dtype: torch.dtype | None = None,
        images: ImageInputs | None = None,
        hidden_size: int = 0,
    ) -> None:
        """`dtype` is that of the activations, and by default of the KV cache too."""
        super().__init__(layout, pages, 0, kv_dtype or dtype, device)
        self.limits = limits
        self.query_dtype = torch.float16 if (kv_dtype, dtype) == (FP8, torch.bfloat16) else dtype
        """Attention multiplies in this dtype. FP8 is cheaper to widen to float16 than bfloat16."""
        self.tables = DeviceLists(
            device, len(layout.groups) * limits.spans, pages_for(limits.context)
        )
        """The page tables. A step sends only the entries that its tokens are written to."""
        # A cached method would be a reference cycle, which would keep the pages after their use.
        packing = partial(_packing, layout, heads, dtype, limits, images)
        self.packing = lru_cache(2 * len(BUCKETS))(packing)
        size = (limits.tokens, images.depth if images else 0, hidden_size)
        self.embeddings = torch.empty(size, dtype=dtype, device=device)
        """The embeddings of a pass's placeholders, at an address that the graphs know."""
        self.states: dict[int, torch.Tensor] = {}
        self.logs: dict[int, torch.Tensor] = {}
        """Value heads share their queries and keys here, so a slot is within `slot_bytes`."""
        self.chunked: dict[int, bool] = {}
        """Whether each recurrent layer reads its prompts in chunks."""
        for layer, shape in layout.recurrent.items():
            self.chunked[layer] = can_chunk(shape, limits.spans, dtype, device)
            state = (shape.value_heads, shape.key_size, shape.value_size)
            self.states[layer] = torch.empty(slots, *state, device=device)
            self.logs[layer] = torch.empty(slots, shape.log_rows, step_width(shape), device=device)

    def pack(self, batch: Batch) -> torch.Tensor:
        """Bring the device's tables and embeddings up to date, and pack the batch on the host."""
        if batch.images:
            upload_into(self.embeddings[: len(batch.images.rows)], batch.images.embeddings)
        groups, firsts = len(self.layout.groups), batch.positions[batch.bounds[:-1]] // PAGE
        tables = [table for each in batch.tables for table in each]
        starts = np.array(self.tables.update(tables, firsts.repeat(groups).tolist()))
        packing = self.packing(padded_size(len(batch.tokens)))
        prefixes = shared_prefixes(batch, self.layout.windows)
        return packing.pack(batch, starts.reshape(-1, groups).T, prefixes)


def _packing(
    layout: StateLayout,
    heads: int,
    dtype: torch.dtype,
    limits: Limits,
    images: ImageInputs | None,
    size: int,
) -> Packing:
    planners = {}
    for shape in dict.fromkeys(layout.kv.values()):
        bidirectional = bool(images and images.is_bidirectional(shape))
        planners[shape] = BlockPlanner(shape, heads, dtype, size, limits.spans, bidirectional)
    return Packing(size, len(layout.groups), planners, images)


def channel_taps(weights: DeltaWeights, shape: DeltaShape) -> torch.Tensor:
    """Return the conv weights as [conv width, channels], with identity taps for `b` and `a`."""
    query, key, value = weights.conv.split((shape.key_size, shape.key_size, shape.value_size), 2)
    repeats = shape.value_heads // shape.key_heads
    gates = value.new_zeros(shape.conv_width, 2 * shape.value_heads)
    gates[-1].fill_(1)
    parts = (query[::repeats], key[::repeats], value)
    return torch.cat([*(part.transpose(0, 1).flatten(1) for part in parts), gates], 1)


class TritonPass(TritonAttention):
    def __init__(self, state: TritonState, inputs: Inputs) -> None:
        super().__init__(state, state.query_dtype, state.tables.values, inputs)
        self.inputs, self.state = inputs, state

    def place_images(self, hidden: torch.Tensor, level: int, scale: float = 1.0) -> None:
        """Do a `program.PlaceImages`. In a pass with no image, its one launch writes nothing."""
        mix(self.state.embeddings[:, level], hidden, scale, level > 0, self.inputs.image_rows)

    def delta_net(
        self, layer: int, qkv: torch.Tensor, ba: torch.Tensor, weights: DeltaWeights
    ) -> torch.Tensor:
        """Only transformers' modules call this. A program calls `run_delta_net`."""
        shape = self.state.layout.recurrent[layer]
        out = qkv.new_empty(len(qkv), shape.value_heads * shape.value_size)
        self.run_delta_net(layer, qkv, ba, out, weights, channel_taps(weights, shape))
        return out

    def run_delta_net(
        self,
        layer: int,
        qkv: torch.Tensor,
        ba: torch.Tensor,
        out: torch.Tensor,
        weights: DeltaWeights,
        taps: torch.Tensor,
    ) -> None:
        shape, logs = self.state.layout.recurrent[layer], self.state.logs[layer]
        most_spans, chunked = self.state.limits.spans, self.state.chunked[layer]
        tokens, width, spans = len(qkv), step_width(shape), min(len(qkv), most_spans)
        steps = logs.new_empty(tokens + LOGGED_TOKENS * spans, width)
        kernels.convolve[spans, cdiv(width, _CHANNELS)](
            *(qkv, ba, self.inputs.spans, taps, weights.decay_rates, weights.decay_biases),
            *(logs, steps, qkv.stride(0), ba.stride(0)),
            CONVOLVED=qkv.shape[1],
            HEADS=shape.value_heads,
            WIDTH=width,
            TAPS=shape.conv_width,
            LOG_ROWS=shape.log_rows,
            ROWS=4 if tokens <= _SHORT_PASS else 16,
            BLOCK=_CHANNELS,
            num_stages=1,
        )
        states = self.state.states[layer]
        delta_rule(steps, self.inputs.spans, states, out, shape, most_spans, chunked)
