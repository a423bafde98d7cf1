"""Finds members that lie apart before their halves are handed out, and not only once both were read.

Half samples show as samples with different fields, or with just one. Shards without either cost nothing.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
from collections.abc import Iterable, Iterator

from flash_data.codecs.tar import headers
from flash_data.codecs.tar.blocks import Blocks
from flash_data.codecs.tar.names import Dots, Misgrouped, decoded, split_name
from flash_data.codecs.tar.samples import Parser, RecordRun
from flash_data.errors import DataError
from flash_data.io.local import LocalFile
from flash_data.io.transports import FileInfo

HELD_BYTES = 16 << 20
SURVEYED_SAMPLES = 250_000
_MAGIC_AT = 257
_TAIL_BYTES = 64 << 10
_LONG_TAIL_BYTES = 2 << 20


def whole_samples(
    parser: Parser, file: LocalFile | None, dots: Dots, held_bytes: int, part: bool
) -> Iterator[RecordRun]:
    """The parser's runs.

    Args:
        file: The shard, if it is a local file that is not compressed.
        part: The parser reads one of many parts, so a survey must have a strong reason.
    """
    kinds = parser.grouping.kinds
    held: list[RecordRun] = []
    known = hold_until = 0
    tail_checked = False
    try:
        for run in parser:
            if len(kinds) > known:
                known = len(kinds)
                if not held and (known > 1 or any(len(kind) == 1 for kind in kinds)):
                    hold_until = run.offset + min(HELD_BYTES, held_bytes)
                differ = known > 1 and (not part or any_apart(kinds))
                if file and (
                    differ
                    or not (tail_checked or _ends_alike(file.path, file.info, dots, max(kinds, key=len)))
                ):
                    _survey(file.path, file.info, dots)
                    hold_until = 0
                tail_checked = True
            held.append(run)
            if run.offset >= hold_until:
                yield from held
                held = []
    except DataError as error:
        if not isinstance(error, Misgrouped):
            yield from held
        raise
    yield from held


def any_apart(kinds: Iterable[frozenset[str]]) -> bool:
    """Whether two kinds of sample share no field, as the halves of one do."""
    return any(first.isdisjoint(second) for first, second in itertools.combinations(kinds, 2))


@functools.lru_cache(maxsize=16_384)
def _ends_alike(path: str, info: FileInfo, dots: Dots, fields: frozenset[str]) -> bool:
    """Whether the shard's last member has one of these fields. Files that were appended later do not."""
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        for length in (_TAIL_BYTES, _LONG_TAIL_BYTES):
            file.seek(headers.padded(max(0, size - length)))
            for name in _names_backwards(file.read(length)):
                if parts := split_name(name, dots == "key"):
                    return decoded(parts[1]).lower() in fields
    return False  # members this big have few headers to read


def _names_backwards(tail: bytes) -> Iterator[bytes]:
    at, cut = len(tail), False
    while (at := tail.rfind(b"ustar", 0, at)) >= 0:
        start = at - _MAGIC_AT
        header = tail[start : start + headers.BLOCK]
        if start % headers.BLOCK or not headers.is_header(header):
            continue
        if cut and header[156] in b"Lx":  # it has the whole of the name that filled the next header
            with contextlib.suppress(DataError):
                if entry := headers.peek_entry(Blocks(io.BytesIO(tail[start:]))):
                    yield entry.name
        cut = header[99] != 0
        if header[156] == ord("0") and not cut:
            yield headers.header_name(header)


@functools.lru_cache(maxsize=16_384)
def _survey(path: str, info: FileInfo, dots: Dots) -> None:
    """Read a shard's headers, once for each state of the file."""
    count = 0
    with open(path, "rb") as file:
        try:
            for run in Parser(Blocks(file, 0, info.size), path, dots, keep_data=False):
                count += len(run.records)
                if count > SURVEYED_SAMPLES:
                    return
        except Misgrouped:
            raise
        except DataError:
            return  # reading reports it, after the samples that come before it
