"""Copies between the host and a device, none of which makes the host wait for the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Pin the tensor first, or the copy would make the host wait for the device's whole queue."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def upload_into(target: torch.Tensor, tensor: torch.Tensor) -> None:
    """Queue a copy to a fixed address. Work that is already queued still reads the old values.

    Torch doesn't reuse the pinned copy's memory until the device has read it.
    """
    staged = tensor.to(target.dtype).contiguous()
    target.copy_(staged.pin_memory() if target.is_cuda else staged, non_blocking=True)


def upload_values(values: Any, device: torch.device, dtype: Any = np.int64) -> torch.Tensor:
    return upload(torch.from_numpy(np.asarray(values, dtype)), device)


class Download:
    """Tensors on their way to the host. Work that is queued later doesn't delay them."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._tensors = [each.to("cpu", non_blocking=True) for each in tensors]
        self._arrived = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[list[Any]]:
        if self._arrived:
            self._arrived.synchronize()
        return [each.tolist() for each in self._tensors]


@dataclass(slots=True)
class _Copy:
    source: Sequence[int]
    """The list is kept alive so that no other object can reuse its id."""
    start: int
    sent: int = 0
    used: int = 0
    """The number of the last update that included the list, for LRU eviction."""


class DeviceLists:
    """Keeps device copies of lists that change only near their ends, one in each row of an array.

    A list is identified by its `id`. If no size is given, the array is reallocated as it grows.
    """

    def __init__(self, device: torch.device, rows: int = 0, width: int = 0) -> None:
        self._device, self._fixed = device, bool(rows)
        self._allocate(rows, width)

    def update(
        self,
        sources: Sequence[Sequence[int]],
        changed_from: Iterable[int],
        tails: Iterable[Sequence[int]] = repeat(()),
    ) -> list[int]:
        """Send what is new in each list, and return where each starts in `values`.

        A tail is put after its list, and lasts until the next update.
        """
        tails = list(islice(tails, len(sources)))
        longest = max(map(len, sources)) + max(map(len, tails))
        if len(sources) > self._rows or longest > self._width:
            if self._fixed:
                raise ValueError(f"{len(sources)} lists of up to {longest} entries don't fit")
            self._allocate(_grown(self._rows, len(sources)), _grown(self._width, longest))
        copies = self._copies_of(sources)
        places: list[int] = []
        values: list[int] = []
        for copy, first, tail in zip(copies, changed_from, tails, strict=True):
            if copy.sent < first:
                first = copy.sent
            values += copy.source[first:]
            values += tail
            first += copy.start
            places += range(first, first + len(values) - len(places))
        if places:
            where, what = upload_values((places, values), self._device)
            self.values.index_copy_(0, where, what.int())
        for copy in copies:  # This comes last, since a failed upload may be retried.
            copy.sent = len(copy.source)
        return [copy.start for copy in copies]

    def _allocate(self, rows: int, width: int) -> None:
        self.values = torch.empty(rows * width, dtype=torch.int32, device=self._device)
        self._rows, self._width = rows, width
        self._free = [row * width for row in range(rows)]
        self._copies: dict[int, _Copy] = {}
        self._updates = 0

    def _copies_of(self, sources: Sequence[Sequence[int]]) -> list[_Copy]:
        self._updates = now = self._updates + 1
        keys = list(map(id, sources))
        for copy in filter(None, map(self._copies.get, keys)):
            copy.used = now
        if new := set(keys).difference(self._copies):
            if (lacking := len(new) - len(self._free)) > 0:
                for key in nsmallest(lacking, self._copies, key=lambda k: self._copies[k].used):
                    self._free.append(self._copies.pop(key).start)
            for key, source in zip(keys, sources, strict=True):
                if key not in self._copies:
                    self._copies[key] = _Copy(source, self._free.pop(), used=now)
        return list(map(self._copies.__getitem__, keys))


def _grown(size: int, needed: int) -> int:
    return 1 << (needed - 1).bit_length() if needed > size else size
