"""Reads a Parquet file's rows, with their types."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endstop.batch.exact_numbers import finite
from endstop.batch.inputs.rows import InputRow, missing_columns, require

_BATCH_ROWS = 256


@dataclass(frozen=True)
class ParquetRows:
    path: Path

    def check(self, columns: Sequence[str]) -> None:
        require("pyarrow", "Parquet", "parquet")
        from pyarrow import parquet

        with self.path.open("rb") as data:
            if not set(columns) <= set(names := parquet.read_schema(data).names):
                raise missing_columns(columns, names)

    def rows(self, columns: Sequence[str], required: Sequence[str]) -> Iterator[InputRow]:
        from pyarrow import parquet

        with self.path.open("rb") as data:
            # With a buffer, a row group isn't read whole.
            file = parquet.ParquetFile(data, buffer_size=2**20, pre_buffer=False)
            first = 0
            for batch in file.iter_batches(_BATCH_ROWS, columns=list(columns), use_threads=False):
                arrays = {name: batch[name] for name in columns}
                yield from (_row(first + at, arrays, at) for at in range(len(batch)))
                first += len(batch)


def _row(number: int, arrays: dict[str, Any], at: int) -> InputRow:
    cells, fault = {}, None
    for name, array in arrays.items():
        try:
            cells[name] = _decoded(array[at].as_py())
        except UnicodeError:
            fault = f"The row's {name!r} holds bytes that aren't UTF-8 text."
        except (ValueError, OverflowError) as error:
            fault = f"The row's {name!r} can't be read: {error}."
    return InputRow(number, cells, fault)


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decoded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_decoded, value))
    return value.decode() if isinstance(value, bytes) else finite(value)
