"""Writes one part of a pack."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.codecs.stored import Spec
from flash_data.pack.formats.arrow_store import CHECKSUMS
from flash_data.support.optional import require

pa: Any = require("pyarrow", "arrow")

Value = tuple[tuple[int, ...], bytes]  # integers and data


def checksum(value: Value) -> int:
    integers, data = value
    return zlib.crc32(data, zlib.crc32(struct.pack(f"<{len(integers)}q", *integers)) if integers else 0)


def write_part(path: Path, specs: Mapping[str, Spec], rows: Sequence[Sequence[Value]]) -> dict[str, Any]:
    """Returns the part's entry in the manifest. The file appears whole or not at all."""
    columns = list(zip(*rows, strict=True))
    arrays = [_array(spec, column) for spec, column in zip(specs.values(), columns, strict=True)]
    checksums = np.array([list(map(checksum, column)) for column in columns], "<u4").T.ravel()
    arrays.append(pa.FixedSizeListArray.from_arrays(_numbers(checksums.dtype, checksums), len(specs)))
    batch = pa.RecordBatch.from_arrays(arrays, [*specs, CHECKSUMS])
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(draft, "wb") as file:
        with pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
        file.flush()
        os.fsync(file.fileno())  # or after a power cut it might look whole, and hold zeros
    with pa.memory_map(str(draft)) as mapped:
        whole = mapped.read_buffer()
    written = pa.ipc.open_file(whole).get_batch(0)
    buffers = [written.column(len(specs)).buffers()[-1]]
    for number, spec in enumerate(specs.values()):
        buffers += _buffers(spec, written.column(number))
    entry = {
        "file": path.name,
        "rows": len(rows),
        "bytes": whole.size,
        "crc32": zlib.crc32(whole),
        "buffers": [buffer.address - whole.address if buffer else 0 for buffer in buffers],
    }
    draft.replace(path)
    return entry


def _array(spec: Spec, values: Sequence[Value]) -> Any:
    count, size = len(values), spec.size
    data = b"".join([value[1] for value in values])
    if spec.kind in ("int", "float"):
        return _numbers(np.dtype("<i8" if spec.kind == "int" else "<f8"), data)
    numeric = spec.dtype is not None and spec.dtype.kind in "iuf" and spec.dtype.itemsize <= 8
    numeric = numeric and spec.dtype.isnative and size != 0
    if size is not None:
        if numeric:
            return pa.FixedSizeListArray.from_arrays(_numbers(spec.dtype, data), size // spec.dtype.itemsize)
        return pa.Array.from_buffers(pa.binary(size), count, [None, pa.py_buffer(data)])
    offsets = np.cumsum([0, *(len(value[1]) for value in values)]).astype("<i8")
    kind = pa.large_string() if spec.kind == "json" else pa.large_binary()
    array = pa.Array.from_buffers(kind, count, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    if not spec.integers:
        return array
    integers = np.array([value[0] for value in values], "<i8").ravel()
    listed = pa.FixedSizeListArray.from_arrays(_numbers(integers.dtype, integers), spec.integers)
    return pa.StructArray.from_arrays([array, listed], ["data", "info" if spec.kind == "image" else "shape"])


def _numbers(dtype: np.dtype, data: Any) -> Any:
    buffer = pa.py_buffer(data)
    return pa.Array.from_buffers(pa.from_numpy_dtype(dtype), buffer.size // dtype.itemsize, [None, buffer])


def _buffers(spec: Spec, array: Any) -> list[Any]:
    """The buffers of integers, offsets and data."""
    if spec.size is not None:
        return [None, None, array.buffers()[-1]]
    if not spec.integers:
        return [None, *array.buffers()[1:]]
    return [array.field(1).buffers()[-1], *array.field(0).buffers()[1:]]
