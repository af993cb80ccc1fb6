"""A forward pass as a list of operations on named buffers, which each tuned device executes.

`translation.py` writes a model's layers as these, so a device knows no family. One Llama layer is:

    Linear(hidden -> qkv, with a norm)
    Attend(qkv -> attended)
    Linear(attended -> hidden, added)
    Linear(hidden -> gated, with a norm and a GLU)
    Linear(gated -> hidden, added)
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from endstop.worker.weights.embedding import EmbeddingTable
from endstop.worker.weights.matrix import Projection


class Buffer(NamedTuple):
    """A range of columns in a named array that has a row for each token."""

    name: str
    width: int
    start: int = 0

    def part(self, start: int, width: int) -> "Buffer":
        return Buffer(self.name, width, self.start + start)


class Norm(NamedTuple):
    """An RMS norm."""

    gains: torch.Tensor  # float32
    epsilon: float


class Glu(NamedTuple):
    """`gate * sigmoid(gate * (slope + cubic * gate**2)) * (up + shift)`

    First the gate is capped at `limit`, and `up` is clamped to it on both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        wide = gate.float()
        opened = wide * torch.sigmoid(wide * (self.slope + self.cubic * wide * wide))
        return opened.to(up.dtype) * (up + self.shift)


SILU = Glu()
GELU_TANH = Glu(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates dimensions `i` and `i + pairs` of a head by `rope_position * frequencies[i]`.

    Layers with the same RoPE share one instance, so a forward pass computes the angles once.
    """

    frequencies: torch.Tensor  # float32 [pairs]
    scaling: float
    axes: torch.Tensor | None = None
    """int64 [pairs]: under M-RoPE, whether each pair follows time (0), height (1) or width (2)."""

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        """Return [tokens, pairs], given positions as [axes, tokens]."""
        by_pair = positions.T if self.axes is None else positions.T.index_select(1, self.axes)
        return by_pair * self.frequencies


class Routing(NamedTuple):
    """How a token's router logits choose its experts and their weights."""

    top_k: int
    scales: torch.Tensor
    """float32 [experts]: a final factor for each expert's weight."""
    normalise: bool = True
    """The chosen scores are first divided by their sum."""
    sigmoid: bool = False
    """Each score is its logit's sigmoid. Otherwise the scores are the softmax."""
    bias: torch.Tensor | None = None
    """float32 [experts]: a bias that affects which experts are chosen, but not their weights."""
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen only in this many groups, ranked by the sum of their two best."""


@dataclass(frozen=True)
class Embed:
    """`out = table[token] * scale`. Embeddings run before all other operations."""

    out: Buffer
    table: EmbeddingTable
    scale: float = 1.0


@dataclass(frozen=True)
class PlaceImages:
    """Level 0 puts each placeholder's embedding, scaled, in its row of `out`. Later levels add."""

    out: Buffer
    level: int
    scale: float = 1.0


@dataclass(frozen=True)
class Linear:
    """A matmul. It may clobber 32 columns after `out`, so fill a buffer from left to right."""

    x: Buffer
    out: Buffer
    projection: Projection
    norm: Norm | None = None
    """This norm is applied to the input first. `x` itself is not modified."""
    add: bool = False
    glu: Glu | None = None
    """The projection gives the gate and then `up`, and `out` gets their GLU."""


@dataclass(frozen=True)
class RMSNorm:
    """Each run of `len(norm.gains)` columns is normalised alone. `out` may be `x`."""

    x: Buffer
    out: Buffer
    norm: Norm
    add: bool = False


@dataclass(frozen=True)
class Gate:
    """`x = glu(by, x)`, or with no GLU, `x *= sigmoid(by)`. `by` may be a single column."""

    x: Buffer
    by: Buffer
    glu: Glu | None = None


@dataclass(frozen=True)
class Mix:
    """`out = keep * out + scale * x`. A `keep` of 0 doesn't read `out`."""

    x: Buffer
    out: Buffer
    scale: float = 1.0
    keep: float = 1.0


@dataclass(frozen=True)
class Attend:
    """Applies the QK norm and RoPE, writes the KV cache, and attends."""

    qkv: Buffer
    """The queries, followed by the keys and values if `writes`. They may be overwritten."""
    out: Buffer
    layer: int
    """The layer whose KV cache is used. The `StateLayout` gives its shape and window."""
    writes: bool
    heads: int
    scale: float
    rope: Rope | None = None
    qk_norm: Norm | None = None
    """A per-head norm, with the queries' gains followed by the keys'."""
    softcap: float = 0.0
    """If this isn't 0, a score `s` becomes `softcap * tanh(s / softcap)`."""
    sinks: torch.Tensor | None = None
    """float32 [heads]: attention sinks, each an extra softmax score with a zero value."""
    query_growth: tuple[float, int] = (0.0, 1)
    """(beta, period): queries are scaled by `1 + beta * log(1 + rope_position // period)`."""
    bidirectional: bool = False
    """A token sees up to its `last_seen`. A window still starts from the token's own position."""


class DeltaWeights(NamedTuple):
    """A gated delta net's small tensors, in float32, by value head."""

    conv: torch.Tensor  # [value heads, conv width, the head's query, key and value]
    decay_rates: torch.Tensor  # [value heads]: a token's decay is exp(-rate * softplus(a + bias))
    decay_biases: torch.Tensor  # [value heads]


@dataclass(frozen=True)
class DeltaNet:
    """The causal convolution and the gated delta rule. `delta_net.py` has them in plain torch."""

    qkv: Buffer
    ba: Buffer
    """The `b` of every value head, followed by the `a` of every value head."""
    out: Buffer
    layer: int
    weights: DeltaWeights


@dataclass(frozen=True)
class Experts:
    """Adds the weighted sum of each token's experts to `out`, which may be `x`."""

    x: Buffer
    logits: Buffer
    out: Buffer
    norm: Norm | None
    routing: Routing
    experts: Iterable[tuple[Projection, Projection]]
    """Each expert's fused gate and up projection, and its down projection, read lazily."""
    glu: Glu


@dataclass(frozen=True)
class Head:
    """The LM head. It runs last, but comes first so that it is packed while memory is free."""

    x: Buffer
    projection: Projection
    norm: Norm
    scale: float = 1.0
    softcap: float = 0.0


def finish_logits(logits: torch.Tensor, scale: float, softcap: float) -> torch.Tensor:
    """Apply a `Head`'s scale and soft cap, in place."""
    if softcap:
        return logits.mul_(scale / softcap).tanh_().mul_(softcap)
    return logits if scale == 1 else logits.mul_(scale)


Operation = Embed | PlaceImages | Linear | RMSNorm | Gate | Mix | Attend | DeltaNet | Experts | Head
