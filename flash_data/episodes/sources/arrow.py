"""Arrow columns as NumPy arrays: what kind of values each holds, and its rows by number."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from flash_data.core.image import EncodedImage
from flash_data.errors import DataError
from flash_data.sources.tables.columns import ArrowColumns
from flash_data.support.optional import require

pa: Any = require("pyarrow", "episodes")
pc: Any = require("pyarrow.compute", "episodes")
DESCRIBED_ROWS = 256
_SCANNED_BYTES = 16 << 20


class ColumnType(NamedTuple):
    """A column. Only "numbers" have a dtype and a shape; the other kinds are stored as bytes."""

    kind: Literal["numbers", "text", "bytes", "image", "object", "null"]
    dtype: np.dtype = np.dtype(object)
    shape: tuple[int, ...] = ()

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class Rows(Protocol):
    """Columns that are gathered by row number."""

    fields: dict[str, ColumnType]

    def take(self, wanted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """For each column, a fresh array of its values at these rows, which may have any shape."""

    def scan(self) -> Iterator[dict[str, np.ndarray]]:
        """The numeric columns, piece by piece, without faulty rows and missing files."""

    def file_of(self, row: int) -> str | None: ...


def flattened(table: Any) -> dict[str, Any]:
    """The table's columns by name, with the fields of structs named as "observation.state"."""
    columns: dict[str, Any] = {}

    def add(name: str, column: Any) -> None:
        if pa.types.is_struct(column.type) and not _is_image(column.type):
            for field, child in zip(column.type, column.flatten(), strict=True):
                add(f"{name}.{field.name}", child)
        elif not name.startswith("__index_level_"):  # left behind by pandas
            columns[name] = column

    for name, column in zip(table.schema.names, table.columns, strict=True):
        add(name, column)
    return columns


def misfit(name: str, field: ColumnType, file: str | None) -> DataError:
    return DataError(
        f"column {name!r} is null here, or lacks the shape {list(field.shape)} that it has in the first rows",
        file=file,
        fix="repair the row, or leave the column out with columns=[...]",
    )


def describe(column: Any) -> ColumnType:
    """What a column holds, judged by these rows. Floats become float32."""
    column = plain(column)
    kind = column.type
    if pa.types.is_null(kind):
        return ColumnType("null")
    if _is_image(kind):
        return ColumnType("image")
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return ColumnType("text")
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return ColumnType("bytes")
    shape = []
    while _is_list(column.type):
        lengths = pc.min_max(pc.list_value_length(column)).as_py()
        if lengths["min"] != lengths["max"] or not lengths["max"]:
            return ColumnType("object")
        shape.append(lengths["max"])
        column = plain(column.flatten())
    if pa.types.is_floating(column.type):
        return ColumnType("numbers", np.dtype(np.float32), tuple(shape))
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return ColumnType("numbers", column.slice(0, 0).to_numpy(zero_copy_only=False).dtype, tuple(shape))
    return ColumnType("object")


def wider(first: ColumnType, second: ColumnType) -> ColumnType:
    """For a column that two files store differently. Rows that do not fit it are refused when read."""
    if first.kind == "null":
        return second
    if first.kind != "numbers" or second.kind != "numbers":
        return first
    dtype = np.promote_types(first.dtype, second.dtype)
    return first._replace(dtype=np.dtype(np.float32) if dtype.kind == "f" else dtype)


def numbers(column: Any, field: ColumnType) -> tuple[np.ndarray, np.ndarray | None]:
    """The values, and which rows are null or of another shape (those hold zeros), if any."""
    size = len(column)
    if pa.types.is_null(column.type):
        if field.dtype.kind == "f" and not field.shape:
            return np.full(size, np.nan, field.dtype), None
        return np.zeros((size, *field.shape), field.dtype), np.ones(size, bool)
    values, bad = _leaves(plain(column), field.shape)
    if not np.can_cast(values.dtype, field.dtype, "same_kind"):
        raise ValueError(f"it holds {values.dtype} here, but {field.dtype} elsewhere")
    converted = values.astype(field.dtype, copy=False)
    if field.dtype.kind in "iu" and converted is not values and not np.array_equal(converted, values):
        raise ValueError(f"it holds {values.dtype} here, which does not fit the {field.dtype} elsewhere")
    return converted.reshape(size, *field.shape), bad


def _leaves(column: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
    if not _is_list(column.type):
        if any(length != 1 for length in shape):
            raise ValueError("it has fewer axes here than elsewhere")
        if not column.null_count or pa.types.is_floating(column.type):  # pandas stores NaN as null
            return column.to_numpy(zero_copy_only=False), None
        values = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy(zero_copy_only=False)
        return values, column.is_null().to_numpy(zero_copy_only=False)
    length = shape[0] if shape else 1
    good = pc.list_value_length(column).to_numpy(zero_copy_only=False) == length
    if good.all():
        values, bad = _leaves(plain(column.flatten()), shape[1:])
        return values, None if bad is None else np.asarray(bad.reshape(-1, length).any(1))
    kept, kept_bad = _leaves(plain(column.filter(pa.array(good)).flatten()), shape[1:])
    values = np.zeros((len(column), math.prod(shape)), kept.dtype)
    values[good] = kept.reshape(-1, values.shape[1])
    bad = ~good
    if kept_bad is not None:
        bad[good] = kept_bad.reshape(-1, length).any(1)
    return values.reshape(-1), bad


def blobs(column: Any, field: ColumnType) -> list[bytes]:
    """Each row as bytes, which `from_blob` reads. A null is empty; other values start with a tag."""
    if field.kind == "image" and not pa.types.is_null(column.type):
        data, paths = (pc.struct_field(column, name).to_pylist() for name in ("bytes", "path"))
        return [_tagged(blob or path or None) for blob, path in zip(data, paths, strict=True)]
    return [_tagged(value) for value in column.to_pylist()]


def _tagged(value: Any) -> bytes:
    if isinstance(value, bytes):
        return b"b" + value
    if isinstance(value, str):
        return b"s" + value.encode()
    return b"" if value is None else b"j" + json.dumps(value, default=str).encode()


def from_blob(blob: bytes) -> Any:
    tag, body = blob[:1], blob[1:]
    if tag == b"b":
        return body
    if tag == b"s":
        return body.decode()
    return json.loads(body) if tag else None


def plain(column: Any) -> Any:
    """Without dictionary encoding and extension types, such as Hugging Face's Array2D."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.FixedShapeTensorArray) and len(column) and not column.null_count:
        values = column.to_numpy_ndarray()
        column = pa.array(values.ravel())
        for length in values.shape[:0:-1]:
            column = pa.FixedSizeListArray.from_arrays(column, length)
    elif isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_image(kind: Any) -> bool:
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def has_shape(kind: Any) -> bool:
    """Whether `describe` needs to see some rows of a column of this type."""
    return _is_list(kind) or isinstance(kind, pa.BaseExtensionType)


class MappedRows:
    """Rows gathered from wherever an Arrow table's buffers are: memory, or a mapped file.

    Args:
        order: The stored rows that count, as a filtered or sorted data set lists them.
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        fields: Mapping[str, ColumnType],
        order: np.ndarray | None,
        file: str | None,
    ) -> None:
        self.fields = dict(fields)
        self._order, self._file = order, file
        pictures = [name for name, field in fields.items() if field.kind == "image"]
        table = pa.table({name: columns[name] for name in fields})
        self._columns = ArrowColumns(table, images=pictures, file=file)

    def file_of(self, row: int) -> str | None:
        return self._file

    def take(self, wanted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: self._column(name, rows) for name, rows in wanted.items()}

    def scan(self) -> Iterator[dict[str, np.ndarray]]:
        numeric = {name: field for name, field in self.fields.items() if field.kind == "numbers"}
        size = len(self._columns) if self._order is None else len(self._order)
        step = 1 + _SCANNED_BYTES // (8 + sum(8 * math.prod(field.shape) for field in numeric.values()))
        for start in range(0, size, step):
            rows = np.arange(start, min(size, start + step))
            yield {name: self._sound(name, rows) for name in numeric}

    def _sound(self, name: str, rows: np.ndarray) -> np.ndarray:
        """The column without its faulty rows."""
        try:
            return self._column(name, rows)
        except DataError:
            halves = np.array_split(rows, 2) if len(rows) > 1 else [rows[:0]]
            return np.concatenate([self._sound(name, half) for half in halves])

    def _column(self, name: str, rows: np.ndarray) -> np.ndarray:
        field = self.fields[name]
        if not rows.size:
            return np.empty(rows.shape + field.shape, field.dtype)
        stored = rows.ravel() if self._order is None else self._order[rows.ravel()]
        values = self._columns.take(stored, [name])[name]
        if field.kind != "numbers":
            return np.fromiter(map(_plain, values), object, rows.size).reshape(rows.shape)
        if not isinstance(values, np.ndarray) or values.shape[1:] != field.shape:
            raise misfit(name, field, self._file)
        return values.astype(field.dtype, copy=False).reshape(rows.shape + field.shape)


def _plain(value: Any) -> Any:
    if isinstance(value, EncodedImage):
        return bytes(value.data)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
