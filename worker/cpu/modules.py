"""The CPU kernels' scratch memory and KV cache, and their wrappers for transformers' modules."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from endstop.worker.cpu.kernels.attention import (
    Spans,
    attend,
    attend_record,
    write_kv,
)
from endstop.worker.cpu.kernels.jit import aligned_zeros
from endstop.worker.cpu.kernels.kv_pages import layer_page_size
from endstop.worker.cpu.kernels.matmul.linear import NO_NORM, Lora, linear
from endstop.worker.cpu.kernels.matmul.matrix import padded
from endstop.worker.cpu.kernels.tile import BLOCK, COLUMNS, SLAB, STRIDE, workspace_floats
from endstop.worker.cpu.packing import IN_FLOAT32, Arithmetic, PackedProjection
from endstop.worker.model.batch import Batch, Indices
from endstop.worker.model.linears import TorchLinears
from endstop.worker.model.program import Glu
from endstop.worker.model.state import AttentionParams, PagedAttention
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.schedule.pages import PAGE
from endstop.worker.weights.matrix import Projection, Terms

_NO_RUNS = np.empty((0, 3), np.int64)


class KernelLinears(TorchLinears):
    """Packs projections, and holds the scratch memory that the largest of them needs."""

    def __init__(self, threads: int, max_tokens: int, arithmetic: Arithmetic = IN_FLOAT32) -> None:
        super().__init__(torch.device("cpu"), torch.float32, max_tokens)
        self.max_tokens, self._arithmetic = max_tokens, arithmetic
        self.work = aligned_zeros((threads, workspace_floats(0)), np.float32)
        self.lora: Lora = (_NO_RUNS, aligned_zeros((0, max_tokens, STRIDE), np.float32))
        self._packed: list[PackedProjection] = []

    def begin(self, batch: Batch) -> None:
        runs = _adapter_runs(batch) if batch.adapters.any() else _NO_RUNS
        self.lora = (runs, self.lora[1])

    def need_scratch(self, floats: int) -> None:
        if floats > self.work.shape[1]:
            self.work = aligned_zeros((len(self.work), -(-floats // 16) * 16), np.float32)

    def pack(self, projection: Projection, glu: Glu | None = None) -> PackedProjection:
        self.need_scratch(workspace_floats(projection.matrix.shape[1]))
        packed = self._track(PackedProjection(projection, glu, self._arithmetic), projection)
        self._packed.append(packed)
        self._need_ranks(packed.rank)
        return packed

    def set_adapter(self, number: int, terms: Terms) -> None:
        super().set_adapter(number, terms)
        self._need_ranks(max(packed.rank for packed in self._packed))

    def _need_ranks(self, rank: int) -> None:
        if (slabs := -(-rank // SLAB)) > len(self.lora[1]):
            self.lora = (_NO_RUNS, aligned_zeros((slabs, self.max_tokens, STRIDE), np.float32))

    def linear(self, projection: Projection) -> torch.nn.Module:
        return _KernelLinear(projection, self)


def _adapter_runs(batch: Batch) -> Indices:
    runs, bounds = [], batch.bounds.tolist()
    for adapter, group in groupby(range(len(batch.adapters)), batch.adapters.__getitem__):
        spans = list(group)
        start, stop = bounds[spans[0]], bounds[spans[-1] + 1]
        if adapter:
            runs += [(top, min(top + BLOCK, stop), adapter) for top in range(start, stop, BLOCK)]
    return np.array(runs, np.int64)


class _KernelLinear(torch.nn.Module):
    def __init__(self, projection: Projection, kernels: KernelLinears) -> None:
        super().__init__()
        self._outputs = projection.matrix.shape[0]
        self._packed = kernels.pack(projection)
        self._kernels = kernels

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = np.ascontiguousarray(x.numpy().reshape(-1, x.shape[-1]))
        out = np.empty((len(rows), padded(self._outputs)), np.float32)
        kernels = self._kernels
        linear(rows, NO_NORM, self._packed.records, kernels.lora, out, False, kernels.work)
        out = np.ascontiguousarray(out[:, : self._outputs])
        return torch.from_numpy(out.reshape(*x.shape[:-1], self._outputs))


def page_bytes(layout: StateLayout, kv_dtype: torch.dtype) -> int:
    return layout.page_size(layer_page_size) * kv_dtype.itemsize


def shared_prefixes(tables: Indices, origins: Indices) -> Indices:
    """Sort each group's spans by their pages, so that those with a common prefix are neighbours.

    Return [groups, spans, 2]: the span, and how many past tokens it shares with the one before.
    """
    result = np.zeros((*tables.shape[:2], 2), np.int64)
    for rows, out in zip(tables, result, strict=True) if len(origins) > 1 else ():
        keys = [row.tobytes() for row in rows]
        out[:, 0] = order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
        same = np.logical_and.accumulate(rows[order[1:]] == rows[order[:-1]], 1).sum(1)
        past = np.minimum(origins[order[1:]], origins[order[:-1]])
        out[1:, 1] = np.minimum(same * PAGE, past) // COLUMNS * COLUMNS
    return result


def spans_of(batch: Batch) -> Spans:
    tables, origins = batch.padded_tables(), batch.positions[batch.bounds[:-1]]
    return batch.positions, batch.last_seen, batch.bounds, tables, shared_prefixes(tables, origins)


class CpuState:
    def __init__(
        self,
        layout: StateLayout,
        pages: int,
        slots: int,
        kernels: KernelLinears,
        kv_dtype: torch.dtype,
    ) -> None:
        self.layout = layout
        self.kernels = kernels
        self.pages = aligned_zeros((pages, page_bytes(layout, kv_dtype)), np.uint8)
        self.slots = aligned_zeros((slots, layout.slot_bytes // 4), np.float32)
        self.records = {
            layer: attend_record(layout, kv_dtype.itemsize, layer) for layer in layout.kv
        }

    def copy_page(self, source: int, target: int) -> None:
        self.pages[target] = self.pages[source]

    def begin(self, batch: Batch) -> PagedAttention:
        return _KernelPass(self, batch, spans_of(batch))


class _KernelPass(NamedTuple):
    state: CpuState
    batch: Batch
    spans: Spans

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        kv = torch.cat((key, value), 1).flatten(1).contiguous().numpy()
        write_kv(kv, self.state.records[layer], self.batch.slots, self.state.pages)

    def attend(self, layer: int, query: torch.Tensor, params: AttentionParams) -> torch.Tensor:
        (state, _, spans), (scale, softcap, sinks, bidirectional) = self, params
        op, out = state.records[layer], torch.empty(query.shape)
        op["heads"], op["scale"], op["bidirectional"] = query.shape[1], scale, bidirectional
        op["softcap"], op["has_sinks"] = softcap, sinks is not None
        attend(
            query.flatten(1).contiguous().numpy(),
            op,
            spans,
            state.pages,
            (torch.empty(0) if sinks is None else sinks.detach().float()).numpy(),
            out.flatten(1).numpy(),
            state.kernels.work,
        )
        return out
