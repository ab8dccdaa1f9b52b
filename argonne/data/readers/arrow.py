"""Records from Parquet, and from Arrow's stream and file formats."""

import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from argonne.data.options import Format
from argonne.data.readers.base import File, Record, damaged, decompress, open_raw
from argonne.errors import UserError

_SLICE_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_arrow(file: File, file_format: Format, columns: Collection[str], first: int) -> Iterator[Record]:
    """Yield the rows from index `first` on. If the file has any of the lower-case `columns`, only those are read."""
    with _open(file, file_format) as raw:
        if file_format == "parquet":
            batches = _parquet_batches(raw, columns, first)
        else:
            batches = _arrow_batches(file, raw, first)
        for index, batch in batches:
            batch = batch.select(_chosen(batch.schema, columns))
            nested = [field for field in batch.schema if re.search("struct<|arrow.json", str(field.type))]
            for start in range(max(0, first - index), batch.num_rows, _SLICE_ROWS):
                for offset, values in enumerate(batch.slice(start, _SLICE_ROWS).to_pylist(), index + start):
                    for field in nested:
                        values[field.name] = _as_stored(values[field.name], field.type)
                    yield Record(values, file, offset, offset + 1, "row")


def _as_stored(value: Any, kind: Any) -> Any:
    """Parse JSON columns, and drop the nulls with which Arrow gives each struct the keys of all the others."""
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _as_stored(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_stored(item, getattr(kind, "value_type", None)) for item in value]
    return value


def count_rows(file: File, file_format: Format) -> int:
    with _open(file, file_format) as raw:
        if file_format == "parquet":
            return pq.ParquetFile(raw).metadata.num_rows
        return sum(batch.num_rows for _, batch in _arrow_batches(file, raw, 1 << 62))


@contextmanager
def _open(file: File, file_format: Format) -> Iterator[BinaryIO]:
    with open_raw(file) as raw:
        if decompress(raw, file) is not raw:
            raise UserError(f"{file} is compressed as a whole, so it can't be read in parts. Decompress it first.")
        try:
            yield raw
        except (pa.ArrowException, UnicodeDecodeError, json.JSONDecodeError) as error:
            raise damaged(file, f"as {file_format.title()}: {error}") from error


def _chosen(schema: pa.Schema, columns: Collection[str]) -> list[str]:
    return [name for name in schema.names if name.strip().lower() in columns] or schema.names


def _parquet_batches(raw: BinaryIO, columns: Collection[str], first: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    table = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    names = _chosen(table.schema_arrow, columns)
    index = 0
    for group in range(table.num_row_groups):
        rows = table.metadata.row_group(group).num_rows
        if index + rows <= first:
            index += rows
            continue
        for batch in table.iter_batches(_SLICE_ROWS, [group], names, use_threads=False):
            yield index, batch
            index += batch.num_rows


def _arrow_batches(file: File, raw: BinaryIO, first: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    is_stream = raw.read(6) != b"ARROW1"
    raw.seek(max(0, raw.seek(0, io.SEEK_END) - len(_END_OF_STREAM)))
    if is_stream and raw.read() != _END_OF_STREAM:  # otherwise a cut between two batches would go unnoticed
        raise damaged(file, "it has no end-of-stream marker")
    raw.seek(0)
    # A memory map skips batches without reading them, but plain reads keep resident memory low.
    source = pa.memory_map(str(file)) if first and isinstance(file, Path) else raw
    if is_stream:
        batches = pa.ipc.open_stream(source)
    else:
        reader = pa.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    index = 0
    for batch in batches:
        if index + batch.num_rows > first:
            batch.validate(full=True)
        yield index, batch
        index += batch.num_rows
