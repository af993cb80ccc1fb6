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

from endstop.worker.weights.matrix import Projection


class Buffer(NamedTuple):
    """Some columns of a named array that has a row for each token."""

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
    """Turns dimensions `i` and `i + pairs` of a head by `position * frequencies[i]`.

    Layers that turn alike share one of these, so that a pass works out the angles once.
    """

    frequencies: torch.Tensor  # float32 [pairs]
    scaling: float


class Routing(NamedTuple):
    """How a token's logits choose its experts, and weigh them."""

    top_k: int
    scales: torch.Tensor
    """float32 [experts]: a last factor for each expert's weight."""
    normalise: bool = True
    """The chosen scores are first divided by their sum."""
    sigmoid: bool = False
    """Each score is its logit's sigmoid. Otherwise the scores are the softmax."""
    bias: torch.Tensor | None = None
    """float32 [experts]: added to the scores for choosing, but not for weighing."""
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen only in this many groups, ranked by the sum of their two best."""


@dataclass(frozen=True)
class Embed:
    """`out = table[token] * scale`. These come before the other operations."""

    out: Buffer
    table: torch.Tensor
    scale: float = 1.0


@dataclass(frozen=True)
class Linear:
    """It may spoil up to 32 columns after `out`, so parts of a buffer are filled left to right."""

    x: Buffer
    out: Buffer
    projection: Projection
    norm: Norm | None = None
    """Applied to `x` first, which is left as it was."""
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
    """Normalise and turn the queries and keys, store the keys and values, and attend."""

    qkv: Buffer
    """Queries, keys, then values, which may be overwritten. Only queries unless it `writes`."""
    out: Buffer
    layer: int
    """Whose keys and values, in the `StateLayout`, which gives their shape and window."""
    writes: bool
    heads: int
    scale: float
    rope: Rope | None = None
    qk_norm: Norm | None = None
    """For each head. Its gains are the queries' and then the keys'."""
    softcap: float = 0.0
    """Unless it is 0, a score `s` becomes `softcap * tanh(s / softcap)`."""
    sinks: torch.Tensor | None = None
    """float32 [heads]: one more score in each softmax, which has no value."""
    query_growth: tuple[float, int] = (0.0, 1)
    """(beta, period): queries are scaled by `1 + beta * log(1 + position // period)`."""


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
    """Each value head's `b`, and then each one's `a`."""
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
    """Each one's gate and `up` as one, and its `down`. They are read as they are asked for."""
    glu: Glu


@dataclass(frozen=True)
class Head:
    """The logits of the tokens that need them. It is given first, and runs last."""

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


Operation = Embed | Linear | RMSNorm | Gate | Mix | Attend | DeltaNet | Experts | Head
