"""The two Arrow IPC messages that a cache appends, written by hand so that caching needs no pyarrow.

The stream's schema is fixed: `id: uint64, entry: large_binary`.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

ALIGNMENT = 64

# What `pyarrow.Schema.serialize` gives for that schema, with neither column nullable.
SCHEMA = bytes.fromhex(
    "ffffffffa80000001000000000000a000c000600050008000a000000000104000c00000008000800000004000800000004000000"
    "020000004400000004000000d4ffffff00000013100000001c000000040000000000000005000000656e74727900000004000400"
    "04000000100014000800000007000c00000010001000000000000002100000001c00000004000000000000000200000069640000"
    "0000060008000400060000004000000000000000"
)

_METADATA_BYTES = 208
_PREFIX = struct.pack("<iiI", -1, _METADATA_BYTES, 16)  # continuation marker, length, flatbuffer root
_MESSAGE = struct.pack("<6HihBxI4x", 12, 24, 4, 6, 8, 16, 12, 4, 3, 32)  # vtable; version 5; a RecordBatch
_BATCH = struct.pack("<5H6xiII4x", 10, 24, 16, 4, 8, 16, 24, 60)  # vtable; where its nodes and buffers are


def batch_head(position: int, ids: np.ndarray, sizes: Sequence[int]) -> bytes:
    """All of a record batch that comes before its entries, which then start on an aligned position.

    `position` is where the batch will be in the file. It and each size must be a multiple of 8.
    """
    rows, total = len(sizes), sum(sizes)
    columns = ids.astype("<u8").tobytes() + np.cumsum([0, *sizes]).astype("<i8").tobytes()
    columns += bytes(-(position + 8 + _METADATA_BYTES + len(columns)) % ALIGNMENT)
    buffers = (0, 0, 0, 8 * rows, 0, 0, 8 * rows, 8 * rows + 8, len(columns), total)  # offset, length, ...
    return b"".join(
        (
            _PREFIX,
            _MESSAGE,
            struct.pack("<q", len(columns) + total),
            _BATCH,
            struct.pack("<q4xI4q4xI10q", rows, 2, rows, 0, rows, 0, 5, *buffers),
            columns,
        )
    )
