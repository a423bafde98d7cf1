"""Where a shard's samples begin: to cut it into parts, and to find members that lie apart in good time.

A survey reads an uncompressed shard's headers from its start, which alone shows for certain what it holds.
Half samples show as samples with different fields, or with just one. Shards without either need no survey.

A part begins at the first ordinary sample after a byte offset, which is found by searching for a header.
An archive inside a member could mislead that search. So a survey confirms each place in small data, and in
large data each place that looks odd. Lastly, the part before fails unless a sample really ends there.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import itertools
import os
import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import BinaryIO, NamedTuple

from flash_data.codecs.tar import headers
from flash_data.codecs.tar.headers import Blocks, tar_compression
from flash_data.codecs.tar.samples import Dots, Kind, Misgrouped, Parser, RecordRun, decoded, split_name
from flash_data.errors import DataError, Throttled
from flash_data.io.compression import Decompressed
from flash_data.io.local import LocalFile, local_errors
from flash_data.io.shard_cache import ShardCache
from flash_data.io.streams import start_transfer
from flash_data.io.transfer import Changed, Outage, RandomAccess, Unavailable
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_local, redact
from flash_data.support.locks import Lock

SURVEYED_SAMPLES = 250_000
SURVEYED_REMOTE_BYTES = 2 << 30
_SURVEYED_HEAD_BYTES = 4 << 20
_BUFFER_BYTES = 64 << 10
_REMOTE_BUFFER_BYTES = 512 << 10  # many lanes may survey at once
_MOST_OFFSETS = 1024  # that are kept of each shard
_locks = [Lock() for _ in range(64)]
HELD_BYTES = 16 << 20
_ALWAYS_HELD_BYTES = 128 << 10
_TAIL_BYTES = 64 << 10
_LONG_TAIL_BYTES = 2 << 20
HEAD_BYTES = 64 << 10
_REMOTE_BUFFER = 512 << 10
_LOCAL_BUFFER = 16 << 10
_SEARCH_BYTES = 64 << 10
_FIRST_SAMPLES = 4
_SAMPLES_TRIED = 8
_MAGIC_AT = 257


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
    # Or the lanes of a shard's parts would all survey it at once.
    with _locks[hash(shard) % len(_locks)], local_errors(redact(shard.url)):
        return _survey(shard, most_bytes)


def checked_survey(shard: ShardFile) -> TarSurvey:
    """Raises Misgrouped, before any half of a sample has been given."""
    found = survey(shard)
    if isinstance(found.fault, Misgrouped):
        raise copy.copy(found.fault)
    return found


@functools.lru_cache(maxsize=16_384)
def _survey(shard: ShardFile, most_bytes: int | None) -> TarSurvey:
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
    some_offsets = offsets[:: len(offsets) // _MOST_OFFSETS + 1]
    return TarSurvey(some_offsets, parser.sound_to, parser.grouping.kinds, fault)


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
            checked_survey(self._shard())

    def vouches(self) -> bool:
        return not self._sees_all and checked_survey(self._shard()).sound_to >= self._blocks.offset

    def _may_be_half(self, fields: Kind) -> bool:
        if self._is_local and not self.usual:
            return True
        # Every rank that has a part would read all headers, so optional members alone are no reason.
        head = survey(self._shard(), _SURVEYED_HEAD_BYTES)
        if isinstance(head.fault, Misgrouped):
            return True
        return any(map(fields.isdisjoint, head.kinds)) or not any(map(fields.issuperset, head.kinds))

    def _check_tail(self, fields: Kind) -> None:
        if self._is_local and not _ends_alike(self._shard(), fields):
            checked_survey(self._shard())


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
def _ends_alike(shard: ShardFile, fields: Kind) -> bool:
    """Whether the shard's last member has one of these fields. Files that were appended later do not."""
    with open(shard.url, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        for length in (_TAIL_BYTES, _LONG_TAIL_BYTES):
            file.seek(headers.padded(max(0, size - length)))
            for name in _names_backwards(file.read(length)):
                if parts := split_name(name, shard.dots == "key"):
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


class TarCut(NamedTuple):
    """With `alike_only`, a part begins only at a sample with the fields of one of the shard's first."""

    parts: int
    alike_only: bool = False


class _Sample(NamedTuple):
    start: int
    key: bytes
    fields: Kind


class ShardMap:
    """What a look at one state of a shard has shown. A sound shard's parts depend on its bytes alone.

    Attributes:
        info: That state.
        seeks: The storage serves ranges.
        compression: Its kind, or None.
        record_bytes: The largest member whose header was seen.
        kinds: Those of its first samples, once it has been cut.
    """

    def __init__(self, shard: ShardFile, head: bytes, seeks: bool | None) -> None:
        self._shard, self.info, self.seeks = shard, shard.info, seeks
        self.compression = tar_compression(head)
        self.record_bytes = _largest_member(head, self.compression)
        self.kinds: set[Kind] = set()
        self._starts: dict[tuple[int, TarCut], int | None] = {}
        self._searching: dict[int, Lock] = {}  # by the part whose start is read
        self._key_patterns: set[bytes] | None = None

    def span(self, number: int, cut: TarCut, is_small: bool) -> tuple[int, int | None] | None:
        """Where a part starts and ends, the last one at None. None for a part without samples."""
        start = 0 if number == 0 else self._start(number, cut, is_small)
        if start is None:
            return None
        later = (self._start(other, cut, is_small) for other in range(number + 1, cut.parts))
        return start, next((end for end in later if end is not None), None)

    def check_grouping(self) -> None:
        """Raises Misgrouped, before any half of a sample has been given."""
        if self.compression is None:
            checked_survey(self._shard)

    def _start(self, number: int, cut: TarCut, is_small: bool) -> int | None:
        size = self.info.size
        if size is None or self.compression is not None:
            return None
        self._read_first_samples()
        if not self.kinds or any_apart(self.kinds):  # halves, of which reading must see all
            return None
        with self._searching.setdefault(number, Lock()):  # the lanes on both sides ask at once
            if (number, cut) not in self._starts:
                low, high = (headers.padded(size * bound // cut.parts) for bound in (number, number + 1))
                with self._open() as file:
                    start = self._choose(file, low, high, cut.alike_only, is_small and not cut.alike_only)
                self._starts[number, cut] = start
        return self._starts[number, cut]

    def _read_first_samples(self) -> None:
        with self._searching.setdefault(0, Lock()):
            if self._key_patterns is None:
                with self._open() as file:
                    first = list(islice(self._samples(file, 0), _FIRST_SAMPLES))
                self.kinds = {sample.fields for sample in first}
                self._key_patterns = {_pattern_of(sample.key) for sample in first}

    def _choose(self, file: BinaryIO, low: int, high: int, alike_only: bool, is_small: bool) -> int | None:
        if is_small and isinstance(survey(self._shard).fault, Misgrouped):
            return None
        found = self._search(file, low, high)
        if alike_only or any(field.endswith("tar") for kind in self.kinds for field in kind):
            sample, is_odd = next((other for other in found if other.fields in self.kinds), None), False
        else:
            sample, is_odd = self._most_ordinary(found)
        if sample is None or not (is_odd or is_small):
            return sample and sample.start
        start = self._confirmed(file, sample.start)
        return start if start is not None and start < high else None

    def _most_ordinary(self, found: Iterator[_Sample]) -> tuple[_Sample | None, bool]:
        """The first sample that looks like the shard's own, and whether a survey must confirm it."""
        tried = []
        for sample in islice(found, _SAMPLES_TRIED):
            if sample.fields in self.kinds and self._has_usual_key(sample):
                return sample, False
            tried.append(sample)
        for sample in tried:
            if (
                sample.fields in self.kinds
                or sample.fields in survey(self._shard, _SURVEYED_HEAD_BYTES).kinds
            ):
                # A key is a weak sign, too weak to download a shard for.
                return sample, not self._has_usual_key(sample) and is_local(self._shard.url)
        return next(iter(tried), None), True

    def _has_usual_key(self, sample: _Sample) -> bool:
        assert self._key_patterns
        pattern, *others = self._key_patterns
        return bool(others or re.fullmatch(pattern, sample.key.rpartition(b"/")[2]))

    def _confirmed(self, file: BinaryIO, offset: int) -> int | None:
        """The first place from `offset` on where reading in order is between two samples."""
        found = checked_survey(self._shard)
        if offset >= found.sound_to:
            return None if found.fault else offset
        known = found.offsets[bisect_right(found.offsets, offset) - 1]
        file.seek(known)
        blocks = Blocks(file, known, self.info.size, buffer_bytes=headers.BLOCK)  # a run for each sample
        for run in Parser(blocks, "", "key" if self._shard.dots == "key" else "field", keep_data=False):
            if run.offset >= offset or blocks.offset >= found.sound_to:
                return run.offset if run.offset >= offset else None
        return None

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        url = self._shard.url
        with local_errors(url):
            if is_local(url):
                yield io.BufferedReader(LocalFile(url, 0, self.info), _LOCAL_BUFFER)
            else:
                around = self._shard.cache.around if self._shard.cache else None
                file = RandomAccess(url, self._shard.options, self.info, around)
                yield io.BufferedReader(file, _REMOTE_BUFFER)

    def _search(self, file: BinaryIO, offset: int, limit: int) -> Iterator[_Sample]:
        """What look like samples, between two offsets."""
        while (header := _next_header(file, offset, limit)) is not None:
            offset = header + headers.BLOCK
            for sample in self._samples(file, header):
                if sample.start >= limit:
                    return
                yield sample
                offset = sample.start + headers.BLOCK

    def _samples(self, file: BinaryIO, offset: int) -> Iterator[_Sample]:
        """Each whole sample, up to an end marker or to damage."""
        key, start, fields = b"", None, set[str]()
        trusted = from_start = offset == 0  # any other header may have its long name in the one before
        while True:
            file.seek(offset)
            try:
                entry = headers.peek_entry(Blocks(file, offset, buffer_bytes=headers.BLOCK))
            except DataError as error:
                if error.file is not None:  # the storage has failed, which says nothing about the bytes
                    raise
                return
            named = entry and trusted and entry.kind != headers.OTHER
            member = split_name(entry.name, self._shard.dots == "key") if entry and named else None
            if entry is None or (member and member[0] != key):
                if start is not None:
                    yield _Sample(start, key, frozenset(fields))
                if entry is None or member is None:
                    return
                start = offset if key or from_start else None
                key, fields = member[0], set()
            if member:
                fields.add(decoded(member[1]).lower())
            offset, trusted = offset + entry.headers + headers.padded(entry.size), True
            if offset > (self.info.size or 0):
                return


def _pattern_of(key: bytes) -> bytes:
    """Matches the keys that are built like this one: words for words, and padded numbers as wide."""
    pattern = b""
    for run in re.findall(rb"\d+|\D+", key.rpartition(b"/")[2]):
        if re.match(rb"0\d", run):
            pattern += rb"\d{%d}" % len(run)
        else:
            pattern += rb"\d+" if run.isdigit() else rb"\D+"
    return pattern


def _next_header(file: BinaryIO, offset: int, limit: int) -> int | None:
    while offset < limit:
        file.seek(offset)
        data = file.read(min(_SEARCH_BYTES, limit - offset))
        # The same byte of each block, which in a header begins "ustar".
        letters, block = data[_MAGIC_AT :: headers.BLOCK], -1
        while (block := letters.find(b"u", block + 1)) >= 0:
            if headers.is_header(data[block * headers.BLOCK : (block + 1) * headers.BLOCK]):
                return offset + block * headers.BLOCK
        offset += _SEARCH_BYTES
    return None


def _largest_member(head: bytes, compression: str | None) -> int:
    stored = io.BytesIO(head)
    blocks = Blocks(Decompressed(stored, compression) if compression else stored, buffer_bytes=HEAD_BYTES)
    largest = 0
    with contextlib.suppress(DataError):
        while blocks.offset < HEAD_BYTES and (entry := headers.peek_entry(blocks)):
            largest = max(largest, entry.size)
            blocks.skip(min(HEAD_BYTES, entry.headers + headers.padded(entry.size)))
    return largest
