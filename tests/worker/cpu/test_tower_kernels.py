"""The tower's integer kernels against float64, at sizes that cross every tile, chunk and part."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from endstop.worker.cpu.tower.jobs import Jobs, LayerNorm

seeded = settings(max_examples=30, deadline=None, derandomize=True)
sizes, thread_counts = st.integers(1, 150), st.sampled_from([1, 2, 7])


def jobs_of(threads=2):
    torch.manual_seed(0)
    return Jobs(threads, lambda: None)


def assert_product_is_close(jobs, x, weight):
    """Rounding moves a vector by under 1/30000 of its length for the root of each input."""
    got = jobs.project(x, jobs.pack(weight[None]))
    x, weight = x.double(), weight.double()
    bound = x.norm(dim=1)[:, None] * weight.norm(dim=1) * (x.shape[1] ** 0.5 + 1) / 15_000
    assert ((got - x @ weight.T).abs() <= bound).all()


@seeded
@given(sizes, sizes, sizes, thread_counts, st.sampled_from([1e-12, 1, 1e4, 1e15]))
@example(70, 4304, 33, 2, 1e4)
def test_a_product_is_close_whatever_its_outliers(rows, inputs, outputs, threads, outlier):
    jobs, x, weight = jobs_of(threads), torch.randn(rows, inputs), torch.randn(outputs, inputs)
    x[::3, inputs // 2] *= outlier
    weight[::2, 0] *= outlier
    assert_product_is_close(jobs, x, weight)


@pytest.mark.parametrize("inputs", [1, 2, 8, 9, 64, 1000, 12288])
def test_parallel_vectors_overflow_no_sum(inputs):
    jobs, ones = jobs_of(), torch.ones(inputs)
    x = torch.stack((ones, -ones, 0 * ones, torch.randn(inputs), torch.eye(1, inputs)[0]))
    assert_product_is_close(jobs, x, x)


@seeded
@given(sizes, st.integers(8, 150), sizes, thread_counts)
def test_an_mlp_with_its_norm_and_residual_matches_torch(rows, width, hidden, threads):
    jobs, x, norm = jobs_of(threads), torch.randn(rows, width) * 9 + 5, torch.randn(2, width)
    up, down = torch.nn.Linear(width, hidden), torch.nn.Linear(hidden, width)
    with torch.inference_mode():
        up.bias[0], up.bias[-1] = -1e6, 30  # GELU's two tails
        first, second = (jobs.pack(each.weight[None], each.bias) for each in (up, down))
        got = jobs.project(x, first, second, LayerNorm(norm, 0.1), x)
        inner = up(functional.layer_norm(x, (width,), *norm, eps=0.1))
        expected = down(functional.gelu(inner, approximate="tanh"))
    assert (got - x - expected).norm() < 5e-4 * expected.norm()


@seeded
@given(sizes, st.sampled_from([2, 16, 64, 72]), st.sampled_from([1, 3]), st.sampled_from([0.1, 5]))
@example(1024, 64, 1, 0.125)
@example(2100, 72, 3, 1.0)
def test_attention_matches_torch(patches, size, group, scale):
    jobs = jobs_of()
    q, (k, v) = torch.randn(patches, 2 * group, size), torch.randn(2, patches, 2, size)
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    v[:, :, 0] *= 1e5  # Each channel has a scale of its own, so this one spoils no other.
    expected = functional.scaled_dot_product_attention(
        q[None].double(), k[None].double(), v[None].double(), scale=scale, enable_gqa=True
    )[0].transpose(0, 1)
    errors = (jobs.attend(q, k, v, scale) - expected).norm(dim=(0, 1))
    assert (errors < 3e-3 * expected.norm(dim=(0, 1))).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_or_an_infinity_reaches_its_own_results_and_no_others(bad):
    jobs, x = jobs_of(), torch.randn(9, 40)
    matrix, x[5, 39] = jobs.pack(torch.randn(1, 40, 40)), bad
    for out in (jobs.project(x, matrix), jobs.project(x, matrix, matrix)):
        assert not out[5].isfinite().any()
        assert out.isfinite().sum() == 8 * 40
    for part, spoilt in enumerate([(3, 1), (slice(None), 1), (slice(None), 1, 7)]):
        qkv, expected = torch.randn(3, 2, 1030, 16), torch.ones(1030, 2, 16, dtype=torch.bool)
        qkv[part, 1, 3, 7], expected[spoilt] = bad, False
        assert torch.equal(jobs.attend(*qkv, 0.25).isfinite(), expected)


def test_the_number_of_threads_changes_no_bit():
    def results(jobs):
        out = jobs.project(torch.randn(131, 50), jobs.pack(torch.randn(1, 48, 50)))
        return jobs.attend(*out.view(131, 3, 2, 8).permute(1, 2, 0, 3), 0.1)

    assert torch.equal(results(jobs_of(1)), results(jobs_of(7)))


def test_rows_of_another_width_or_dtype_are_refused():
    jobs = jobs_of()
    matrix = jobs.pack(torch.ones(1, 8, 8))
    for x in (torch.ones(4, 16), torch.ones(4, 8, dtype=torch.bfloat16)):
        with pytest.raises(ValueError, match="float32 rows of 8"):
            jobs.project(x, matrix)
