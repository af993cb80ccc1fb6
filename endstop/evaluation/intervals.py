"""A share with its 95% confidence interval, where each row holds several of the things counted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)
_PRIOR_ROWS = 4
"""A few rows can't show how far a row's values err together, so this many assume the worst."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def share(rows: Iterable[tuple[float, float]]) -> Estimate:
    """Each row is a part and its whole. A share of nothing is 0, and might be anything.

    This is Wilson's score interval at the effective sample size of a cluster sample, so values
    that are right or wrong together don't narrow it. With one thing in each row it is Wilson's own.
    """
    counted = [(part, whole) for part, whole in rows if whole]
    if not (total := sum(whole for _, whole in counted)):
        return Estimate(0, 0, 1)
    value = sum(part for part, _ in counted) / total
    # `inverse` is 1 over the effective sample size. `worst` is what it would be if every row were
    # wholly right or wholly wrong.
    inverse = worst = sum(whole**2 for _, whole in counted) / total**2
    if 0 < value < 1:
        variance = sum((part - value * whole) ** 2 for part, whole in counted) / total**2
        seen = max(variance / (value * (1 - value)), min(1 / total, worst))
        inverse = (len(counted) * seen + _PRIOR_ROWS * worst) / (len(counted) + _PRIOR_ROWS)
    pull = _Z**2 * inverse
    centre = (value + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    return Estimate(value, min(max(centre - reach, 0), value), max(min(centre + reach, 1), value))
