"""The KV cache and recurrent slots in plain torch: the reference for the tuned backends."""

from itertools import pairwise
from typing import NamedTuple, Protocol

import torch

from endstop.worker.model.batch import Batch, StateStore
from endstop.worker.model.delta_net import run_span
from endstop.worker.model.program import DeltaWeights
from endstop.worker.schedule.layout import KvShape, StateLayout
from endstop.worker.schedule.pages import PAGE
from endstop.worker.schedule.recurrence import Recurrence

FP8 = torch.float8_e4m3fn
"""The dtype of an FP8 KV cache. It has no infinity, so larger values are stored as `FP8_MAX`."""
FP8_MAX = 448.0


class AttentionParams(NamedTuple):
    """The fields of `program.Attend` that turn a query and a key into a weight."""

    scale: float
    softcap: float = 0.0
    sinks: torch.Tensor | None = None
    bidirectional: bool = False


class PagedAttention(Protocol):
    """One forward pass's attention, which reaches our modules as the argument `endstop_pass`.

    Tensors are [tokens, heads, head size]. Recurrent layers also call a `delta_net` method.
    """

    @property
    def state(self) -> StateStore: ...

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None: ...

    def attend(self, layer: int, query: torch.Tensor, params: AttentionParams) -> torch.Tensor: ...


def layer_page_size(shape: KvShape) -> int:
    return 2 * PAGE * shape.kv_heads * shape.head_size


class TorchState:
    def __init__(
        self, layout: StateLayout, pages: int, slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layout = layout
        self.pages = torch.empty(
            pages, layout.page_size(layer_page_size), dtype=dtype, device=device
        )
        self.groups: dict[int, int] = {}
        self.kv: dict[int, torch.Tensor] = {}
        """Each layer's view of `pages`: [pages, keys or values, PAGE, KV heads, head size]."""
        for layer, shape in layout.kv.items():
            self.groups[layer], start = layout.locate(layer, layer_page_size)
            part = self.pages[:, start : start + layer_page_size(shape)]
            self.kv[layer] = part.view(pages, 2, PAGE, shape.kv_heads, shape.head_size)
        self.slots = {
            layer: torch.empty(slots, s.value_heads, s.slot_floats // s.value_heads, device=device)
            for layer, s in layout.recurrent.items()
        }

    def copy_page(self, source: int, target: int) -> None:
        self.pages[target] = self.pages[source]

    def begin(self, batch: Batch) -> PagedAttention:
        return TorchPass(self, batch)


class TorchPass:
    def __init__(self, state: TorchState, batch: Batch) -> None:
        self.state = state
        self._batch = batch
        self._slots, self._positions, self._last_seen, self._tables = (
            torch.from_numpy(array).to(state.pages.device)
            for array in (batch.slots, batch.positions, batch.last_seen, batch.padded_tables())
        )
        self._spans = list(pairwise(batch.bounds.tolist()))

    def write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        slots, kv = self._slots[self.state.groups[layer]], self.state.kv[layer]
        both = torch.stack((key, value), 1)
        if kv.dtype == FP8:
            both = (both.float() / self._scales(layer)).clamp(-FP8_MAX, FP8_MAX)
        kv[slots // PAGE, :, slots % PAGE] = both.to(kv.dtype)

    def attend(self, layer: int, query: torch.Tensor, params: AttentionParams) -> torch.Tensor:
        window, results = self.state.layout.kv[layer].window, []
        tables = self._tables[self.state.groups[layer]]
        last_seen = self._last_seen if params.bidirectional else self._positions
        for (start, end), table in zip(self._spans, tables, strict=True):
            origin = int(self._batch.positions[start])
            past = torch.arange(
                max(0, origin + 1 - window), origin + end - start, device=table.device
            )
            in_window = self._positions[start:end, None] - past < window
            visible = in_window & (past <= last_seen[start:end, None])
            both = self.state.kv[layer][table[past // PAGE], :, past % PAGE]
            if both.dtype == FP8:
                both = (both.float() * self._scales(layer)).to(query.dtype)
            keys, values = both.unbind(1)
            q, k, v = (part.transpose(0, 1) for part in (query[start:end], keys, values))
            results.append(_attend(q, k, v, visible, params).transpose(0, 1))
        return torch.cat(results)

    def delta_net(
        self, layer: int, qkv: torch.Tensor, ba: torch.Tensor, weights: DeltaWeights
    ) -> torch.Tensor:
        shape, slots = self.state.layout.recurrent[layer], self.state.slots[layer]
        spans = zip(self._spans, self._batch.recurrences.tolist(), strict=True)
        outputs = [
            run_span(qkv[start:end], ba[start:end], weights, shape, slots, Recurrence(*each))
            for (start, end), each in spans
        ]
        return torch.cat(outputs)

    def _scales(self, layer: int) -> torch.Tensor:
        """Return [keys or values, 1, 1]."""
        scales = self.state.layout.scales_of(layer)
        return torch.tensor(scales, device=self.state.pages.device).view(2, 1, 1)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor,
    params: AttentionParams,
) -> torch.Tensor:
    """Tensors are [heads, tokens, head size]."""
    scale, softcap, sinks, _ = params
    if not softcap and sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(
            q[None], k[None], v[None], visible, scale=scale, enable_gqa=True
        )[0]
    grouped = q.reshape(len(k), -1, q.shape[2]).float()
    scores = (grouped @ k.float().mT * scale).view(len(q), *visible.shape)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(2, True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    weights = (scores - total).exp().to(v.dtype)
    return (weights.view(len(k), -1, visible.shape[1]) @ v).view(q.shape)
