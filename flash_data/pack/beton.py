"""FFCV's .beton file, version 2: a header, field descriptors, a row for each sample, data, allocations."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from flash_data.codecs.stored import MOST_DIMENSIONS, RAW, Spec, Stored, dtype_from_json
from flash_data.codecs.text import parse_json
from flash_data.errors import DataError, refuse_lfs_pointer
from flash_data.io import remote
from flash_data.io.flat import open_flat
from flash_data.io.transports import Options
from flash_data.pack.arrow_store import Groups, too_many_groups
from flash_data.support.randomness import key_of

VERSION = 2
LONGEST_SIDE = 65535
_HEADER = struct.Struct("<HHIQQ")  # version, fields, page size, samples, where the allocations are
_DESCRIPTOR = struct.Struct("<B16s1024s")  # type, name, arguments
_ARRAY = struct.Struct(f"<{MOST_DIMENSIONS}QQ")  # shape, and the length of the dtype's JSON
_NOTE = struct.Struct("<16sQ")  # after the rows, where FFCV does not look: our mark, and a length of JSON
_MARK = b"flash-data note\0"
_LONGEST_NOTE = 256 << 20
_TYPES = ("float", "int", "image", "bytes", "ndarray", "json", "tensor")
_CUSTOM_TYPE = 255
_SPAN = np.dtype([("pointer", "<u8"), ("size", "<u8")])
_COLUMNS = {
    "float": np.dtype("<f8"),
    "int": np.dtype("<i8"),
    "image": np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("pointer", "<u8")]),
    "bytes": _SPAN,
    "json": _SPAN,
    "ndarray": np.dtype("<u8"),
    "tensor": np.dtype("<u8"),
}
_SMALLEST_PAGE, _USUAL_PAGE, _LARGEST_PAGE = 1 << 21, 1 << 23, 1 << 31
_COPY_AGAIN = "copy the file again, or write it again"


def _row_type(specs: Mapping[str, Spec]) -> np.dtype:
    return np.dtype([(f"f{n}", _COLUMNS[spec.kind]) for n, spec in enumerate(specs.values())], align=True)


def _has_data(spec: Spec) -> bool:
    return spec.kind not in ("int", "float")


class BetonReader:
    """Gathers stored values by row. The format has no checksums, so only its structure can be checked."""

    def __init__(self, url: str, options: Options, window: int | None) -> None:
        self._name = remote.redact(url)
        self.data_bytes = size = remote.stat(url, options=options).size or 0
        if size < _HEADER.size:
            raise self._damaged("it is too short for a header")
        self._flat = open_flat([url], [size], options, window)
        version, fields, _, self.count, self._table = _HEADER.unpack(self._read(0, _HEADER.size))
        if version != VERSION:
            refuse_lfs_pointer(self._read(0, _HEADER.size), self._name)
            cause = f"not a pack or a version {VERSION} .beton file (its version would be {version})"
            raise DataError(cause, file=self._name, fix="check the path, or write it again with FFCV 1.0")
        self._rows = _HEADER.size + fields * _DESCRIPTOR.size
        if not self._table and fields:
            raise self._damaged("its writer did not finish")
        if not fields or not self._rows <= self._table <= size or (size - self._table) % 24:
            raise self._damaged("it is cut short, or its header is wrong")
        descriptors = self._read(_HEADER.size, self._rows - _HEADER.size)
        self.specs = dict(self._field(*found) for found in _DESCRIPTOR.iter_unpack(descriptors))
        if len(self.specs) < fields:
            cause = "two fields have one name, since FFCV cuts names to 16 characters"
            raise DataError(cause, file=self._name, fix="write it again with shorter names")
        self._row = _row_type(self.specs)
        self._numbers = {name: number for number, name in enumerate(self.specs)}
        self._data = self._rows + self.count * self._row.itemsize
        self._allocated = (size - self._table) // 24
        values = self.count * sum(map(_has_data, self.specs.values()))
        if self._data > self._table or 0 < self._allocated < values:
            raise self._damaged("it is cut short, or its header is wrong")
        self.identity = f"{key_of(size, self._read(0, min(self._data, 1 << 16)).hex()):016x}"

    def _read(self, start: int, size: int) -> memoryview:
        return self._flat.views(np.array([start]), np.array([size]))[0]

    @cached_property
    def note(self) -> dict[str, Any] | None:
        """What we wrote beside the samples. None in another writer's file."""
        room = self._table - self._data - _NOTE.size
        if room < 0:
            return None
        mark, length = _NOTE.unpack(self._read(self._data, _NOTE.size))
        if mark != _MARK:
            return None
        if length > min(room, _LONGEST_NOTE):
            raise self._damaged("its note is too long")
        note = parse_json(bytes(self._read(self._data + _NOTE.size, length)), file=self._name)
        if not isinstance(note, dict):
            raise self._damaged("its note is no JSON object")
        return note

    @cached_property
    def classes(self) -> list[str] | None:
        classes = None if self.note is None else self.note.get("classes")
        if not isinstance(classes, list | None):
            raise self._damaged("its class names are no list")
        return classes

    @cached_property
    def groups(self) -> Groups | None:
        try:
            return None if self.note is None else Groups.from_json(self.note["groups"], self.count)
        except (ValueError, TypeError, LookupError) as error:
            raise self._damaged(str(error)) from None

    def _field(self, number: int, padded_name: bytes, arguments: bytes) -> tuple[str, Spec]:
        name = padded_name.partition(b"\0")[0].decode("latin-1")
        if number >= len(_TYPES):
            raise DataError(
                f"field {name!r} has a custom type ({number}), whose layout the file does not record",
                file=self._name,
                fix="write it again with FFCV's own field types",
            )
        kind = _TYPES[number]
        if kind not in ("ndarray", "tensor"):
            return name, Spec(kind)
        *shape, length = _ARRAY.unpack_from(arguments)
        while shape and not shape[-1]:
            shape.pop()
        try:
            ((_, descr),) = json.loads(arguments[_ARRAY.size :][:length])
            dtype = dtype_from_json(descr)
        except (ValueError, TypeError, RecursionError):
            raise self._damaged(f"field {name!r} has no usable dtype") from None
        if not 0 < math.prod(shape) * dtype.itemsize <= _LARGEST_PAGE:
            raise self._damaged(f"field {name!r} has the shape {tuple(shape)}")
        return name, Spec(kind, dtype, tuple(shape))

    @cached_property
    def _allocations(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted pointers and their sizes. Of equal pointers the last has data; the others are empty."""
        table = np.frombuffer(self._read(self._table, 24 * self._allocated), "<u8").reshape(-1, 3)
        order = np.lexsort((table[:, 2], table[:, 1]))
        nothing = np.zeros(1, "<u8")
        return np.concatenate([nothing, table[order, 1]]), np.concatenate([nothing, table[order, 2]])

    def take(self, indices: np.ndarray, names: tuple[str, ...]) -> dict[str, Stored]:
        self._flat.check()
        size = self._row.itemsize
        rows = self._flat.rows(self._rows + indices * size, size).view(self._row)[:, 0]
        return {name: self._column(name, rows[f"f{self._numbers[name]}"], indices) for name in names}

    def _column(self, name: str, column: np.ndarray, indices: np.ndarray) -> Stored:
        spec, integers = self.specs[name], None
        if not _has_data(spec):
            return Stored(None, column.copy().view(np.uint8).reshape(-1, 8))
        bad = np.zeros(len(column), bool)
        if spec.size is not None:
            pointers, sizes = column, np.full(len(column), spec.size, np.uint64)
        elif spec.kind == "image":
            integers = np.stack([column["mode"], column["height"], column["width"]], 1).astype(np.int64)
            pointers = column["pointer"]
            sizes = (3 * integers[:, 1] * integers[:, 2]).astype(np.uint64)
            if (encoded := integers[:, 0] != RAW).any():
                starts, lengths = self._allocations
                places = starts.searchsorted(pointers, "right") - 1
                bad = (integers[:, 0] > RAW) | encoded & (starts[places] != pointers)
                sizes = np.where(encoded, lengths[places], sizes)
        else:
            pointers, sizes = column["pointer"], column["size"]
        end = np.uint64(self._table)
        bad |= (sizes > end) | (pointers > end) | (pointers + sizes > end) | (pointers < self._data)
        if bad.any():
            raise self._damaged(f"field {name!r} points to no data", int(indices[bad.argmax()]))
        if spec.size is not None:
            return Stored(None, self._flat.rows(pointers.astype(np.int64), spec.size))
        counts = sizes.astype(np.int64) - (spec.kind == "json") * (sizes > 0)  # less its closing NUL
        return Stored(integers, self._flat.views(pointers.astype(np.int64), counts))

    def _damaged(self, cause: str, index: int | None = None) -> DataError:
        return DataError(
            f"the .beton file is damaged: {cause}", file=self._name, sample=index, fix=_COPY_AGAIN
        )

    def file_of(self, index: int) -> str:
        return self._name

    def block_starts(self, block_bytes: int) -> np.ndarray:
        return np.arange(0, self.count, max(1, self.count * block_bytes // self.data_bytes))

    def verify(self) -> None:
        """There is nothing to check beyond what reading each sample does."""


def looks_like_beton(head: bytes) -> bool:
    """The format has no signature, so look for a likely header and first field."""
    if len(head) < _HEADER.size + 17:
        return False
    version, fields, page, _, _ = _HEADER.unpack_from(head)
    is_known_type = head[_HEADER.size] < len(_TYPES) or head[_HEADER.size] == _CUSTOM_TYPE
    return (
        version == VERSION
        and fields > 0
        and page >= _SMALLEST_PAGE
        and page.bit_count() == 1
        and is_known_type
    )


def obstacle(name: str, spec: Spec) -> str | None:
    """Why a .beton file cannot hold this field, if it cannot."""
    if not name.isascii() or len(name) > 16 or "\0" in name:
        return "its name is not up to 16 ASCII characters"
    if spec.dtype is None:
        return None
    if None in spec.shape or 0 in spec.shape or not spec.shape:
        return f"FFCV's arrays have one fixed shape that is not empty, not {spec.shape}"
    if spec.bits_of or spec.dtype.names:
        return f"FFCV has no arrays of type {spec.bits_of or spec.dtype}"
    return None


def page_size(largest_sample: int, total: int, fields: int) -> int:
    """A power of two that any sample fits in."""
    needed = 1 << (largest_sample + 9 * fields).bit_length()
    if needed > _LARGEST_PAGE:
        raise DataError("a sample is too large for a .beton file's 2 GiB pages", fix="write a pack")
    return max(needed, _USUAL_PAGE if total > 8 * _USUAL_PAGE else _SMALLEST_PAGE)


def write_beton(
    file: BinaryIO,
    specs: Mapping[str, Spec],
    count: int,
    page: int,
    batches: Iterable[dict[str, Stored]],
    note: dict[str, Any],
) -> None:
    """The header is written last, so a file that was cut off does not open."""
    row_type = _row_type(specs)
    file.write(bytes(_HEADER.size) + b"".join(_descriptor(name, spec) for name, spec in specs.items()))
    rows_at = file.tell()
    text = json.dumps(note).encode()
    if len(text) > _LONGEST_NOTE:
        raise too_many_groups()
    file.seek(rows_at + count * row_type.itemsize)
    file.write(_NOTE.pack(_MARK, len(text)) + text + bytes(-len(text) % 8))
    data_at = file.tell()
    position = -(-data_at // page) * page
    pointed = [name for name, spec in specs.items() if _has_data(spec)]
    allocations, done = [], 0
    for batch in batches:
        rows = np.zeros(len(next(iter(batch.values())).data), row_type)
        table = np.zeros((len(rows), len(pointed), 3), "<u8")  # sample, pointer, size
        table[..., 0] = np.arange(done, done + len(rows))[:, None]
        if pointed:
            position = _write_data(file, position, page, [(specs[n], batch[n].data) for n in pointed], table)
        for number, (name, spec) in enumerate(specs.items()):
            own = table[:, pointed.index(name)] if _has_data(spec) else None
            _fill(rows[f"f{number}"], spec, batch[name], own)
        file.seek(rows_at + done * row_type.itemsize)
        file.write(rows.tobytes())
        allocations.append(table)
        done += len(rows)
    table_at = -(-position // page) * page if pointed else data_at  # FFCV may read whole pages
    file.truncate(table_at)
    file.seek(table_at)
    file.writelines(table.tobytes() for table in allocations)
    file.seek(0)
    file.write(_HEADER.pack(VERSION, len(specs), page, count, table_at))


def _write_data(
    file: BinaryIO, position: int, page: int, columns: list[tuple[Spec, Any]], table: np.ndarray
) -> int:
    file.seek(position)
    closing = [int(spec.kind == "json") for spec, _ in columns]
    spans = []
    for values in zip(*(data for _, data in columns), strict=True):
        # Each value gets an aligned address of its own, even if empty: FFCV finds sizes by address.
        rooms = [(len(value) + extra + 7) // 8 * 8 or 8 for value, extra in zip(values, closing, strict=True)]
        if position % page + sum(rooms) > page:
            position = file.seek(position + -position % page)
        for value, room, extra in zip(values, rooms, closing, strict=True):
            spans.append((position, len(value) + extra))
            file.write(value)
            if room > len(value):
                file.write(bytes(room - len(value)))
            position += room
    table[..., 1:] = np.array(spans, "<u8").reshape(len(table), -1, 2)
    return position


def _fill(column: np.ndarray, spec: Spec, stored: Stored, allocations: np.ndarray | None) -> None:
    if allocations is None:
        column[:] = stored.data.view(column.dtype)[:, 0]
    elif spec.size is not None:
        column[:] = allocations[:, 1]
    elif stored.integers is None:
        column["pointer"], column["size"] = allocations[:, 1], allocations[:, 2]
    else:
        column["mode"], column["height"], column["width"] = stored.integers.T
        column["pointer"] = allocations[:, 1]


def _descriptor(name: str, spec: Spec) -> bytes:
    arguments = b""
    if spec.dtype is not None:
        descr = json.dumps([["", spec.dtype.str]]).encode()
        arguments = _ARRAY.pack(*spec.shape, *[0] * (MOST_DIMENSIONS - len(spec.shape)), len(descr)) + descr
    return _DESCRIPTOR.pack(_TYPES.index(spec.kind), name.encode(), arguments)
