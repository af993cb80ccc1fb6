"""Launches the delta rule: a prompt in chunks, and what is left over a token at a time."""

import logging
from functools import cache

import torch
from triton import cdiv, next_power_of_2

from endstop.worker.cuda.kernels import delta_chunks, delta_net
from endstop.worker.model.delta_net import L2_EPSILON
from endstop.worker.schedule.layout import DeltaShape
from endstop.worker.schedule.recurrence import NO_STATE

log = logging.getLogger(__name__)

CHUNK: int = delta_chunks.CHUNK.value
_FEWEST_CHUNKED_TOKENS = 2 * CHUNK  # A smaller pass is spared the two launches for chunks.
_NO_CHUNKS = 2**30  # as a chunk's size, which no span fills
_STATE_COLUMNS = 16  # for one warp, so that no sum crosses warps
_CHUNK_COLUMNS = 32
TOLERANCE = 0.02
"""As a share of the largest result. It allows for TF32, and for two roundings to bfloat16."""


def step_width(shape: DeltaShape) -> int:
    return 2 * shape.key_heads * shape.key_size + shape.value_heads * (shape.value_size + 2)


def delta_rule(
    steps: torch.Tensor,
    spans: torch.Tensor,
    states: torch.Tensor,
    out: torch.Tensor,
    shape: DeltaShape,
    most_spans: int,
    chunked: bool,
) -> None:
    """Run the `steps` that `convolve` wrote. `most_spans` is the most that any pass can have."""
    heads, listed = shape.value_heads, min(len(spans), most_spans)
    normalising = (shape.key_size**-0.5, L2_EPSILON)
    sizes = {
        "KEY_HEADS": shape.key_heads,
        "HEADS": heads,
        "KEY": shape.key_size,
        "KEY_P2": max(next_power_of_2(shape.key_size), 16),
        "VALUE": shape.value_size,
        "WIDTH": step_width(shape),
    }
    chunked = chunked and len(out) >= _FEWEST_CHUNKED_TOKENS
    if chunked:
        chunks, spans_p2 = cdiv(len(out), CHUNK), next_power_of_2(most_spans)
        factors = steps.new_empty(chunks, heads, delta_chunks.FACTOR_ROWS.value, CHUNK)
        delta_chunks.factor_chunks[chunks, heads](
            steps, spans, factors, listed, *normalising, spans_p2, num_stages=1, **sizes
        )
        delta_chunks.scan_chunks[chunks, heads, cdiv(shape.value_size, _CHUNK_COLUMNS)](
            *(steps, spans, factors, states, out, out.stride(0), listed, spans_p2),
            BLOCK=_CHUNK_COLUMNS,
            num_stages=2,
            **sizes,
        )
    delta_net.delta_rule[listed, heads, cdiv(shape.value_size, _STATE_COLUMNS)](
        *(steps, spans, states, out, out.stride(0), CHUNK if chunked else _NO_CHUNKS, *normalising),
        BLOCK=_STATE_COLUMNS,
        num_warps=1,
        num_stages=1,
        **sizes,
    )


@cache
def can_chunk(shape: DeltaShape, most_spans: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Check the chunked rule against the recurrent one, on this device."""
    if dtype == torch.float32:  # Tensor cores would round float32.
        return False
    try:
        share = RandomPass(shape, CHUNK + 1, most_spans, dtype, device).error()
        if not share <= TOLERANCE:
            raise ArithmeticError(f"an error of {share:.1%} of the largest result")
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        log.warning(
            "Reading prompts a token at a time in the recurrent layers, since the chunked delta "
            "rule failed its check: %r",
            error,
        )
        return False
    return True


class RandomPass:
    """A pass of random steps: a span that replays and drafts, and then a new prompt."""

    def __init__(
        self,
        shape: DeltaShape,
        prompt: int,
        most_spans: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._shape, self._most_spans, self._dtype = shape, most_spans, dtype
        first, replay, draft, heads = 2 * CHUNK + 7, 3, 2, shape.value_heads
        spans = [
            (0, 0, first, 0, replay, 0, draft, 0),
            (first, first + replay, prompt, NO_STATE, 0, 1, 0, 0),
        ][:most_spans]
        self._tokens = sum(span[2] for span in spans)
        generator = torch.Generator().manual_seed(0)
        steps = torch.randn(self._tokens + replay, step_width(shape), generator=generator)
        steps[:, -2 * heads : -heads].sigmoid_()
        steps[:, -heads:].abs_().mul_(-0.02)  # With slow decays, an early error shows at the end.
        states = torch.randn(2, heads, shape.key_size, shape.value_size, generator=generator)
        self._steps, self._states = steps.to(device), states.to(device)
        self._spans = torch.tensor(spans, dtype=torch.int32).to(device)

    def run(self, chunked: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the outputs and the final states."""
        shape, states = self._shape, self._states.clone()
        size = (self._tokens, shape.value_heads * shape.value_size)
        out = states.new_full(size, torch.nan, dtype=self._dtype)
        delta_rule(self._steps, self._spans, states, out, shape, self._most_spans, chunked)
        return out, states

    def error(self) -> float:
        """Return the most that the two forms differ by, as a share of the largest result."""
        pairs = zip(self.run(True), self.run(False), strict=True)
        shares = [(got - expected).abs().max() / expected.abs().max() for got, expected in pairs]
        return float(torch.stack(shares).max())
