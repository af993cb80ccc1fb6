"""Sampling on a GPU: two uploads and one kernel, besides any penalties."""

from collections.abc import Sequence

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from endstop.worker.cuda.kernels import sampling as kernels
from endstop.worker.decode.penalties import Adjustments, adjusted
from endstop.worker.decode.rows import GREEDY_BELOW, HUGE, SamplingRow
from endstop.worker.decode.sampler import Sampler
from endstop.worker.model.transfer import upload

_TILE = 8192


class TritonSampler(Sampler):
    def sample(self, logits: torch.Tensor, rows: Sequence[SamplingRow]) -> torch.Tensor:
        masks, settings, adjustments = self.send(rows)
        tiles = cdiv(self._width, _TILE)
        scratch = logits.new_empty(len(rows), tiles * _TILE)
        tokens = logits.new_empty(len(rows), dtype=torch.int64)
        with adjusted(logits, adjustments):
            kernels.sample[(len(rows),)](
                *(logits, masks, settings, scratch, tokens),
                *(logits.stride(0), masks.stride(0), self._width, _TILE, next_power_of_2(tiles)),
                num_warps=16,
            )
        return tokens

    def send(self, rows: Sequence[SamplingRow]) -> tuple[torch.Tensor, torch.Tensor, Adjustments]:
        """Upload the rows' masks, sampling parameters and penalties."""
        masks, settings, width = [self._usable], list[float](), self._width
        numbers = {id(None): 0}  # Replies at one place in a grammar share a mask.
        for row in rows:
            s, number = row.sampling, numbers.setdefault(id(row.mask), len(masks))
            if row.mask is not None and number == len(masks):
                masks.append(row.mask[: len(self._usable)])
            temperature = 0 if s.temperature < GREEDY_BELOW else min(s.temperature, HUGE)
            top_k = s.top_k if 0 < s.top_k < width else 0
            settings += (temperature, s.min_p, top_k, s.top_p, row.uniform, number)
        # Masks are megabytes, so they are gathered straight into the memory that the device reads.
        shape, pinned = (len(masks), len(self._usable)), self._device.type == "cuda"
        stacked = torch.empty(shape, dtype=torch.int32, pin_memory=pinned)
        np.concatenate(masks, out=stacked.numpy().reshape(-1))
        uploads = upload(stacked, self._device), self._tensor(settings, np.float64)
        return *uploads, self._penalties.prepare(rows)
