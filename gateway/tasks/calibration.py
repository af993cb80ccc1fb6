"""Applies a task's calibration to a value's report."""

import math
import re

from endstop.gateway.protocol.reply_bodies import FieldReport
from endstop.gateway.tasks.task import Calibration, Scale

_INDEX = re.compile(r"/\d+(?=/|$)")
_MARGIN = 1e-6
"""Confidences are kept this far from 0 and 1, where the log-odds are infinite."""


def field_name(pointer: str) -> str:
    return _INDEX.sub("/*", pointer)


def log_odds(confidence: float) -> float:
    bounded = min(max(confidence, _MARGIN), 1 - _MARGIN)
    return math.log(bounded / (1 - bounded))


def scaled(scale: Scale, pointer: str, confidence: float) -> float:
    offset = scale.offsets.get(field_name(pointer), 0)
    return (1 + math.tanh((scale.slope * log_odds(confidence) + scale.intercept + offset) / 2)) / 2


def calibrated(report: FieldReport, calibration: Calibration, is_closed: bool) -> FieldReport:
    """A value that the mask forced or that closing wrote needs review at any confidence."""
    result, confidence = report.copy(), report["confidence"] or 0.0
    if is_closed or "overruled" in report or confidence < calibration.review_below:
        result["review"] = True
    if calibration.scale:
        result["confidence"] = scaled(calibration.scale, report["pointer"], confidence)
    return result
