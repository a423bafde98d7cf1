"""Finds members that lie apart before their halves are handed out, and not only once both were read.

Half samples show as samples with different fields, or with just one. Shards without either cost nothing.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator

from flash_data.codecs.tar import headers
from flash_data.codecs.tar.blocks import Blocks
from flash_data.codecs.tar.names import Dots, Kind, Misgrouped, decoded, split_name
from flash_data.codecs.tar.samples import Parser, RecordRun
from flash_data.codecs.tar.survey import ShardFile, head_of, lock_of, survey
from flash_data.errors import DataError
from flash_data.io.transports import FileInfo
from flash_data.io.urls import is_local

HELD_BYTES = 16 << 20
_ALWAYS_HELD_BYTES = 128 << 10
_MAGIC_AT = 257
_TAIL_BYTES = 64 << 10
_LONG_TAIL_BYTES = 2 << 20


class ShardWatch:
    """Surveys an uncompressed shard at the first sample that may be a half.

    That sample depends on the bytes alone, so a shard is left at the same place in every run.

    Args:
        find_shard: Called only when needed, as it may cost a request.
        blocks: What the reader reads.
        usual: The kinds of the shard's first samples, if the reader has only a part of it.
    """

    def __init__(
        self,
        url: str,
        find_shard: Callable[[], ShardFile],
        blocks: Blocks,
        usual: Collection[Kind],
    ) -> None:
        self._shard, self._blocks = functools.cache(find_shard), blocks
        self._is_local, self._sees_all = is_local(url), blocks.offset == 0 and not usual
        self.usual, self._has_met = usual, bool(usual)
        if self.usual:
            self._check_tail(max(self.usual, key=lambda kind: (len(kind), sorted(kind))))

    def meet(self, fields: Kind) -> None:
        if not self._has_met:
            self._has_met = True
            self._check_tail(fields)
        elif self._may_be_half(fields):
            check_grouping(self._shard())

    def vouches(self) -> bool:
        return not self._sees_all and check_grouping(self._shard())[0] >= self._blocks.offset

    def _may_be_half(self, fields: Kind) -> bool:
        if self._is_local and not self.usual:
            return True
        # Every rank that has a part would read all headers, so optional members alone are no reason.
        kinds, is_misgrouped = head_of(self._shard())
        return is_misgrouped or any(map(fields.isdisjoint, kinds)) or not any(map(fields.issuperset, kinds))

    def _check_tail(self, fields: Kind) -> None:
        if self._is_local and not _ends_alike((shard := self._shard()).url, shard.info, shard.dots, fields):
            check_grouping(shard)


def check_grouping(shard: ShardFile) -> tuple[int, DataError | None]:
    """Raises Misgrouped. Otherwise returns how far the shard is known to be sound, and any fault there."""
    with lock_of(shard):
        sound_to, fault = _survey(shard)
    if isinstance(fault, Misgrouped):
        raise copy.copy(fault)
    return sound_to, copy.copy(fault)


@functools.lru_cache(maxsize=16_384)
def _survey(shard: ShardFile) -> tuple[int, DataError | None]:
    found = survey(shard)
    return found.sound_to, found.fault


def held_back(parser: Parser, held_bytes: int) -> Iterator[RecordRun]:
    """The parser's runs, for a shard that is costly to survey: what may be halves waits for a while."""
    kinds = parser.grouping.kinds
    held: list[RecordRun] = []
    known, hold_until, holds_halves = 0, _ALWAYS_HELD_BYTES, False
    try:
        for run in parser:
            if len(kinds) > known:
                known = len(kinds)
                if not holds_halves and (known > 1 or min(map(len, kinds)) == 1):
                    hold_until = parser.sound_to + max(_ALWAYS_HELD_BYTES, min(HELD_BYTES, held_bytes))
                    holds_halves = True
            held.append(run)
            if parser.sound_to >= hold_until:
                yield from held
                held, holds_halves = [], False
    except DataError as error:
        if not isinstance(error, Misgrouped):
            yield from held
        raise
    yield from held


def any_apart(kinds: Iterable[Kind]) -> bool:
    """Whether two kinds of sample share no field, as the halves of one do."""
    return any(first.isdisjoint(second) for first, second in itertools.combinations(kinds, 2))


@functools.lru_cache(maxsize=16_384)
def _ends_alike(path: str, info: FileInfo, dots: Dots, fields: Kind) -> bool:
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
