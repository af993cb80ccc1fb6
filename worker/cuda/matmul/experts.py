"""A layer's experts as two grouped products. No shape depends on the routing, and nothing waits."""

from collections.abc import Iterable
from itertools import chain

import torch
from triton import cdiv, next_power_of_2

from endstop.worker.cuda.inputs import BUCKETS
from endstop.worker.cuda.kernels import routing as kernels
from endstop.worker.cuda.kernels.elementwise import gate
from endstop.worker.cuda.matmul.linears import PLAIN, TritonLinear, TritonLinears
from endstop.worker.cuda.matmul.products import (
    ExpertBlocks,
    grouped_by_torch,
    routed_parts,
    routed_product,
    tile_for,
)
from endstop.worker.cuda.matmul.stack import Stack, StackLayout
from endstop.worker.model.program import Glu, Routing
from endstop.worker.weights.matrix import Projection

_COMBINE_BLOCK = 256


def choose(
    logits: torch.Tensor, slots: torch.Tensor, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token-expert pair's expert and weight. Padding (no slot) gets no expert."""
    pairs, size = len(logits) * routing.top_k, logits.shape[1] // routing.groups
    chosen, weights = (logits.new_empty(pairs, dtype=each) for each in (torch.int32, torch.float32))
    kernels.choose[(len(logits),)](
        *(logits, slots, routing.bias, routing.scales, chosen, weights, logits.stride(0)),
        *(routing.top_k, next_power_of_2(routing.top_k)),
        *(routing.groups, next_power_of_2(routing.groups), routing.top_groups),
        *(size, next_power_of_2(size), routing.sigmoid, routing.normalise),
        num_warps=1,
    )
    return chosen, weights


def combine(results: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
    """Add each token's weighted `results`, which are [splits, pairs, width], to `out`."""
    (tokens, width), top_k = out.shape, len(weights) // len(out)
    kernels.combine[tokens, cdiv(width, _COMBINE_BLOCK)](
        *(results, weights, out, out.stride(0), width, len(results)),
        *(top_k, next_power_of_2(top_k), _COMBINE_BLOCK),
    )


def _gated(gate_up: torch.Tensor, glu: Glu) -> torch.Tensor:
    by, up = gate_up.chunk(2, 1)
    gate(up, by, out := up.new_empty(up.shape), glu)
    return out


class GroupedExperts:
    def __init__(self, gate_up: Stack, down: Stack, glu: Glu, long_by_torch: bool) -> None:
        self._gate_up, self._down, self._glu = gate_up, down, glu
        self._long_by_torch = long_by_torch
        self._count = len(down.values)

    def __call__(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Return the `results` for `combine`."""
        if self._long_by_torch and len(x) > BUCKETS[-1]:
            return self._by_torch(x, chosen)
        if len(chosen) <= self._count // 4:  # With so few pairs, experts seldom repeat.
            blocks = ExpertBlocks.unsorted(chosen)
        else:  # With tiles of 1.5 times the mean rows per expert, most experts are read once.
            rows = 3 * len(chosen) // (2 * self._count)
            tile = tile_for(rows, x.dtype, self._gate_up.layout, self._down.layout)
            blocks = ExpertBlocks.sorted(chosen, self._count, tile)
        inner = _gated(routed_product(x, self._gate_up, blocks), self._glu)
        return routed_parts(inner, self._down, blocks)

    def _by_torch(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        experts, order = chosen.clamp(max=self._count - 1).sort(stable=True)
        rows = x.index_select(0, order // (len(chosen) // len(x)))
        inner = _gated(grouped_by_torch(rows, self._gate_up, experts), self._glu)
        results = grouped_by_torch(inner, self._down, experts)
        return torch.empty_like(results).index_copy_(0, order, results)[None]


class LoopedExperts:
    """A host loop, with syncs, for experts that failed the check or aren't all stored alike."""

    def __init__(self, experts: list[tuple[TritonLinear, TritonLinear]], glu: Glu) -> None:
        self._experts, self._glu = experts, glu

    def __call__(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        results = x.new_zeros(len(chosen), x.shape[1], dtype=torch.float32)
        for number in chosen[chosen < len(self._experts)].unique().tolist():
            (gate_up, down), [pairs] = self._experts[number], torch.where(chosen == number)
            inner = _gated(gate_up(x[pairs // (len(chosen) // len(x))]), self._glu)
            results[pairs] = down(inner, torch.float32)
        return results[None]


def read_experts(
    experts: Iterable[tuple[Projection, Projection]], count: int, glu: Glu, linears: TritonLinears
) -> GroupedExperts | LoopedExperts:
    """Each expert goes into the stacks as it is read."""
    rest, checks = iter(experts), linears.checks
    stacks: list[Stack] = []
    for index, parts in enumerate(rest):
        if index == 0 and all(checks.passes(checks.experts, part, PLAIN) for part in parts):
            stacks = [Stack(StackLayout.of(p), count, linears.dtype, linears.device) for p in parts]
            by_torch = all(_torch_groups(part, linears) for part in parts)
        if [stack.layout for stack in stacks] != [StackLayout.of(part) for part in parts]:
            done = [
                (TritonLinear.of(stacks[0].copy_of(n)), TritonLinear.of(stacks[1].copy_of(n)))
                for n in range(index)
            ]
            others = [(linears.linear(a), linears.linear(b)) for a, b in chain([parts], rest)]
            return LoopedExperts(done + others, glu)
        for stack, part in zip(stacks, parts, strict=True):
            stack.fill(index, part)
    return GroupedExperts(stacks[0], stacks[1], glu, by_torch)


def _torch_groups(projection: Projection, linears: TritonLinears) -> bool:
    """Torch has a grouped kernel for these types and cards. Elsewhere it loops on the host."""
    layout, device, checks = StackLayout.of(projection), linears.device, linears.checks
    return (
        (layout.kind, linears.dtype, device.type) == ("dense", torch.bfloat16, "cuda")
        and torch.cuda.get_device_capability(device)[0] in (9, 10)
        and layout.inputs % 8 == layout.outputs % 8 == 0
        and checks.passes(checks.grouped_by_torch, projection, "on the Triton kernels")
    )
