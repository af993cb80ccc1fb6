"""Launches paged attention's Triton kernels."""

import torch
from triton import cdiv, next_power_of_2

from endstop.worker.cuda.inputs import Inputs
from endstop.worker.cuda.kernels import attention as kernels
from endstop.worker.cuda.tiling import MOST_SPLITS
from endstop.worker.model.program import Attend, Rope
from endstop.worker.model.state import FP8, AttentionParams, TorchState
from endstop.worker.schedule.layout import UNSCALED
from endstop.worker.schedule.pages import PAGE

_WRITE_BLOCK = 1024
_MERGE_BLOCK = 4096


class TritonAttention:
    """One forward pass's attention. `write` and `attend` are for transformers' modules."""

    def __init__(
        self, state: TorchState, dtype: torch.dtype, tables: torch.Tensor, inputs: Inputs
    ) -> None:
        self._state, self._dtype, self._tables, self._inputs = state, dtype, tables, inputs
        self._cos_sin: dict[Rope, tuple[torch.Tensor, torch.Tensor]] = {}

    def run(self, op: Attend, qkv: torch.Tensor, out: torch.Tensor) -> None:
        queries = self._write(op.layer, qkv, op.heads, op.writes, op)
        params = AttentionParams(op.scale, op.softcap, op.sinks, op.bidirectional)
        self._attend(op.layer, queries, out, params)

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        self._write(layer, torch.cat((key, value), 1).flatten(1).contiguous(), 0, True, None)

    def attend(self, layer: int, query: torch.Tensor, params: AttentionParams) -> torch.Tensor:
        out = query.new_empty(query.shape)
        self._attend(layer, query.to(self._dtype).contiguous(), out, params)
        return out

    def _pages(self, layer: int) -> tuple[torch.Tensor, tuple[float, float]]:
        """Return a layer's pages and scales. Before sm89 Triton has no FP8, so it gets bytes."""
        if (pages := self._state.kv[layer]).dtype != FP8:
            return pages, UNSCALED
        return pages.view(torch.int8), self._state.layout.scales_of(layer)

    def _write(
        self, layer: int, qkv: torch.Tensor, heads: int, writes: bool, op: Attend | None
    ) -> torch.Tensor:
        """Store the keys and values, and return the queries."""
        (pages, scales), (kv_heads, size, _) = self._pages(layer), self._state.layout.kv[layer]
        rope, norm = (op.rope, op.qk_norm) if op else (None, None)
        growth, period = op.query_growth if op else (0, 1)
        queries = qkv.new_empty(len(qkv), heads, size, dtype=self._dtype)
        size_p2, every_head = next_power_of_2(size), heads + 2 * kv_heads * writes
        at_once = min(cdiv(_WRITE_BLOCK, size_p2), next_power_of_2(every_head))
        kernels.write_kv[len(qkv), cdiv(every_head, at_once)](
            *(qkv, self._inputs.rope_positions, self._inputs.slots[self._state.groups[layer]]),
            *(self._cosines_and_sines(rope) if rope else (None, None)),
            *(norm.gains if norm else None, queries if heads else None, pages),
            *(qkv.stride(0), pages.stride(0), norm.epsilon if norm else 0.0),
            *(rope.scaling if rope else 1.0, float(growth), period, *scales),
            HEADS=heads,
            KV_HEADS=kv_heads * writes,
            SIZE=size,
            SIZE_P2=size_p2,
            PAIRS=len(rope.frequencies) if rope else 0,
            PAGE=PAGE,
            BLOCK=at_once,
        )
        return queries

    def _cosines_and_sines(self, rope: Rope) -> tuple[torch.Tensor, torch.Tensor]:
        if rope not in self._cos_sin:
            angles = rope.angles(self._inputs.rope_axes)
            self._cos_sin[rope] = angles.cos(), angles.sin()
        return self._cos_sin[rope]

    def _attend(
        self, layer: int, queries: torch.Tensor, out: torch.Tensor, params: AttentionParams
    ) -> None:
        inputs, shape = self._inputs, self._state.layout.kv[layer]
        pages, (key_scale, value_scale) = self._pages(layer)
        (_, heads, size), group = queries.shape, self._state.groups[layer]
        planner, by_tiling, merges, readers = inputs.blocks[shape]
        assert planner.bidirectional == params.bidirectional
        last_seen = inputs.last_seen if params.bidirectional else None
        weights = queries.new_empty(planner.most_parts, heads, dtype=torch.float32)
        parts = weights.new_empty(planner.most_parts, heads, size)
        for tiling, blocks in zip(planner.tilings, by_tiling, strict=True):
            kernels.attend[len(blocks), shape.kv_heads](
                *(queries, pages, blocks, readers, self._tables, inputs.table_starts[group]),
                *(last_seen, params.sinks, out, parts, weights, pages.stride(0), out.stride(0)),
                *(float(params.scale) * key_scale, value_scale, min(shape.window, 2**30)),
                SOFTCAP=float(params.softcap),
                KV_HEADS=shape.kv_heads,
                GROUP=tiling.group,
                SIZE=size,
                SIZE_P2=tiling.size_p2,
                PAGE=PAGE,
                ROWS=tiling.rows,
                TILE=tiling.keys,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
        size_p2 = planner.tilings[0].size_p2
        at_once = cdiv(_MERGE_BLOCK, MOST_SPLITS * size_p2)
        kernels.merge[len(merges), cdiv(heads, at_once)](
            merges, parts, weights, out, out.stride(0), heads, at_once, size, size_p2, MOST_SPLITS
        )
