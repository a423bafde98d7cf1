"""The class names that our writer notes at the start of each tar shard (docs/internals/formats.md).

They are the comment of a global PAX header, which other readers of tar files pass over.
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from flash_data.codecs.tar.headers import BLOCK, tar_compression
from flash_data.codecs.text import parse_json
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.compression import Decompressed
from flash_data.io.transports import Options
from flash_data.io.urls import is_local, is_pipe, redact

_MARK = "flash-data classes "
_RECORD = re.compile(rb"(\d{1,8}) comment=" + _MARK.encode())
_TYPE_AT = 156
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def pax_headers(classes: Sequence[str | None] | None) -> dict[str, str]:
    """What `tarfile.open` takes to note these names."""
    return {} if classes is None else {"comment": _MARK + json.dumps(classes)}


def noted_classes(urls: Sequence[str], options: Options) -> list[str] | None:
    """Those of these shards, if all have them. One shard speaks for all that differ only in their number."""
    series = defaultdict(list)
    for url in urls:
        series[_LAST_NUMBER.sub("", redact(url))].append(url)
    known = None
    for shards in series.values():
        classes = _of_series(shards, options)
        if classes is None:
            return None
        if known is not None and classes != known:
            raise DataError(
                f"it was written with other classes than {redact(urls[0])}, so their labels disagree",
                file=redact(shards[0]),
                fix="make a source of each set of shards and join them with fd.Mix, or pass classes=",
            )
        known = classes
    return known


def _of_series(shards: list[str], options: Options) -> list[str] | None:
    for url in dict.fromkeys([shards[0], shards[-1]]):
        if is_pipe(url) or (is_local(url) and not os.path.isfile(url)):
            continue  # a look would use it up
        try:
            return _read_note(url, options)
        except DataError:
            continue  # reading its samples will say what is wrong, and may skip them
    return None


def _read_note(url: str, options: Options) -> list[str] | None:
    head = _head(url, 2 * BLOCK, options)
    record = _RECORD.match(head, BLOCK)
    if record is None or head[_TYPE_AT] != ord("g"):
        return None
    end = BLOCK + int(record[1])
    if end > len(head):
        head = _head(url, end, options)
    classes = parse_json(head[record.end() : end])
    return classes if isinstance(classes, list) else None


def _head(url: str, size: int, options: Options) -> bytes:
    """The first bytes of the archive, also if it has been compressed since."""
    stored = remote.read_bytes(url, size, options=options)
    if (compression := tar_compression(stored)) is None:
        return stored
    head, filled = memoryview(bytearray(size)), 0
    with remote.open_stream(url, options=options) as file:
        unpacked = Decompressed(file, compression)
        while filled < size and (count := unpacked.readinto(head[filled:])):
            filled += count
    return bytes(head[:filled])
