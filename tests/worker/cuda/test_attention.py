"""Attention over FP8 pages and over shared prefixes, against plain torch."""

import itertools

import pytest
import torch

from endstop.contract.request import BeamOptions
from endstop.worker.cuda import shared_prefixes as sharing
from endstop.worker.cuda.inputs import Limits
from endstop.worker.cuda.state import TritonState
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.model.state import FP8, AttentionParams, TorchState
from endstop.worker.schedule.layout import NO_WINDOW, KvShape, StateLayout
from endstop.worker.schedule.pages import PAGE, pages_for
from tests.worker.cuda.models import DEVICE, GPU, INTERPRETED, models
from tests.worker.cuda.test_kernels import assert_close, begin, every_type, padded, randn
from tests.worker.engines import core_for, empty_cache, greedy, run
from tests.worker.model.agreement import ASCII, random_prompts
from tests.worker.model.test_fp8_cache import with_scales

pytestmark = INTERPRETED
LIMITS = Limits(64, 16, 256)


@pytest.fixture(autouse=True)
def short_prefixes(monkeypatch):
    monkeypatch.setattr(sharing, "_FEWEST_PAGES", 1)


def states(shape, pages, heads, dtype, stored, scales=(1.0, 1.0)):
    layout = StateLayout({0: shape}, ((0,),), {}, kv_scales={0: scales})
    ours = TritonState(layout, pages, 0, heads, dtype, DEVICE, LIMITS, stored)
    return ours, TorchState(layout, pages, 0, stored or torch.float32, DEVICE)


def test_fp8_is_rounded_as_torch_rounds_it_and_saturates():
    numbers = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    near_ties = [ties.nextafter(torch.tensor(limit)) for limit in (0.0, 1e9)]
    extremes = torch.tensor([1e-40, 1e-30, 464, 480, 1e30, torch.inf, torch.nan])
    x = torch.cat((numbers, ties, *near_ties, extremes))
    x = torch.cat((x, -x)).view(8, 1, 128).to(DEVICE)
    ours, _ = states(KvShape(1, 128), 1, 1, torch.float32, FP8, (0.25, 2.0))
    begin(ours, Batch.dummy(8)).write(0, x * 0.25, x * 2)
    expected = x.clamp(-448, 448).to(FP8).float().expand(2, -1, -1, -1)
    torch.testing.assert_close(
        ours.kv[0][0, :, :8].float(), expected, atol=0, rtol=0, equal_nan=True
    )


@every_type
def test_every_fp8_number_is_read_exactly(dtype):
    """A token that sees only itself gets its own value."""
    ours, _ = states(KvShape(2, 128), 1, 2, dtype, FP8)
    numbers = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(FP8).view(1, 2, 128)
    ours.kv[0][0, 0, :1], ours.kv[0][0, 1, :1] = 0, numbers
    got = begin(ours, Batch.dummy(1)).attend(0, randn(1, 2, 128, dtype=dtype), AttentionParams(1))
    torch.testing.assert_close(got, numbers.to(dtype), atol=0, rtol=0, equal_nan=True)


def branching(sequences, window=NO_WINDOW):
    """Each sequence is (path, cached tokens, new tokens), with a letter for each page that it may
    share. It returns a batch and its count of pages. Page 0 is for entries that have slid away."""
    numbers, pages, spans = itertools.count(1), {}, []
    for path, past, new in sequences:
        shared = [path[: index + 1] for index in range(min(len(path), past // PAGE))]
        table = [pages.setdefault(each, next(numbers)) for each in shared]
        table += itertools.islice(numbers, pages_for(past + new) - len(table))
        unseen = max(past + 1 - window, 0) // PAGE
        spans.append(TokenSpan([0] * new, past, [table, [0] * unseen + table[unseen:]], 0))
    return Batch.of(spans), next(numbers)


BEAMS = [("aaaaab", 97, 1), ("aaaaab", 97, 1), ("aaaaac", 100, 3), ("", 40, 1)]
# The pass is large enough for wide blocks. The last span is a prompt, which reads alone.
MIXED = [*BEAMS, *(("aad", 50 + 9 * n, 1 + n) for n in range(7)), ("aaaaab", 96, 20)]


@every_type
@pytest.mark.parametrize(
    ("sequences", "window", "sinks", "stored"),
    [
        (BEAMS, NO_WINDOW, True, None),
        (BEAMS, 21, False, FP8),
        (MIXED, NO_WINDOW, False, FP8),
        (MIXED, 60, True, None),
    ],
)
def test_shared_prefixes_match_torch(dtype, sequences, window, sinks, stored):
    torch.manual_seed(0)
    (batch, pages), shape = branching(sequences, window), KvShape(1, 24, window)
    # The layer that runs is in the second group, and the prefixes are found in the first.
    layout = StateLayout({0: KvShape(1, 24), 1: shape}, ((0,), (1,)), {}, {}, {1: (0.25, 2.0)})
    ours = TritonState(layout, pages, 0, 3, dtype, DEVICE, LIMITS, stored)
    reference = TorchState(layout, pages, 0, stored or torch.float32, DEVICE)
    ours.pages.copy_(randn(*ours.pages.shape))
    ours.pages[0] = torch.nan
    reference.pages.copy_(ours.pages)

    count, params = len(batch.tokens), AttentionParams(0.4, 5.0, randn(3) + 2 if sinks else None)
    query, key, value = (randn(count, heads, 24, dtype=dtype) for heads in (3, 1, 1))
    fast, plain = begin(ours, batch), reference.begin(batch)
    assert fast.inputs.blocks[shape].readers.any()
    fast.write(1, padded(key), padded(value))
    plain.write(1, key, value)
    got = fast.attend(1, padded(query), params)[:count]
    assert_close(got, plain.attend(1, query.float(), params), dtype)


@pytest.mark.parametrize("name", ["gemma4-small", "gpt2"])
def test_a_model_with_scales_agrees_on_forks_over_fp8_pages(name, tiny_model, tmp_path):
    folder = with_scales(tiny_model(name), tmp_path / "scaled")
    ours, reference = models(folder, kv_cache_dtype="fp8")
    assert ours.state.pages.dtype == FP8
    groups, [prompt] = range(len(ours.state.layout.groups)), random_prompts(16)
    first = [TokenSpan(prompt, 0, [[4 * group] for group in groups], 1)]
    forks = [
        TokenSpan([fork], 16, [[4 * group, 4 * group + fork] for group in groups], 1)
        for fork in (1, 2, 3)
    ]
    for batch in map(Batch.of, (first, forks)):
        # A number that is nearly a tie may round the other way, and a GPU's sums differ more.
        torch.testing.assert_close(
            ours.forward(batch), reference.forward(batch), atol=0.1 if GPU else 0.01, rtol=0
        )


@pytest.mark.parametrize("name", ["gemma2", "mistral"])
def test_what_the_schedulers_tables_share_is_the_same_tokens(name, tiny_model, monkeypatch):
    """With hits, forks, beams, sliding windows, preemption and passes that are launched ahead."""
    core = core_for(tiny_model(name), cpu_kernels="off", drafts=False, max_num_batched_tokens=64)
    core._backend.asynchronous = True
    state, forward, lengths = core.model.state, core.model.forward, set()

    def checked(batch):
        starts = batch.positions[batch.bounds[:-1]]
        for spans, end in sharing.shared_prefixes(batch, state.layout.windows):
            lengths.add(end)
            assert end <= starts[spans].min()
            for layer, shape in state.layout.kv.items():
                earliest, group = min(spans, key=starts.__getitem__), state.groups[layer]
                for span in spans:
                    seen = slice(max(starts[span] + 1 - shape.window, 0) // PAGE, end // PAGE)
                    own, used = (list(batch.tables[each][group][seen]) for each in (span, earliest))
                    torch.testing.assert_close(state.kv[layer][own], state.kv[layer][used])
        return forward(batch)

    monkeypatch.setattr(core.model, "forward", checked)
    instruction, *documents = random_prompts(17, 1, 16, 35)
    requests = [greedy(instruction + each, 12, choices=(0, 1, 2)) for each in documents]
    beams = {"choices": (0, 1, 2), "beam_search": BeamOptions(), "sampling": ASCII}
    for pages in (128, 12):
        empty_cache(core, pages)
        results = run(core, *requests, greedy(instruction, 20, **beams))
        assert [each.error for each in results] == [None] * 4
    assert core.scheduler.preemptions
    assert lengths == ({16} if name == "mistral" else {16, 32, 48})
