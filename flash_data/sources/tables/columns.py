"""Gathers rows of an Arrow table by column, straight from its buffers.

Arrow's own `take` first joins a column's chunks, which copies a memory-mapped file. Here a row is a chunk
number and a place in that chunk, and each column takes a few NumPy calls however many chunks it has.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from flash_data.core.image import EncodedImage
from flash_data.errors import DataError
from flash_data.support.optional import require

pa: Any = require("pyarrow", "arrow")

_LONG_RUN = 1 << 15  # bytes; NumPy refuses a window of longer runs, since its nominal size could overflow
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n\x1a\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
_DEEPEST = 32


class ArrowColumns:
    """A table, ready for gathering. It copies nothing, and is safe on several threads.

    Numbers, and lists of them that are equally long in the batch, come as one fresh array; times as
    integers in the column's unit; images as EncodedImage; everything else as a list. A null is NaN in a
    float column and None elsewhere.

    Args:
        images: Columns known to hold images. Others are told by Hugging Face's features or by content.
        file: Names the table in errors. Images that are stored as relative paths are looked for beside it.
        file_of: Gives a row's file, for a table that was joined from several.
    """

    def __init__(
        self,
        table: Any,
        *,
        images: Collection[str] = (),
        file: str | None = None,
        file_of: Callable[[int], str | None] | None = None,
    ) -> None:
        self.table, self._images, self._file = table, images, file
        self._readers: dict[str, _Reader] = {}
        try:
            self._lay_out(file_of or (lambda row: file))
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise DataError(f"The table is damaged ({error})", file=file, fix="write it again.") from error

    def _lay_out(self, file_of: Callable[[int], str | None]) -> None:
        table, file = self.table, self._file
        self.names: list[str] = table.schema.names
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise DataError(f"Two columns are called {twice!r}", file=file, fix="rename one of them.")
        table.validate()  # buffer sizes, on which the gathers rely
        batches = [batch for batch in table.to_batches() if batch.num_rows]
        self._starts = np.cumsum([0] + [batch.num_rows for batch in batches])
        features = features_of(table.schema)
        files = list(map(file_of, self._starts[:-1].tolist()))
        for number, name in enumerate(self.names if batches else ()):
            feature = {"_type": "Image"} if name in self._images else features.get(name)
            self._readers[name] = _reader([batch.column(number) for batch in batches], feature, files, 0)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.table, self._images, self._file)  # addresses mean nothing elsewhere

    def take(self, indices: Sequence[int] | np.ndarray, names: Sequence[str] | None = None) -> dict[str, Any]:
        """These rows of the columns `names`, or of all: what a Batch is made from."""
        rows = np.asarray(indices, np.int64)
        names = self.names if names is None else names
        if not len(rows):
            return {name: [] for name in names}
        if rows.view(np.uint64).max() >= len(self):  # negative ones too
            raise IndexError(f"Rows {rows.min()} to {rows.max()} are not all in a table of {len(self)}.")
        chunks = self._starts.searchsorted(rows, "right") - 1
        places = rows - self._starts[chunks]
        columns = {}
        for name in names:
            try:
                columns[name] = self._readers[name].take(chunks, places)
            except DataError as error:
                raise DataError(f"Column {name!r}: {error.cause}", file=self._file, fix=error.fix) from error
        return columns


def features_of(schema: Any) -> dict[str, Any]:
    """The description of each column that Hugging Face keeps in a schema, or nothing."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}
    return features if isinstance(features, dict) else {}


def stored_image(data: bytes | None, path: str | None, file: str | None = None) -> EncodedImage | None:
    """Hugging Face's pair of bytes and path as an image."""
    if data is None and path is not None:
        beside = os.path.join(os.path.dirname(file or ""), path)
        found = next((place for place in (beside, path) if os.path.isfile(place)), None)
        if found is None or "://" in (file or ""):  # a remote table has no say over local files
            raise DataError(
                f"its image {path!r} is not a local file", fix="put it there, or store the images' bytes."
            )
        with open(found, "rb") as stream:
            data = stream.read()
    return None if data is None else EncodedImage(data)


def _rebuilt(table: Any, images: Collection[str], file: str | None) -> ArrowColumns:
    return ArrowColumns(table, images=images, file=file)


class _Reader(Protocol):
    def take(self, chunks: np.ndarray, places: np.ndarray) -> Any: ...


def _reader(arrays: list[Any], feature: Any, files: list[str | None], depth: int) -> _Reader:
    """The reader for one column's chunks, which come from `files`. `feature` is Hugging Face's, if any."""
    if depth > _DEEPEST:
        raise DataError(f"A column is nested more than {_DEEPEST} deep", file=files[0], fix="flatten it.")
    kind, types = arrays[0].type, pa.types
    feature = feature if isinstance(feature, dict) else {}
    reader: _Reader
    if isinstance(kind, pa.BaseExtensionType):
        reader = _reader([array.storage for array in arrays], feature, files, depth + 1)
        return _Tensors(reader, kind) if isinstance(kind, pa.FixedShapeTensorType) else reader
    if plainer := _plainer_type(kind):
        _check_fully(arrays)
        return _reader([array.cast(plainer) for array in arrays], feature, files, depth + 1)
    if types.is_boolean(kind):
        reader = _Bits(arrays, 1)
    elif types.is_floating(kind):
        reader = _Numbers(arrays, np.dtype(f"float{kind.bit_width}"))
    elif types.is_integer(kind) or _is_time(kind):
        sign = "u" if types.is_unsigned_integer(kind) else ""
        reader = _Numbers(arrays, np.dtype(f"{sign}int{kind.bit_width}"))
    elif kind in (pa.string(), pa.large_string()):
        reader = _Bytes(arrays, text=True)
    elif kind in (pa.binary(), pa.large_binary()):
        reader = _Bytes(arrays, text=False)
        if _holds_images(arrays, feature):
            reader = _Images(reader, None, files)
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        items = _reader([array.values for array in arrays], feature.get("feature"), files, depth + 1)
        reader = _Lists(arrays, items)
    elif types.is_struct(kind) and kind.num_fields:
        fields = {part.name: [array.field(n) for array in arrays] for n, part in enumerate(kind)}
        plain = {"_type": "Value"}
        if fields.keys() == {"bytes", "path"} and _holds_images(fields["bytes"], feature):
            data, paths = (_reader(fields[name], plain, files, depth + 1) for name in ("bytes", "path"))
            reader = _Images(data, paths, files)
        else:
            reader = _Structs(
                {name: _reader(parts, feature.get(name), files, depth + 1) for name, parts in fields.items()}
            )
    elif types.is_dictionary(kind):
        codes = _reader([array.indices.fill_null(0) for array in arrays], None, files, depth + 1)
        words = [array.dictionary for array in arrays]
        reader = _Dictionary(codes, _reader(words, None, files, depth + 1), _lengths(words))
    else:
        _check_fully(arrays)
        return _Objects(arrays)
    return _Nullable(arrays, reader) if any(array.null_count for array in arrays) else reader


def _check_fully(arrays: list[Any]) -> None:
    """Arrow's own routines trust a column's offsets, where ours check them as they go."""
    for array in arrays:
        array.validate(full=True)


def _plainer_type(kind: Any) -> Any:
    if pa.types.is_decimal(kind):
        return pa.float64()
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind)


def _is_time(kind: Any) -> bool:
    return pa.types.is_temporal(kind) and not pa.types.is_interval(kind)


def _holds_images(arrays: list[Any], feature: dict[str, Any]) -> bool:
    if isinstance(feature.get("_type"), str):
        return feature["_type"] == "Image" and feature.get("decode", True)
    for array in arrays:
        if array.null_count < len(array):
            first = array.slice(array.is_valid().index(True).as_py(), 1)
            first.validate(full=True)
            return isinstance(data := first[0].as_py(), bytes) and bool(_IMAGE_START.match(data))
    return False


def _lengths(arrays: list[Any]) -> np.ndarray:
    return np.array([len(array) for array in arrays], np.int64)


def _damaged() -> DataError:
    return DataError("it points outside its own values", fix="write the table again.")


class _Buffers:
    """One buffer of each chunk. Callers see to it that what they ask for lies inside that chunk's buffer."""

    def __init__(self, buffers: list[Any]) -> None:
        self._buffers = buffers
        filled = [buffer for buffer in buffers if buffer]
        self._low = min((buffer.address for buffer in filled), default=0)
        self._span = max((buffer.address + buffer.size for buffer in filled), default=0) - self._low
        self._origins = np.array([buffer.address - self._low if buffer else 0 for buffer in buffers])

    def runs(self, chunks: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
        """`size` bytes from each of these byte offsets, end to end."""
        if not size or not len(chunks):
            return np.empty(0, np.uint8)
        if size >= _LONG_RUN:
            pairs = zip(chunks.tolist(), offsets.tolist(), strict=True)
            return np.concatenate([np.frombuffer(self._buffers[n], np.uint8, size, at) for n, at in pairs])
        # One window over all the buffers lets one indexing call reach every chunk. The gaps between them
        # are never read, and the window is never kept, so that nothing else can read them either.
        memory = pa.foreign_buffer(self._low, self._span)
        window = np.ndarray((self._span - size + 1,), f"V{size}", memory, strides=(1,))
        return window[self._origins[chunks] + offsets].view(np.uint8)


class _Numbers:
    def __init__(self, arrays: list[Any], dtype: np.dtype) -> None:
        self._dtype = dtype
        skip = dtype.itemsize
        self._buffers = _Buffers([a.buffers()[1][a.offset * skip :] if len(a) else None for a in arrays])

    def take(self, chunks: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.runs(chunks, places, 1)

    def runs(self, chunks: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
        size = self._dtype.itemsize
        return self._buffers.runs(chunks, places * size, count * size).view(self._dtype)


class _Bits:
    def __init__(self, arrays: list[Any], which: int) -> None:
        self._buffers = _Buffers([array.buffers()[which] for array in arrays])
        self._offsets = np.array([array.offset for array in arrays], np.int64)

    def take(self, chunks: np.ndarray, places: np.ndarray) -> np.ndarray:
        bits = places + self._offsets[chunks]
        return (self._buffers.runs(chunks, bits >> 3, 1) >> (bits & 7) & 1).astype(bool)


class _Spans:
    """Where each string or list starts and ends among its chunk's `limits` values."""

    def __init__(self, arrays: list[Any], limits: np.ndarray) -> None:
        kind = arrays[0].type
        large = pa.types.is_large_list(kind) or kind in (pa.large_string(), pa.large_binary())
        self._offsets = _Numbers(arrays, np.dtype(np.int64 if large else np.int32))
        self._limits = limits

    def take(self, chunks: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, ends = self._offsets.runs(chunks, places, 2).astype(np.int64).reshape(-1, 2).T
        if ((starts < 0) | (ends < starts) | (ends > self._limits[chunks])).any():
            raise _damaged()
        return starts, ends


class _Bytes:
    def __init__(self, arrays: list[Any], text: bool) -> None:
        self._data = [memoryview(array.buffers()[2] or b"") for array in arrays]
        self._spans = _Spans(arrays, _lengths(self._data))
        self._text = text

    def take(self, chunks: np.ndarray, places: np.ndarray) -> list[Any]:
        starts, ends = self._spans.take(chunks, places)
        data = self._data
        spans = zip(chunks.tolist(), starts.tolist(), ends.tolist(), strict=True)
        if not self._text:
            return [data[chunk][start:end].tobytes() for chunk, start, end in spans]
        try:
            return [str(data[chunk][start:end], "utf-8") for chunk, start, end in spans]
        except UnicodeDecodeError as error:
            raise DataError("its text is not UTF-8", fix="store the column as binary.") from error


class _Lists:
    def __init__(self, arrays: list[Any], items: _Reader) -> None:
        self._items = items
        self._size: int = getattr(arrays[0].type, "list_size", 0)
        self._offsets = np.array([array.offset for array in arrays], np.int64)
        fixed = pa.types.is_fixed_size_list(arrays[0].type)
        self._spans = None if fixed else _Spans(arrays, _lengths([array.values for array in arrays]))

    def take(self, chunks: np.ndarray, places: np.ndarray) -> Any:
        if not len(chunks):
            return []
        if self._spans is None:
            starts = (places + self._offsets[chunks]) * self._size
            lengths, even = np.full(len(chunks), self._size), True
        else:
            starts, ends = self._spans.take(chunks, places)
            lengths = ends - starts
            even = bool((lengths == lengths[0]).all())
        length = int(lengths[0])
        if even and isinstance(self._items, _Numbers):
            return self._items.runs(chunks, starts, length).reshape(len(chunks), length)
        stops = lengths.cumsum()
        inside = np.arange(stops[-1]) + (starts - (stops - lengths)).repeat(lengths)
        items = self._items.take(chunks.repeat(lengths), inside)
        if even and isinstance(items, np.ndarray):
            return items.reshape(len(chunks), length, *items.shape[1:])
        rows = [items[start:stop] for start, stop in pairwise([0, *stops.tolist()])]
        return rows if isinstance(items, np.ndarray) else [_stacked(row) for row in rows]


def _stacked(row: list[Any]) -> Any:
    """A row of equal arrays as one array, as it would be if no other row in the batch were ragged."""
    if row and all(isinstance(item, np.ndarray | np.number) for item in row):
        return np.stack(row) if len({item.shape for item in row}) == 1 else row
    return row


class _Tensors:
    def __init__(self, flat: _Reader, kind: Any) -> None:
        self._flat, self._shape = flat, tuple(kind.shape)
        self._axes = tuple(kind.permutation or range(len(self._shape)))

    def take(self, chunks: np.ndarray, places: np.ndarray) -> Any:
        rows = self._flat.take(chunks, places)
        if isinstance(rows, np.ndarray):
            axes = (0, *(axis + 1 for axis in self._axes))
            return np.ascontiguousarray(rows.reshape(len(rows), *self._shape).transpose(axes))
        return [None if row is None else np.reshape(row, self._shape).transpose(self._axes) for row in rows]


class _Structs:
    def __init__(self, fields: dict[str, _Reader]) -> None:
        self._fields = fields

    def take(self, chunks: np.ndarray, places: np.ndarray) -> list[dict[str, Any]]:
        columns = [reader.take(chunks, places) for reader in self._fields.values()]
        return [dict(zip(self._fields, row, strict=True)) for row in zip(*columns, strict=True)]


class _Images:
    def __init__(self, data: _Reader, paths: _Reader | None, files: list[str | None]) -> None:
        self._data, self._paths, self._files = data, paths, files

    def take(self, chunks: np.ndarray, places: np.ndarray) -> list[Any]:
        data = self._data.take(chunks, places)
        if self._paths is None:
            return [EncodedImage(item) for item in data]
        paths = self._paths.take(chunks, places) if None in data else [None] * len(data)
        files = [self._files[chunk] for chunk in chunks.tolist()]
        return list(map(stored_image, data, paths, files))


class _Dictionary:
    def __init__(self, codes: _Reader, words: _Reader, limits: np.ndarray) -> None:
        self._codes, self._words, self._limits = codes, words, limits

    def take(self, chunks: np.ndarray, places: np.ndarray) -> Any:
        codes = self._codes.take(chunks, places).astype(np.int64)
        if ((codes < 0) | (codes >= self._limits[chunks])).any():
            raise _damaged()
        return self._words.take(chunks, codes)


class _Objects:
    """Maps, unions and the other rare types, as Arrow converts them."""

    def __init__(self, arrays: list[Any]) -> None:
        self._arrays = arrays

    def take(self, chunks: np.ndarray, places: np.ndarray) -> list[Any]:
        return [self._arrays[n][at].as_py() for n, at in zip(chunks.tolist(), places.tolist(), strict=True)]


class _Nullable:
    def __init__(self, arrays: list[Any], present: _Reader) -> None:
        self._present = present
        self._valid = _Bits(arrays, 0)
        self._has_nulls = np.array([array.null_count > 0 for array in arrays])
        self._floats = pa.types.is_floating(arrays[0].type)

    def take(self, chunks: np.ndarray, places: np.ndarray) -> Any:
        valid = np.ones(len(chunks), bool)
        unsure = self._has_nulls[chunks]
        valid[unsure] = self._valid.take(chunks[unsure], places[unsure])
        if self._floats or valid.all():
            values = self._present.take(chunks, places)
            if self._floats:
                values[~valid] = np.nan
            return values
        present = iter(self._present.take(chunks[valid], places[valid]))
        return [next(present) if there else None for there in valid.tolist()]
