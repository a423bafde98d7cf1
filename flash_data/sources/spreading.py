"""From how many places at once files of records are read, and into how many parts they are cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flash_data.core.reader import Spread


class _Parts(NamedTuple):
    """Parts have `usual` bytes, or fewer down to `least` if there would otherwise not be `wanted` in all."""

    usual: int
    least: int
    wanted: int
    lanes: int


# A part costs a seek on a disk, but a request on a server; and a remote lane holds a connection.
_LOCAL = _Parts(usual=2 << 20, least=128 << 10, wanted=384, lanes=256)
_REMOTE = _Parts(usual=16 << 20, least=1 << 20, wanted=64, lanes=64)
_MOST_PARTS = 1 << 16
_PARTS_OF_A_SMALL_SHARD = 8
_FEWEST_PARTS = 64  # in all, so that even one shard fills the usual lanes
_SAMPLES_A_PART = 2
# By a decoder's memory.
_LANES_BY_COMPRESSION = {None: 64, "gzip": 64, "zlib": 64, "zstd": 32, "xz": 16, "bzip2": 16}
_LANES_UNPACKED_WHOLE = 4
_SMALL_RECORD_BYTES = 8 << 10
LOCAL_THREADS = 4
MOST_CONNECTIONS = _REMOTE.lanes


def spread_over(
    files: int,
    sizes: Sequence[int] | None,
    *,
    local: bool,
    compression: str | None,
    record_bytes: int,
) -> Spread:
    """For so many files. `sizes` are those of some or all, or None if they cannot be cut."""
    lanes = _LANES_BY_COMPRESSION.get(compression, _LANES_UNPACKED_WHOLE)
    threads = LOCAL_THREADS if local else None
    if local and compression in ("gzip", "zlib"):  # neither a connection nor much memory for a lane
        return Spread(_LOCAL.lanes, threads, None, record_bytes)
    if compression is not None or not sizes:
        return Spread(lanes, threads, None, record_bytes)
    sizing = _LOCAL if local else _REMOTE
    parts = _count_parts(sum(sizes) // len(sizes), files, record_bytes, sizing)
    return Spread(
        lanes=min(sizing.lanes, max(lanes, files, parts * files * 2 // 5)),
        # With small records the time goes into parsing, and more threads only queue for the GIL.
        threads=threads and (2 if record_bytes < _SMALL_RECORD_BYTES else threads),
        cut=parts if parts > 1 else None,
        record_bytes=record_bytes,
    )


def _count_parts(size: int, shards: int, record_bytes: int, sizing: _Parts) -> int:
    small = min(_PARTS_OF_A_SMALL_SHARD, -(-sizing.wanted // shards))
    wanted = max(size // sizing.usual, small, -(-_FEWEST_PARTS // shards))
    return min(wanted, size // max(sizing.least, _SAMPLES_A_PART * record_bytes), _MOST_PARTS // shards)
