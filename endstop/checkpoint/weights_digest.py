"""Identifies a checkpoint's weights from a sample of their values.

The digest depends on the tensors' names, shapes and values. It doesn't depend on how they are
sharded or ordered, on the files' metadata, or on a copy having widened them to float32. Tasks store
it, so any change to how it is computed would make every stored task refuse its model.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from endstop.contract.errors import StartupError
from endstop.worker.weights.files import plain_name

# At most 64 MiB of 16-bit weights are read, whatever the model's size.
_TENSORS, _RUNS, _RUN_VALUES = 1024, 8, 4096
_HEAD = "lm_head.weight"


class _Stored(NamedTuple):
    path: Path
    dtype: str
    shape: list[int]
    start: int
    stop: int


def weights_digest(files: Iterable[Path]) -> str:
    tensors = {name: stored for path in files for name, stored in _tensors_in(path)}
    if head := tensors.get(_HEAD):
        # A copy may store a tied LM head, or leave it out.
        twins = (each for name, each in tensors.items() if name != _HEAD)
        if _sample(head) in (_sample(each) for each in twins if each.shape == head.shape):
            del tensors[_HEAD]
    # In the order of their hashes, the first names are a fair sample of the kinds of tensor.
    names = sorted(tensors, key=lambda name: hashlib.sha256(name.encode()).digest())
    digest = hashlib.sha256(json.dumps([(name, tensors[name].shape) for name in names]).encode())
    for name in names[:_TENSORS]:
        digest.update(_sample(tensors[name]))
    return digest.hexdigest()


def _tensors_in(path: Path) -> Iterator[tuple[str, _Stored]]:
    """Reads a safetensors header, since the library doesn't say where a tensor's bytes are."""
    try:
        with path.open("rb") as file:
            if (first := file.read(8)).startswith(b"GGUF"):
                yield from _gguf_tensors_in(path)
                return
            length, size = int.from_bytes(first, "little"), path.stat().st_size
            if length > size:
                raise ValueError("it is not a safetensors file")
            header = json.loads(file.read(length))
        for name in sorted(header.keys() - {"__metadata__"}):
            entry = header[name]
            start, stop = (8 + length + offset for offset in entry["data_offsets"])
            if stop > size:
                raise ValueError("the file is cut short")
            yield plain_name(name), _Stored(path, entry["dtype"], entry["shape"], start, stop)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"can't read the weights in {path.name}: {error}") from None


def _gguf_tensors_in(path: Path) -> Iterator[tuple[str, _Stored]]:
    from endstop.worker.weights.gguf.header import read_header

    for name, (part, kind, shape, start, size) in read_header(path).tensors.items():
        if part == path:
            yield name, _Stored(path, kind, list(shape), start, start + size)


def _sample(tensor: _Stored) -> bytes:
    """Returns evenly spaced runs of values, which cover all of a small tensor."""
    count = math.prod(tensor.shape)
    width = max((tensor.stop - tensor.start) // max(count, 1), 1)
    count = (tensor.stop - tensor.start) // width  # A byte may hold two values.
    run, data = min(count, _RUN_VALUES), bytearray()
    with tensor.path.open("rb", buffering=0) as file:
        for first in sorted({(count - run) * index // (_RUNS - 1) for index in range(_RUNS)}):
            file.seek(tensor.start + first * width)
            data += file.read(run * width)
    if tensor.dtype == "BF16":
        return bytes((np.frombuffer(data, "<u2").astype("<u4") << 16).data)
    if tensor.dtype == "F16":
        return np.frombuffer(data, "<f2").astype("<f4").tobytes()
    return bytes(data)
