"""Each Triton kernel against plain torch."""

import random

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from endstop.worker.cuda.inputs import BUCKETS, NO_SLOT, Limits, padded_size
from endstop.worker.cuda.kernels.elementwise import gate, normalise
from endstop.worker.cuda.matmul import experts, products
from endstop.worker.cuda.matmul.linears import TritonLinears
from endstop.worker.cuda.matmul.stack import Stack
from endstop.worker.cuda.state import TritonPass, TritonState
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.model.program import GELU_TANH, SILU, DeltaWeights, Glu, Norm, Routing
from endstop.worker.model.state import AttentionParams, TorchState
from endstop.worker.schedule.layout import NO_WINDOW, DeltaShape, KvShape, StateLayout
from endstop.worker.schedule.pages import PAGE, pages_for
from endstop.worker.schedule.recurrence import NO_STATE, Recurrence
from endstop.worker.weights.matrix import Projection, Quantised
from tests.worker.cpu.test_kernels import random_matrix
from tests.worker.cuda.models import DEVICE, GPU, INTERPRETED
from tests.worker.model.families import mostly_slow

pytestmark = INTERPRETED
# The interpreter computes with NumPy, which has no bfloat16.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2} | ({torch.bfloat16: 8e-2} if GPU else {})
LIMITS = Limits(1024, 5, 1024)
KINDS = ["dense", "int4", "int8", "fp8", "mxfp4"]
every_type = pytest.mark.parametrize("dtype", mostly_slow(TOLERANCES, [torch.float16]), ids=str)
every_kind = pytest.mark.parametrize("kind", mostly_slow(KINDS, ["int4"]))


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def assert_close(got, expected, dtype):
    tolerance = TOLERANCES[dtype] * max(float(expected.abs().max()), 1)
    torch.testing.assert_close(got.float(), expected.float(), atol=tolerance, rtol=0)


def random_projection(kind, dtype, outputs, inputs, group, shuffled, biased):
    """With a function that applies it in float64."""
    matrix, weight = random_matrix(
        dtype if kind == "dense" else kind, outputs, inputs, group, shuffled
    )
    if isinstance(matrix, Quantised):
        fields = vars(matrix).items()
        matrix = Quantised(**{n: v.to(DEVICE) if torch.is_tensor(v) else v for n, v in fields})
    else:
        matrix = matrix.to(DEVICE)
    bias = randn(outputs, dtype=dtype) if biased else None
    weight = weight.to(DEVICE)
    return Projection(matrix, bias), lambda x: x.double() @ weight.T + (bias if biased else 0)


def begin(state, batch):
    packing = state.packing(padded_size(len(batch.tokens)))
    return TritonPass(state, packing.parts(state.pack(batch).to(DEVICE)))


def padded(x):
    return torch.cat((x, x.new_zeros(padded_size(len(x)) - len(x), *x.shape[1:])))


@every_type
@pytest.mark.parametrize("width", [72, 2500])
def test_norms_and_gates_match_torch(dtype, width):
    x, up, out = randn(3, 5, width, dtype=dtype)
    for run in (width, width // 4):
        gains = randn(run)
        normalise(x, out, Norm(gains, 1e-5))
        normed = torch.nn.functional.rms_norm(x.float().view(5, -1, run), (run,), gains, 1e-5)
        assert_close(out, normed.flatten(1), dtype)
    for glu in (SILU, GELU_TANH, Glu(1.702, limit=1, shift=1)):
        gate(up, x, out, glu)
        assert_close(out, glu(x.float(), up.float()), dtype)
    gate(up, x[:, :1], out, None)
    assert_close(out, up * x[:, :1].float().sigmoid(), dtype)


@every_type
@every_kind
@settings(max_examples=5)
@example(products.MOST_PACKED_ROWS + 1, 75, 70, 32, True, True, None)
@example(70, 150, 20, 128, False, False, 2)
@given(
    st.integers(1, 40),
    st.integers(1, 200),
    st.integers(1, 140),
    st.sampled_from([16, 32, 96, 128, 1024]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 1, 3]),
)
def test_a_product_matches_torch(kind, dtype, rows, pairs, outputs, group, shuffled, add, splits):
    torch.manual_seed(rows)
    projection, exact = random_projection(kind, dtype, outputs, 2 * pairs, group, shuffled, not add)
    x, stack = randn(rows, 2 * pairs + 6, dtype=dtype)[:, :-6], Stack.of(projection, dtype, DEVICE)
    for out_type in {dtype, torch.float32}:
        before = randn(rows, outputs + 3, dtype=out_type)
        out = before.clone()
        products.product(x, stack, out[:, :outputs], add, splits)
        assert_close(out[:, :outputs], exact(x) + before[:, :outputs] * add, dtype)
        assert torch.equal(out[:, outputs:], before[:, outputs:])


@every_kind
@pytest.mark.parametrize("tokens", [1, 21])
def test_grouped_experts_match_a_loop_and_skip_padding(kind, tokens):
    torch.manual_seed(tokens)
    count, dtype, shapes = 8, torch.float16, ((64, 48), (48, 32))
    made = [
        [random_projection(kind, dtype, *shape, 16, number % 2, True) for shape in shapes]
        for number in range(count)
    ]
    stored = [(gate_up[0], down[0]) for gate_up, down in made]
    layer = experts.read_experts(stored, count, SILU, TritonLinears(DEVICE, dtype))
    assert isinstance(layer, experts.GroupedExperts)

    x, logits = randn(tokens + 1, 48, dtype=dtype), randn(tokens + 1, count)
    slots = torch.tensor([*range(tokens), NO_SLOT], dtype=torch.int32, device=DEVICE)
    routing = Routing(1 + (tokens > 1), torch.ones(count, device=DEVICE))
    chosen, weights = experts.choose(logits, slots, routing)
    experts.combine(layer(x, chosen), weights, out := torch.zeros_like(x, dtype=torch.float32))

    best = logits.topk(routing.top_k)
    for token in range(tokens):
        parts = [made[number] for number in best.indices[token].tolist()]
        results = [down(SILU(*gate_up(x[token]).chunk(2))) for (_, gate_up), (_, down) in parts]
        expected = best.values[token].softmax(0).double() @ torch.stack(results)
        assert_close(out[token], expected, dtype)
    assert chosen[-routing.top_k :].min() >= count


def test_a_product_that_fails_its_check_gives_way_to_plain_torch(monkeypatch, caplog):
    monkeypatch.setattr(products, "product", lambda x, stack, out, *_, **__: out.zero_())
    projection, exact = random_projection("int4", torch.float32, 20, 64, 32, True, True)
    linear, x = TritonLinears(DEVICE, torch.float32).linear(projection), randn(3, 64)
    assert "Running int4 weights in plain torch" in caplog.text
    assert_close(linear(x), exact(x), torch.float32)


@every_type
@settings(max_examples=6)
@example([(300, 1)], 1, 4, 128, NO_WINDOW, 0.0, True)
@example([(150, 6), (15, 2)], 2, 3, 80, 70, 3.0, False)
@example([(200, 40), (9, 1)], 1, 4, 16, NO_WINDOW, 0.0, True)
@example([(0, 520)], 1, 2, 16, 100, 0.0, False)
@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(1, 12)), min_size=1, max_size=3),
    st.integers(1, 2),
    st.sampled_from([1, 7, 20]),
    st.sampled_from([8, 64, 256]),
    st.sampled_from([1, 20, NO_WINDOW]),
    st.sampled_from([0.0, 3.0]),
    st.booleans(),
)
def test_attention_matches_torch(dtype, sequences, kv_heads, group, size, window, softcap, sinks):
    torch.manual_seed(size)
    needs = [pages_for(past + new) for past, new in sequences]
    free = random.Random(0).sample(range(sum(needs)), sum(needs))
    layout, heads = StateLayout.of({0: KvShape(kv_heads, size, window)}, {}), kv_heads * group
    ours = TritonState(layout, sum(needs), 0, heads, dtype, DEVICE, LIMITS)
    reference = TorchState(layout, sum(needs), 0, torch.float32, DEVICE)
    spans = [
        TokenSpan([0] * new, past, [[free.pop() for _ in range(need)]], 0)
        for (past, new), need in zip(sequences, needs, strict=True)
    ]
    ours.pages.fill_(torch.nan)  # what a failed request may leave behind
    [past] = Batch.of([TokenSpan([0] * span.start, 0, span.tables, 0) for span in spans]).slots
    ours.kv[0][past // PAGE, :, past % PAGE] = randn(len(past), 2, kv_heads, size, dtype=dtype)
    reference.pages.copy_(ours.pages)

    batch = Batch.of(spans)
    count, params = (
        len(batch.tokens),
        AttentionParams(2 / size**0.5, softcap, randn(heads) if sinks else None),
    )
    query, key, value = (randn(count, n, size, dtype=dtype) for n in (heads, kv_heads, kv_heads))
    fast, plain = begin(ours, batch), reference.begin(batch)
    fast.write(0, padded(key), padded(value))
    plain.write(0, key, value)
    got = fast.attend(0, padded(query), params)[:count]
    assert_close(got, plain.attend(0, query.float(), params), dtype)
    torch.testing.assert_close(ours.pages.float(), reference.pages, equal_nan=True)


def test_the_delta_net_matches_torch_through_drafts_and_forks():
    torch.manual_seed(0)
    shape = DeltaShape(key_heads=1, value_heads=2, key_size=12, value_size=20, conv_width=4)
    layout = StateLayout.of({0: KvShape(1, 16)}, {1: shape})
    ours = TritonState(layout, 1, 3, 1, torch.float32, DEVICE, LIMITS)
    reference = TorchState(layout, 1, 3, torch.float32, DEVICE)
    for unused in (ours.states[1], ours.logs[1]):
        unused.fill_(torch.nan)
    shared = randn(1, 4, 24).expand(2, 4, 24)
    weights = DeltaWeights(torch.cat((shared, randn(2, 4, 20)), 2), randn(2).abs() / 9, randn(2))
    for spans in (
        [(9, Recurrence(NO_STATE, 0, 0, 5)), (1, Recurrence(NO_STATE, 0, 1, 0))],
        [(2, Recurrence(0, 3, 2, 1)), (4, Recurrence(1, 0, 1, 3))],
        [(1, Recurrence(0, 5, 0, 0)), (3, Recurrence(1, 0, 1, 2)), (1, Recurrence(2, 1, 2, 0))],
        [(1, Recurrence(0, 0, 2, 1)), (1, Recurrence(1, 1, 1, 1))],  # nothing but a draft
        [(1, Recurrence(2, 1, 2, 1)), (2, Recurrence(1, 0, 1, 0))],
    ):
        batch = Batch.of([TokenSpan([0] * n, 0, [[0]], 0, recurrence=each) for n, each in spans])
        qkv, ba = randn(len(batch.tokens), 64), randn(len(batch.tokens), 4)
        got = begin(ours, batch).delta_net(1, padded(qkv), padded(ba), weights)[: len(qkv)]
        assert_close(got, reference.begin(batch).delta_net(1, qkv, ba, weights), torch.float32)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 200)), min_size=1, max_size=5))
def test_a_padded_batch_finds_each_tokens_page_and_has_no_slot_for_padding(sequences):
    batch = Batch.of(
        [
            TokenSpan(
                [7] * new,
                past,
                [range(at, at + pages_for(past + new)) for at in (20 * index, 99)],
                1,
            )
            for index, (past, new) in enumerate(sequences)
        ]
    )
    count, size = len(batch.tokens), padded_size(len(batch.tokens))
    assert size in BUCKETS or size == count > BUCKETS[-1]
    assert count <= size <= max(count + 15, count * 9 / 8)
    layout = StateLayout.of({0: KvShape(1, 16), 1: KvShape(1, 16, 20)}, {})
    state = TritonState(layout, 1, 0, 3, torch.float16, DEVICE, LIMITS)
    inputs, owners = (
        begin(state, batch).inputs,
        batch.bounds.searchsorted(range(count), "right") - 1,
    )
    blocks = [part for _, tiled, *others in inputs.blocks.values() for part in (*tiled, *others)]
    arrays = (inputs.tokens, inputs.rope_positions, *inputs.slots, *inputs.table_starts, *blocks)
    assert all(part.data_ptr() % 16 == 0 for part in arrays)
    for group, slots in enumerate(batch.slots):
        assert inputs.slots[group].tolist() == [*slots, *[NO_SLOT] * (size - count)]
        places = inputs.table_starts[group].cpu().numpy()[owners] + batch.positions // PAGE
        assert state.tables.values[places].tolist() == list(slots // PAGE)
