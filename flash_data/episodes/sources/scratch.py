"""Decoded Parquet rows, laid out for gathering.

Parquet can only be decoded a row group at a time, so each is decoded when first needed and kept here: in
memory if the whole table is small, else in a nameless temporary file that is mapped, and that the system
pages out as it needs. The mappings are shared, so forked workers fill one copy between them.
"""

from __future__ import annotations

import logging
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from flash_data.episodes.sources.arrays import ColumnType, from_blob
from flash_data.support import locks
from flash_data.support.descriptors import read_at, write_at

ABSENT, KEPT, FAULTY = 0, 1, 2
MEMORY_BYTES = 256 << 20
RESERVED_DISK_BYTES = 2 << 30
_SPAN = ColumnType("numbers", np.dtype(np.int64), (2,))  # where a blob starts, and its length

_append_lock = locks.Lock()


class Scratch:
    """Room for `size` rows. `state` says of each row whether it is here."""

    def __init__(self, fields: Mapping[str, ColumnType], size: int) -> None:
        self._blobs = {name for name, field in fields.items() if field.kind != "numbers"}
        layouts = {name: _SPAN if name in self._blobs else field for name, field in fields.items()}
        self._starts, total = {}, 0
        for name, field in layouts.items():
            self._starts[name] = total
            total += -(-size * field.dtype.itemsize * int(np.prod(field.shape)) // 64) * 64
        self._on_disk, self._warned = total > MEMORY_BYTES, False
        self._file = self._temporary_file(total) if self._on_disk or self._blobs else -1
        if self._on_disk:
            memory = mmap.mmap(self._file, total, access=mmap.ACCESS_READ)
            if hasattr(mmap, "MADV_RANDOM"):
                memory.madvise(mmap.MADV_RANDOM)
        else:
            memory = mmap.mmap(-1, max(total, 1))
        self._arrays = {
            name: np.ndarray((size, *field.shape), field.dtype, memory, self._starts[name])
            for name, field in layouts.items()
        }
        self.state = np.ndarray((size,), np.uint8, mmap.mmap(-1, size))

    def _temporary_file(self, size: int) -> int:
        with tempfile.TemporaryFile(prefix="flash_data-") as file:
            file.truncate(size)
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        values = self._arrays[name].take(rows, axis=0)
        if name not in self._blobs:
            return values
        spans = values.reshape(-1, 2).tolist()
        found = (from_blob(read_at(self._file, size, start)) for start, size in spans)
        return np.fromiter(found, object, len(spans)).reshape(rows.shape)

    def keep(self, first: int, columns: Mapping[str, Any], faulty: np.ndarray) -> None:
        """Store consecutive rows, unless the disk is nearly full. Blob columns are lists of bytes."""
        try:
            if self._file >= 0 and shutil.disk_usage(tempfile.gettempdir()).free < RESERVED_DISK_BYTES:
                raise OSError(f"under {RESERVED_DISK_BYTES >> 30} GiB are free")
            for name, values in columns.items():
                self._write(name, first, self._append(values) if name in self._blobs else values)
        except OSError as error:
            if not self._warned:
                self._warned = True
                logging.getLogger("flash_data").warning(
                    "Decoded rows cannot be kept in %s (%s), so further ones are read from Parquet for "
                    "every batch, which is slow. Point TMPDIR at a larger disk.",
                    tempfile.gettempdir(),
                    error,
                )
            return
        self.state[first : first + len(faulty)] = np.where(faulty, FAULTY, KEPT)

    def _write(self, name: str, first: int, values: np.ndarray) -> None:
        array = self._arrays[name]
        if self._on_disk:  # through the mapping, a full disk would kill the process
            data = np.ascontiguousarray(values).data.cast("B")
            write_at(self._file, [data], self._starts[name] + first * array.strides[0])
        else:
            array[first : first + len(values)] = values

    def _append(self, blobs: list[bytes]) -> np.ndarray:
        sizes = np.fromiter(map(len, blobs), np.int64, len(blobs))
        with _append_lock, locks.locked_file(self._file) if locks.CAN_FORK else nullcontext():
            start = os.fstat(self._file).st_size
            os.ftruncate(self._file, start + int(sizes.sum()))
        write_at(self._file, [b"".join(blobs)], start)
        return np.stack([start + np.cumsum(sizes) - sizes, sizes], 1)
