"""The chunked delta rule against plain torch's recurrent one, and its check at start-up."""

import pytest
import torch

from endstop.worker.cuda import delta_rule
from endstop.worker.cuda.inputs import Limits
from endstop.worker.cuda.kernels import delta_chunks
from endstop.worker.cuda.state import TritonState
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.model.program import DeltaWeights
from endstop.worker.model.state import TorchState
from endstop.worker.schedule.layout import DeltaShape, KvShape, StateLayout
from endstop.worker.schedule.recurrence import NO_STATE, Recurrence
from loadtest.gpu.delta_rule import compare_forms
from tests.worker.cuda.models import DEVICE, GPU, INTERPRETED
from tests.worker.cuda.test_kernels import begin, padded, randn

pytestmark = INTERPRETED
SHAPE = DeltaShape(key_heads=1, value_heads=2, key_size=12, value_size=8, conv_width=4)
# The interpreter doesn't round to TF32, so there the chunks can be held to float32's precision.
TOLERANCE = 1e-2 if GPU else 2e-5


@pytest.fixture(autouse=True)
def no_earlier_check():
    delta_rule.can_chunk.cache_clear()
    yield
    delta_rule.can_chunk.cache_clear()


@pytest.fixture
def launches(monkeypatch):
    """Gets the grid of each launch of `scan_chunks`."""
    grids, real = [], delta_chunks.scan_chunks

    class Counted:
        def __getitem__(self, grid):
            return grids.append(grid) or real[grid]

    monkeypatch.setattr(delta_chunks, "scan_chunks", Counted())
    return grids


def check_passes(shape, passes, inputs, rates, dtype=torch.float32, tolerance=TOLERANCE):
    """Each pass is a list of spans' lengths and recurrences. `inputs` makes `qkv` and `ba`."""
    torch.manual_seed(0)
    layout, heads = StateLayout.of({0: KvShape(1, 16)}, {1: shape}), shape.value_heads
    ours = TritonState(layout, 1, 3, 1, dtype, DEVICE, Limits(256, 3, 256))
    reference = TorchState(layout, 1, 3, torch.float32, DEVICE)
    if dtype == torch.float32:
        ours.chunked[1] = True
    for unused in (ours.states[1], ours.logs[1]):
        unused.fill_(torch.nan)
    shared = randn(shape.key_heads, 4, 2 * shape.key_size)
    conv = (
        shared.repeat_interleave(heads // shape.key_heads, 0),
        randn(heads, 4, shape.value_size),
    )
    weights = DeltaWeights(torch.cat(conv, 2), torch.tensor(rates, device=DEVICE), randn(heads))
    width = 2 * shape.key_heads * shape.key_size + heads * shape.value_size
    for spans in passes:
        batch = Batch.of([TokenSpan([0] * n, 0, [[0] * 9], 0, recurrence=r) for n, r in spans])
        qkv, ba = (each.to(dtype) for each in inputs(len(batch.tokens), width, 2 * heads))
        got = begin(ours, batch).delta_net(1, padded(qkv), padded(ba), weights)[: len(qkv)]
        expected = reference.begin(batch).delta_net(1, qkv.float(), ba.float(), weights)
        assert (got - expected).abs().max() <= tolerance * expected.abs().max()


def random_inputs(tokens, width, gates):
    return randn(tokens, width), randn(tokens, gates)


@pytest.mark.slow
def test_chunks_match_torch_through_ragged_spans_drafts_and_forks(launches):
    passes = (
        [(3, Recurrence(NO_STATE, 0, 0, 2)), (69, Recurrence(NO_STATE, 0, 1, 5))],
        [(33, Recurrence(1, 4, 2, 0)), (32, Recurrence(0, 0, 0, 0))],
        [(1, Recurrence(0, 0, 0, 0)), (33, Recurrence(1, 2, 1, 2)), (34, Recurrence(2, 0, 2, 1))],
        [(1, Recurrence(slot, slot // 2, slot, 0)) for slot in range(3)],
    )
    check_passes(SHAPE, passes, random_inputs, [0.01, 0.2])
    assert len(launches) == 3


def test_heads_share_their_keys_and_split_their_values_among_programs():
    passes = [[(64, Recurrence(NO_STATE, 0, 0, 0))], [(1, Recurrence(0, 0, 0, 0))]]
    check_passes(DeltaShape(2, 4, 20, 40, 4), passes, random_inputs, [0.01, 0.1, 1.0, 0.03])


def test_repeated_keys_and_huge_decays_lose_no_precision():
    def inputs(tokens, width, gates):
        ba = torch.full((tokens, gates), 9.0, device=DEVICE)  # Beta is nearly 1.
        ba[:, 2:] = -9
        ba[[3, 40], 3] = 1e4
        return randn(1, width) + 0.01 * randn(tokens, width), ba

    check_passes(SHAPE, [[(64, Recurrence(NO_STATE, 0, 0, 0))]], inputs, [1e-6, 16.0])


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [False, True])
def test_prompts_are_chunked_unless_the_check_fails(faulty, launches, monkeypatch, caplog):
    class Forgetful:
        def __getitem__(self, grid, real=delta_chunks.scan_chunks):
            return lambda *args, **named: (real[grid](*args, **named), args[3].mul_(0.9))

    if faulty:  # The fourth argument is the states.
        monkeypatch.setattr(delta_chunks, "scan_chunks", Forgetful())
    passes = [[(65, Recurrence(NO_STATE, 0, 0, 0))]]
    check_passes(SHAPE, passes, random_inputs, [0.01, 0.2], torch.float16, 1e-2)
    assert ("a token at a time" in caplog.text, len(launches)) == (faulty, 2 - faulty)


def test_float32_is_never_rounded_by_tensor_cores():
    assert not delta_rule.can_chunk(SHAPE, 3, torch.float32, DEVICE)


@pytest.mark.slow
def test_the_trial_at_full_size_passes_at_a_small_one():
    outcome = compare_forms(SHAPE._replace(value_heads=1), 32, 1, torch.float16, DEVICE)
    assert outcome.is_right
    assert outcome.error > 0
