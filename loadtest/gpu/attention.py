"""One layer's attention at full size, against torch: with FP8 pages, and after a shared prefix.

Each batch runs twice, with its shared pages read together and then by each sequence alone.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch

from endstop.worker.cuda.graphs import GraphCapturer
from endstop.worker.cuda.inputs import Inputs, Limits, padded_size
from endstop.worker.cuda.state import TritonPass, TritonState
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.model.state import FP8, AttentionParams, TorchState
from endstop.worker.schedule.layout import KvShape, StateLayout
from endstop.worker.schedule.pages import PAGE, pages_for
from loadtest.gpu.speed import timed


class Case(NamedTuple):
    sequences: int
    shared: int
    own: int
    """Each sequence's cached tokens after the shared ones."""
    new: int = 1
    fp8: bool = False
    shape: KvShape = KvShape(8, 128)
    heads: int = 32
    """By default, the heads are those of Llama 3 8B."""
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    repeats: int = 50


class Outcome(NamedTuple):
    error: float
    """The worst error, as a share of the largest result."""
    pages: int
    seconds: float


_BATCHES = (
    Case(256, 0, 1500),
    Case(256, 1400, 100),
    Case(64, 1400, 100, new=4),
    Case(16, 1400, 100),
    Case(4, 32_000, 100),
    Case(64, 1400, 100, shape=KvShape(4, 256, 1024), heads=8),
    Case(2, 0, 4000, new=512),
)
CASES = tuple(case._replace(fp8=fp8) for case in _BATCHES for fp8 in (False, True))
_SCALES = (0.5, 0.125)


def check_attention(cases: Iterable[Case] = CASES) -> None:
    print("Pages and microseconds are given with shared pages read together, and then apart.\n")
    print("| Sequences | Tokens: shared, own, new | Heads | KV | Pages read | Time | Verdict |")
    print("| --- " * 7 + "|")
    verdicts = []
    for case in cases:
        together, apart = try_attention(case)
        # The softmax's weights and the result are each rounded once.
        is_right = all(each.error <= 2 * torch.finfo(case.dtype).eps for each in (together, apart))
        verdicts.append("right" if is_right else "WRONG")
        cells = (
            *(case.sequences, f"{case.shared}, {case.own}, {case.new}"),
            *(f"{case.heads} of {case.shape.head_size}", "FP8" if case.fp8 else "16 bits"),
            f"{together.pages}, {apart.pages}",
            *(f"{together.seconds * 1e6:.0f}, {apart.seconds * 1e6:.0f}", verdicts[-1]),
        )
        print(f"| {' | '.join(map(str, cells))} |")
    if "WRONG" in verdicts:
        raise SystemExit("error: attention is wrong")


@torch.inference_mode()
def try_attention(case: Case) -> tuple[Outcome, Outcome]:
    torch.manual_seed(0)
    device, start, common = torch.device(case.device), case.shared + case.own, case.shared // PAGE
    own = pages_for(start + case.new) - common
    pages = common + own * case.sequences
    tables = ([*range(common), *range(first, first + own)] for first in range(common, pages, own))
    batch = Batch.of([TokenSpan([0] * case.new, start, [table], 0) for table in tables])
    count, size = len(batch.tokens), padded_size(len(batch.tokens))

    layout = StateLayout({0: case.shape}, ((0,),), {}, kv_scales={0: _SCALES})
    limits, stored = Limits(size, case.sequences, start + case.new), FP8 if case.fp8 else case.dtype
    state = TritonState(layout, pages, 0, case.heads, case.dtype, device, limits, stored)
    state.pages.copy_(torch.randn_like(state.pages, dtype=case.dtype))
    reference = TorchState(layout, pages, 0, FP8 if case.fp8 else torch.float32, device)
    reference.pages.copy_(state.pages)
    query, key, value = (
        torch.randn(size, heads, case.shape.head_size, device=device).to(case.dtype)
        for heads in (case.heads, case.shape.kv_heads, case.shape.kv_heads)
    )
    params, plain = AttentionParams(case.shape.head_size**-0.5), reference.begin(batch)
    plain.write(0, key[:count], value[:count])
    expected = plain.attend(0, query[:count].float(), params)

    def outcome(inputs: Inputs) -> Outcome:
        (fast := TritonPass(state, inputs)).write(0, key, value)
        attend = partial(fast.attend, 0, query, params)
        error = (attend()[:count] - expected).abs().max() / expected.abs().max()
        run = GraphCapturer()(attend) if device.type == "cuda" else attend
        seconds = timed(lambda: [run() for _ in range(case.repeats)], case.device) / case.repeats
        return Outcome(float(error), pages_read(inputs.blocks[case.shape].by_tiling), seconds)

    packing = state.packing(size)
    together = packing.parts(state.pack(batch).to(device))
    apart = packing.pack(batch, together.table_starts.cpu().numpy(), prefixes=())
    return outcome(together), outcome(packing.parts(apart.to(device)))


def pages_read(by_tiling: Iterable[torch.Tensor]) -> int:
    """Count the keys that the blocks load, in pages. The card's cache may serve some of them."""
    return pages_for(sum(int((blocks[:, 5] - blocks[:, 4]).sum()) for blocks in by_tiling))
