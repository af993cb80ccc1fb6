"""Platt scaling: a logistic regression from the model's confidence to whether a value is right."""

from collections.abc import Sequence

import numpy as np

from endstop.fitting.calibration.thresholds import Judged
from endstop.gateway.tasks.calibration import field_name, log_odds
from endstop.gateway.tasks.task import Scale

_FEWEST_VALUES = 10
_LEAST_SLOPE = 0.05
"""A positive slope keeps the order of a field's values."""
_PRIORS = (4.0, 0.25, 4.0)
"""The precisions that hold the slope near 1, and the intercept and each field's offset near 0."""
_ITERATIONS = 50


def fit_scale(values: Sequence[Judged]) -> Scale | None:
    if len(values) < _FEWEST_VALUES:
        return None
    names = [field_name(each.pointer) for each in values]
    fields = {name: at for at, name in enumerate(dict.fromkeys(names))}
    inputs = np.zeros((len(values), 2 + len(fields)))
    inputs[:, 0], inputs[:, 1] = [log_odds(each.confidence) for each in values], 1
    inputs[np.arange(len(values)), [2 + fields[name] for name in names]] = 1
    right = np.array([each.right for each in values], float)
    prior, precision = np.eye(inputs.shape[1])[0], np.repeat(_PRIORS, (1, 1, len(fields)))
    weights = np.zeros_like(prior)
    for _ in range(_ITERATIONS):
        chances = (1 + np.tanh(inputs @ weights / 2)) / 2
        gradient = inputs.T @ (chances - right) + precision * (weights - prior)
        hessian = (inputs.T * chances * (1 - chances)) @ inputs + np.diag(precision)
        # Half steps keep Newton's method from overshooting where nearly every value is right.
        weights -= np.linalg.solve(hessian, gradient) / 2
    slope, intercept, *offsets = weights.tolist()
    return Scale(
        slope=max(slope, _LEAST_SLOPE),
        intercept=intercept,
        offsets=dict(zip(fields, offsets, strict=True)),
    )
