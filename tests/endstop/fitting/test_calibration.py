"""Review thresholds in simulation and against SciPy, and Platt scaling against scikit-learn."""

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression

from endstop.fitting.calibration.scaling import fit_scale
from endstop.fitting.calibration.thresholds import (
    CONFIDENCE,
    REVIEW_ALL,
    Judged,
    design_effect,
    fewest_values,
    review_threshold,
)
from endstop.gateway.tasks.calibration import log_odds, scaled


def judged(confidences, right, fields=1, pointer="/a"):
    pairs = enumerate(zip(confidences, right, strict=True))
    return [Judged(at // fields, pointer, float(c), bool(r), False, False) for at, (c, r) in pairs]


@pytest.mark.parametrize("max_error", [0.02, 0.05, 0.2])
@pytest.mark.parametrize("count", [10, 44, 45, 77, 200, 1000])
def test_tied_values_pass_exactly_when_the_binomial_test_does(count, max_error):
    for wrong in range(0, count, 1 + count // 100):
        values = judged([0.9] * count, [at >= wrong for at in range(count)])
        passes = binom.cdf(wrong, count, max_error) <= 1 - CONFIDENCE
        assert review_threshold(values, max_error) == (0.9 if passes else REVIEW_ALL)
        if not passes:
            break


@pytest.mark.parametrize(("fields", "together"), [(1, False), (4, False), (4, True)])
@pytest.mark.parametrize(("floor", "slope"), [(0.055, 0), (0.09, 0), (0.04, 0.1), (0, 0.3)])
def test_the_error_rate_is_exceeded_no_more_often_than_stated(floor, slope, fields, together):
    """A value of confidence c is wrong with the chance floor + slope * (1 - c)."""
    random, exceeded, shares = np.random.default_rng(0), [], []
    for _ in range(100):
        draws = random.random((2, 120, 1 if together else fields))
        confidences, luck = np.broadcast_to(draws, (2, 120, fields)).reshape(2, -1)
        right = luck > floor + slope * (1 - confidences)
        share = max(1 - review_threshold(judged(confidences, right, fields), 0.05), 0)
        exceeded.append(share > 0 and floor + slope * share / 2 > 0.05)
        shares.append(share)
    assert np.mean(exceeded) <= 1 - CONFIDENCE + 0.04
    if not floor and fields > 1 and not together:
        assert np.mean(shares) > 0.03


def test_a_good_model_with_many_rows_needs_little_review():
    random = np.random.default_rng(0)
    confidences = random.beta(8, 0.5, 2000)
    values = judged(confidences, random.random(2000) < confidences)
    assert np.mean(confidences >= review_threshold(values, 0.05)) > 0.85


def test_a_row_with_no_errors_to_go_by_counts_as_one_value():
    values = judged([1] * 176, [True] * 176, fields=4)
    assert design_effect(values) == pytest.approx(4)
    assert (fewest_values(values, 0.05), review_threshold(values, 0.05)) == (180, REVIEW_ALL)


def test_the_scale_is_the_logistic_regression_of_many_values():
    random = np.random.default_rng(0)
    odds, is_hard = random.normal(3, 3, 6000), np.arange(6000) >= 3000
    confidences = 1 / (1 + np.exp(-odds))
    right = random.random(6000) < 1 / (1 + np.exp(-(0.5 * odds - is_hard)))
    pointers = ["/hard/3" if each else "/easy" for each in is_hard]
    scale = fit_scale(
        judged(confidences[:3000], right[:3000], pointer="/easy")
        + judged(confidences[3000:], right[3000:], pointer="/hard/0")
    )
    inputs = np.column_stack([[log_odds(each) for each in confidences], is_hard])
    expected = LogisticRegression(C=1e6).fit(inputs, right).predict_proba(inputs)[:, 1]
    found = [scaled(scale, *pair) for pair in zip(pointers, confidences, strict=True)]
    assert found == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("right", [True, False])
def test_values_that_all_agree_still_give_a_scale_that_keeps_their_order(right):
    scale = fit_scale(judged(np.linspace(0, 1, 30), [right] * 30))
    low, high = (scaled(scale, "/a", each) for each in (0.4, 0.6))
    assert (0.8 < low < high < 1) if right else (0 < low < high < 0.2)
