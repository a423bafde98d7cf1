"""A pack on disk: a manifest and Arrow IPC files of one record batch each (docs/internals/formats.md).

The manifest says where each buffer is, so reading parses no Arrow metadata and needs no pyarrow.
"""

from __future__ import annotations

import json
import operator
import os
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.codecs.stored import Spec, Stored
from flash_data.codecs.text import parse_json
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.flat import open_flat
from flash_data.io.transports import Options

FORMAT = "flash_data.pack"
VERSION = 1
MANIFEST = "pack.json"
DRAFT, PLAN = "unfinished", "pack-plan.json"
CHECKSUMS = "__crc32__"
PART_NAME = re.compile(r"part-[0-9-]+\.arrow")
_LONGEST_MANIFEST = 256 << 20
_LARGEST_PART = 1 << 40
_COPY_AGAIN = "copy the pack again, or write it again"
Value = tuple[tuple[int, ...], bytes]  # integers and data


class Groups(NamedTuple):
    """The first sample of each run. With `names`, runs of one name belong together."""

    starts: list[int]
    names: list[str] | None

    @staticmethod
    def from_json(found: Any, count: int) -> Groups | None:
        """Raises ValueError or TypeError if it does not describe `count` samples."""
        if found is None:
            return None
        starts, names = found
        is_ascending = all(map(operator.le, starts, [*starts[1:], count]))
        if starts[:1] != [0] or set(map(type, starts)) != {int} or not is_ascending:
            raise ValueError("the episodes do not divide the samples")
        if names is not None and (len(names) != len(starts) or set(map(type, names)) != {str}):
            raise ValueError("the episodes' names do not fit them")
        return Groups(starts, names)


def too_many_groups() -> DataError:
    return DataError(
        "the list of which samples belong together is too long to be read back",
        fix="write tar shards, or write each source of a Mix on its own",
    )


def manifest_bytes(
    specs: Mapping[str, Spec],
    parts: list[dict[str, Any]],
    classes: Sequence[str | None] | None = None,
    groups: Groups | None = None,
) -> bytes:
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "samples": sum(part["rows"] for part in parts),
        "fields": [{"name": name, **spec.to_json()} for name, spec in specs.items()],
        "classes": classes,
        "parts": parts,
    }
    if groups is not None:
        manifest["groups"] = groups
        if len(json.dumps(manifest)) >= _LONGEST_MANIFEST - 32:
            raise too_many_groups()
    return json.dumps({**manifest, "crc32": _checksum(manifest)}).encode() + b"\n"


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def read_manifest(folder: str, options: Options = None) -> dict[str, Any]:
    url = remote.join(folder, MANIFEST)
    name = remote.redact(url)
    if not remote.exists(url, options=options):
        if remote.exists(remote.join(folder, f"{DRAFT}/{PLAN}"), options=options):
            raise unfinished(folder)
        raise DataError(
            f"not a pack: there is no {MANIFEST}", file=remote.redact(folder), fix="check the path"
        )
    manifest = parse_json(remote.read_bytes(url, _LONGEST_MANIFEST, options=options), file=name)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise DataError("not a pack's manifest", file=name, fix=_COPY_AGAIN)
    if isinstance(manifest.get("version"), int) and manifest["version"] > VERSION:
        raise DataError(
            f"the pack has format version {manifest['version']}, and this flash_data reads {VERSION}",
            file=name,
            fix="upgrade flash_data",
        )
    if manifest.get("crc32") != _checksum({key: value for key, value in manifest.items() if key != "crc32"}):
        raise DataError("the manifest is damaged: its checksum is wrong", file=name, fix=_COPY_AGAIN)
    return manifest


def unfinished(path: str) -> DataError:
    return DataError(
        "writing began but has not finished",
        file=remote.redact(path),
        fix="run the same DatasetWriter call again; it continues where it stopped",
    )


class PackReader:
    """Gathers stored values by row. Safe on several threads.

    A part's `buffers` are file positions: the checksums, then each field's integers, offsets and data.
    """

    def __init__(
        self, folder: str, manifest: dict[str, Any], options: Options, window: int | None, checksums: bool
    ) -> None:
        try:
            self._read_layout(manifest)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            name = remote.redact(remote.join(folder, MANIFEST))
            raise DataError(f"the manifest makes no sense ({error})", file=name, fix=_COPY_AGAIN) from None
        self.identity = f"{manifest['crc32']:08x}"
        self._parts, self._options = manifest["parts"], options
        urls = [remote.join(folder, part["file"]) for part in self._parts]
        self._flat = open_flat(urls, self._sizes.tolist(), options, window)
        self._ends = self._flat.bases + self._sizes
        self._addresses = np.ascontiguousarray((self._buffers + self._flat.bases[:, None]).T)
        self._checksums = checksums
        self._is_local = remote.is_local(folder)
        self._checked: dict[tuple[str, ...], np.ndarray] = {}

    def _read_layout(self, manifest: dict[str, Any]) -> None:
        self.specs = {str(field["name"]): Spec.from_json(field) for field in manifest["fields"]}
        self.classes = None if manifest["classes"] is None else list(manifest["classes"])
        self._numbers = {name: number for number, name in enumerate(self.specs)}
        strides = [4 * len(self.specs)]
        for spec in self.specs.values():
            strides += [8 * spec.integers, 8 * (spec.size is None), spec.size or 0]
        parts = manifest["parts"]
        for part in parts:
            rows, size, buffers = part["rows"], part["bytes"], part["buffers"]
            if not PART_NAME.fullmatch(part["file"]):
                raise ValueError(f"a part is called {part['file']!r}")
            are_whole = all(type(number) is int for number in (rows, size, part["crc32"], *buffers))
            if not are_whole or not 0 < rows < size < _LARGEST_PART:
                raise ValueError(f"the numbers of {part['file']}")
            if not all(0 <= at <= size - 8 - rows * step for at, step in zip(buffers, strides, strict=True)):
                raise ValueError(f"a buffer lies outside {part['file']}")
        self._sizes = np.array([part["bytes"] for part in parts], np.int64)
        self._buffers = np.array([part["buffers"] for part in parts], np.int64).reshape(-1, len(strides))
        self._starts = np.cumsum([0, *(part["rows"] for part in parts)])
        self.count = int(self._starts[-1])
        if self.count != manifest["samples"] or not self.specs:
            raise ValueError("the parts do not add up")
        self.groups = Groups.from_json(manifest.get("groups"), self.count)

    def take(self, indices: np.ndarray, names: tuple[str, ...]) -> dict[str, Stored]:
        self._flat.check()
        parts = self._starts.searchsorted(indices, "right") - 1
        rows = indices - self._starts[parts]
        stored = {name: self._column(name, indices, parts, rows) for name in names}
        if self._checksums and not self._is_local:  # what is fetched again must be checked again
            self._check(stored, indices, np.arange(len(indices)), parts, rows)
        elif self._checksums:
            if (checked := self._checked.get(names)) is None:
                checked = self._checked[names] = np.zeros(self.count, bool)
            if len(new := np.flatnonzero(~checked[indices])):
                self._check(stored, indices, new, parts, rows)
                checked[indices] = True
        return stored

    def _column(self, name: str, indices: np.ndarray, parts: np.ndarray, rows: np.ndarray) -> Stored:
        spec, first = self.specs[name], 1 + 3 * self._numbers[name]
        integers = None
        size = spec.size
        data = self._addresses[first + 2][parts]
        if size is not None:
            return Stored(None, self._flat.rows(data + rows * size, size))
        if width := 8 * spec.integers:
            integers = self._flat.rows(self._addresses[first][parts] + rows * width, width).view("<i8")
        starts, ends = self._flat.rows(self._addresses[first + 1][parts] + rows * 8, 16).view("<i8").T
        outside = (starts < 0) | (ends < starts) | (ends > self._ends[parts] - data)
        if outside.any():
            raise self._damaged(name, int(indices[outside.argmax()]), "it points outside the file")
        return Stored(integers, self._flat.views(data + starts, ends - starts))

    def _check(
        self,
        stored: dict[str, Stored],
        indices: np.ndarray,
        new: np.ndarray,
        parts: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        """Checks the values at the places `new`."""
        width = 4 * len(self.specs)
        expected = self._flat.rows(self._addresses[0][parts[new]] + rows[new] * width, width).view("<u4")
        for name, (integers, data) in stored.items():
            values = [data[at] for at in new.tolist()] if isinstance(data, list) else _split(data, new)
            seeds = [0] * len(new) if integers is None else map(zlib.crc32, _split(integers, new))
            wrong = np.fromiter(map(zlib.crc32, values, seeds), "<u4") != expected[:, self._numbers[name]]
            if wrong.any():
                raise self._damaged(name, int(indices[new[wrong.argmax()]]), "its checksum is wrong")

    def _damaged(self, name: str, index: int, cause: str) -> DataError:
        return DataError(
            f"field {name!r} is damaged: {cause}", file=self.file_of(index), sample=index, fix=_COPY_AGAIN
        )

    def file_of(self, index: int) -> str:
        return remote.redact(self._flat.urls[int(self._starts.searchsorted(index, "right")) - 1])

    def block_starts(self, block_bytes: int) -> np.ndarray:
        steps = np.maximum(1, np.diff(self._starts) * block_bytes // self._sizes).tolist()
        firsts = self._starts.tolist()
        return np.concatenate([[], *map(np.arange, firsts, firsts[1:], steps)]).astype(np.int64)

    @property
    def data_bytes(self) -> int:
        return int(self._sizes.sum())

    def verify(self) -> None:
        for url, part in zip(self._flat.urls, self._parts, strict=True):
            crc = 0
            with remote.open_stream(url, options=self._options) as file:
                while piece := file.read(1 << 22):
                    crc = zlib.crc32(piece, crc)
            if crc != part["crc32"]:
                raise DataError(
                    "the file is damaged: its checksum is wrong", file=remote.redact(url), fix=_COPY_AGAIN
                )


def _split(table: np.ndarray, rows: np.ndarray) -> Sequence[bytes]:
    """Some rows as bytes, which is much quicker than a view of each."""
    if not table.shape[1]:
        return [b""] * len(rows)
    chosen = table if len(rows) == len(table) else table[rows]
    return chosen.view(f"V{table.shape[1] * table.itemsize}")[:, 0].tolist()


def checksum(value: Value) -> int:
    integers, data = value
    return zlib.crc32(data, zlib.crc32(struct.pack(f"<{len(integers)}q", *integers)) if integers else 0)


def write_part(path: Path, specs: Mapping[str, Spec], rows: Sequence[Sequence[Value]]) -> dict[str, Any]:
    """Returns the part's entry in the manifest. The file appears whole or not at all."""
    import pyarrow as pa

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
    import pyarrow as pa

    count, size = len(values), spec.size
    data = b"".join([value[1] for value in values])
    if spec.kind in ("int", "float"):
        return _numbers(np.dtype("<i8" if spec.kind == "int" else "<f8"), data)
    if size is not None:
        dtype = spec.dtype
        if size and dtype.kind in "iuf" and dtype.itemsize <= 8 and dtype.isnative:
            return pa.FixedSizeListArray.from_arrays(_numbers(dtype, data), size // dtype.itemsize)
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
    import pyarrow as pa

    buffer = pa.py_buffer(data)
    return pa.Array.from_buffers(pa.from_numpy_dtype(dtype), buffer.size // dtype.itemsize, [None, buffer])


def _buffers(spec: Spec, array: Any) -> list[Any]:
    """The buffers of integers, offsets and data."""
    if spec.size is not None:
        return [None, None, array.buffers()[-1]]
    if not spec.integers:
        return [None, *array.buffers()[1:]]
    return [array.field(1).buffers()[-1], *array.field(0).buffers()[1:]]
