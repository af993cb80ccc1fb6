"""The header of a GGUF file: its metadata, and where each tensor's bytes are.

The downloader uses this module too, so it must not import torch.
"""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from endstop.contract.errors import StartupError
from endstop.worker.weights.layouts import gguf_parts

_LENGTH = struct.Struct("<Q")
_TYPES = {kind.value: kind for kind in GGMLQuantizationType}


class CutShort(StartupError):
    """The bytes end inside the header."""


class StoredTensor(NamedTuple):
    path: Path
    kind: str
    """The type's name, such as F16 or Q4_K."""
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    start: int
    size: int
    """In bytes, or 0 if the `gguf` library doesn't know the type."""


@dataclass(frozen=True)
class StringArray:
    """A vocabulary or its merges, which stay as the file's bytes until a tokenizer needs them."""

    data: bytes

    def decode(self) -> list[str]:
        data, strings, start = self.data, [], 0
        while start < len(data):
            stop = start + 8 + _LENGTH.unpack_from(data, start)[0]
            strings.append(data[start + 8 : stop].decode(errors="replace"))
            start = stop
        return strings


@dataclass(frozen=True)
class GgufHeader:
    name: str
    """Names the file in errors."""
    metadata: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]

    @classmethod
    def of_parts(cls, parts: Sequence["GgufHeader"]) -> "GgufHeader":
        """Join a split file's headers. The first has the metadata."""
        name, metadata = parts[0].name, parts[0].metadata
        if (count := metadata.get("split.count") or 1) != len(parts):
            raise StartupError(
                f"{name} is one of {count} parts, whose names must end as in "
                f"-00001-of-{count:05}.gguf."
            )
        return cls(name, metadata, {key: it for part in parts for key, it in part.tensors.items()})


def read_header(path: Path) -> GgufHeader:
    """Read a whole file's header, or those of all the parts of a split file."""
    parts = []
    for part in map(path.with_name, gguf_parts(path.name)):
        try:
            status = part.stat()
        except OSError as error:
            raise StartupError(f"Can't read {part}: {error.strerror}.") from None
        parts.append(_whole_part(part, status.st_size, status.st_mtime_ns))
    return GgufHeader.of_parts(parts)


@lru_cache(maxsize=16)
def _whole_part(path: Path, size: int, modified: int) -> GgufHeader:
    header = parse_header(path, path.name)
    if (needed := max((it.start + it.size for it in header.tensors.values()), default=0)) > size:
        raise StartupError(
            f"{path.name} is cut short: it has {size:,} of its {needed:,} bytes. Download it again."
        )
    return header


def parse_header(path: Path, name: str) -> GgufHeader:
    """`path` may hold only the start of the file."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
        if not start.startswith(b"GGUF"):
            raise StartupError(f"{name} is not a folder or a GGUF file.")
        if re.fullmatch(rb"GGUF\0\0\0.", start, re.DOTALL):
            raise StartupError(f"{name} is a big-endian GGUF file, which Endstop can't read.")
        reader = _HeaderReader(path)
        fields = reader.fields.items()
        return GgufHeader(name, {key: reader.value(each) for key, each in fields}, reader.stored)
    except (EOFError, struct.error):
        raise CutShort(f"{name} is cut short inside its header. Download it again.") from None
    except (OSError, ValueError, KeyError, OverflowError) as error:
        raise StartupError(f"Can't read the GGUF header of {name}: {error}") from None


class _HeaderReader(GGUFReader):
    """The library's reader, which here reads an array at once and maps no tensor.

    On its own it makes NumPy arrays for each token, which takes seconds and hundreds of megabytes.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.stored: dict[str, StoredTensor] = {}
        super().__init__(path)

    def value(self, field: ReaderField) -> Any:
        last = np.asarray(field.parts[-1])
        if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
            return StringArray(last.tobytes())
        if field.types[0] == GGUFValueType.ARRAY:
            return last.copy()
        if field.types[0] == GGUFValueType.STRING:
            return last.tobytes().decode(errors="replace")
        # The shortest decimal is the number that was written: 0.7, and not 0.699999988.
        return float(str(last[0])) if last.dtype.kind == "f" else last[0].item()

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, start = self.data.data, orig_offs + 12
        number, count = struct.unpack_from("<IQ", data, orig_offs)
        if (kind := GGUFValueType(number)) == GGUFValueType.STRING:
            stop = start
            for _ in range(count):
                stop += 8 + _LENGTH.unpack_from(data, stop)[0]
            items = self._get(start, np.uint8, stop - start)
        elif kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
        return 12 + items.nbytes, [items], [0], [GGUFValueType.ARRAY, kind]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            shape, (number,), (offset,) = (part.tolist() for part in field.parts[3:])
            name, size = f"type {number}", 0
            if (kind := _TYPES.get(number)) is not None:
                block, block_bytes = GGML_QUANT_SIZES[kind]
                if not shape or shape[0] % block:
                    raise ValueError(f"the rows of {field.name} aren't whole {kind.name} blocks")
                name, size = kind.name, math.prod(shape) // block * block_bytes
            start = int(start_offs) + offset
            self.stored[field.name] = StoredTensor(self._path, name, (*shape[::-1],), start, size)
