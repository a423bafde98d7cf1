"""Finds members that lie apart before their halves are handed out, and not only once both were read.

A survey reads an uncompressed shard's headers from its start, which alone shows for certain what it holds.
Half samples show as samples with different fields, or with just one. Shards without either need no survey.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import itertools
import os
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from flash_data.codecs.tar import headers
from flash_data.codecs.tar.blocks import Blocks
from flash_data.codecs.tar.names import Dots, Kind, Misgrouped, decoded, split_name
from flash_data.codecs.tar.samples import Parser, RecordRun
from flash_data.errors import DataError, Throttled
from flash_data.io.local import LocalFile
from flash_data.io.shard_cache import ShardCache
from flash_data.io.streams import start_transfer
from flash_data.io.transfer import Changed, Outage, Unavailable
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_local, redact
from flash_data.support.locks import Lock

SURVEYED_SAMPLES = 250_000
SURVEYED_REMOTE_BYTES = 2 << 30
HEAD_BYTES = 4 << 20
_BUFFER_BYTES = 64 << 10
_REMOTE_BUFFER_BYTES = 512 << 10  # many lanes may survey at once
_locks = [Lock() for _ in range(64)]
HELD_BYTES = 16 << 20
_ALWAYS_HELD_BYTES = 128 << 10
_MAGIC_AT = 257
_TAIL_BYTES = 64 << 10
_LONG_TAIL_BYTES = 2 << 20


@dataclass(frozen=True)
class ShardFile:
    """One state of a shard, and how to read it."""

    url: str = field(repr=False)
    info: FileInfo
    dots: Dots
    options: Options = field(default=None, compare=False, repr=False)
    cache: ShardCache | None = field(default=None, compare=False)


class TarSurvey(NamedTuple):
    """What reading in order gives.

    Attributes:
        offsets: Some places, in order, between which lie only whole samples.
        sound_to: All before this offset is sound.
        fault: What comes at that offset. None at the end of the shard, or at the survey's limit.
    """

    offsets: array[int]
    sound_to: int
    kinds: set[Kind]
    fault: DataError | None


def survey(shard: ShardFile, most_bytes: int | None = None) -> TarSurvey:
    """A failure of the storage is raised, as it says nothing about the shard."""
    file = LocalFile(shard.url, 0, shard.info) if is_local(shard.url) else None
    most_bytes = most_bytes or (None if file else SURVEYED_REMOTE_BYTES)
    stream = file or start_transfer(
        shard.url, shard.options, info=shard.info, buffer_bytes=_REMOTE_BUFFER_BYTES, cache=shard.cache
    )
    blocks = Blocks(stream, 0, shard.info.size if file else None, buffer_bytes=_BUFFER_BYTES)
    parser = Parser(blocks, redact(shard.url), shard.dots, keep_data=False, file=file)
    offsets, count, fault = array("q"), 0, None
    try:
        with contextlib.closing(stream):
            for run in parser:
                offsets.append(run.offset)
                count += len(run.records)
                if count > SURVEYED_SAMPLES or (most_bytes and parser.sound_to > most_bytes):
                    break
    except (Changed, Outage, Throttled, Unavailable):
        raise
    except DataError as error:
        fault = error.with_traceback(None)
    return TarSurvey(offsets, parser.sound_to, parser.grouping.kinds, fault)


def lock_of(shard: ShardFile) -> Lock:
    """The lanes that read a shard's parts would otherwise all survey it at once."""
    return _locks[hash(shard) % len(_locks)]


def head_of(shard: ShardFile) -> tuple[set[Kind], bool]:
    """The kinds of sample that the shard begins with, and whether they are misgrouped."""
    with lock_of(shard):
        return _head_of(shard)


@functools.lru_cache(maxsize=16_384)
def _head_of(shard: ShardFile) -> tuple[set[Kind], bool]:
    found = survey(shard, HEAD_BYTES)
    return found.kinds, isinstance(found.fault, Misgrouped)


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
