"""The LM head, which computes only the logits that a row's mask allows when that is quicker.

Outside strings, a JSON document allows few tokens. A logit's value doesn't depend on which others
are computed, so no reply changes.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from endstop.worker.cpu.kernels.elementwise import Norm
from endstop.worker.cpu.kernels.jit import Floats, Records
from endstop.worker.cpu.kernels.matmul.linear import linear
from endstop.worker.cpu.kernels.matmul.matrix import padded
from endstop.worker.cpu.kernels.tile import COLUMNS
from endstop.worker.cpu.modules import KernelLinears
from endstop.worker.weights.matrix import Projection

_SPARSE = 1 / 4  # A mask is sparse if it touches less than this share of the panels.
_FREE_ROWS = 4  # Up to this many rows, the matmul is bound by reading the weights.


class PackedHead:
    def __init__(self, projection: Projection, norm: Norm, kernels: KernelLinears) -> None:
        self._packed, self._norm, self._kernels = kernels.pack(projection), norm, kernels
        self._width = padded(projection.matrix.shape[0])

    def logits(self, hidden: Floats, masks: Mapping[int, NDArray[np.int32]]) -> Floats:
        """Return logits padded to whole panels. A logit that a mask rules out may be 0."""
        (rows, panels), records = self._sparse(masks, len(hidden)), self._packed.records
        logits = np.empty((len(hidden), self._width), np.float32)
        if not rows:
            self._multiply(hidden, records, logits)
            return logits
        chosen = records.copy()
        chosen["chosen"], chosen["panels"] = panels.ctypes.data, len(panels)
        others = sorted(set(range(len(hidden))).difference(rows))
        dense = np.empty_like(logits[: len(others)])
        logits[others] = self._multiply(hidden[others], records, dense)
        logits[rows] = self._multiply(hidden[rows], chosen, np.zeros_like(logits[: len(rows)]))
        return logits

    def _multiply(self, x: Floats, records: Records, out: Floats) -> Floats:
        linear(x, self._norm, records, self._kernels.lora, out, False, self._kernels.work)
        return out

    def _sparse(
        self, masks: Mapping[int, NDArray[np.int32]], total: int
    ) -> tuple[list[int], NDArray[np.int64]]:
        """Return the rows worth computing separately, and the panels that any of them needs."""
        rows, needed, count = [], np.zeros(self._width // COLUMNS, bool), self._width // COLUMNS
        for row, mask in masks.items():
            by_panel = mask.view(f"u{COLUMNS // 8}")[:count] != 0
            if np.count_nonzero(by_panel) < _SPARSE * count:
                rows.append(row)
                needed[: len(by_panel)] |= by_panel
        panels = np.flatnonzero(needed)
        apart = _cost(total - len(rows)) + _cost(len(rows)) * len(panels) / count
        return rows if apart < 0.9 * _cost(total) else [], panels


def _cost(rows: int) -> int:
    return max(rows, _FREE_ROWS) if rows else 0
