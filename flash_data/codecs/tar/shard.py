"""One shard, wherever it is: read from a cursor, surveyed, and cut into parts that can be read alone.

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
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from flash_data.codecs.tar.samples import (
    BLOCK,
    OTHER,
    ZEROS,
    Blocks,
    CutShort,
    Dots,
    Kind,
    Misgrouped,
    Parser,
    Record,
    RecordRun,
    cut_short,
    decoded,
    header_name,
    is_header,
    padded,
    peek_entry,
    split_name,
    tar_compression,
)
from flash_data.errors import DataError, Throttled, Unskippable
from flash_data.io import remote
from flash_data.io.compression import Decompressed, Rejoined
from flash_data.io.local import LocalFile, local_errors, unavailable
from flash_data.io.shard_cache import ShardCache
from flash_data.io.streams import Pipe, start_transfer
from flash_data.io.transfer import Changed, Outage, ReadAhead, Unavailable
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_local, is_pipe, redact
from flash_data.support.locks import Lock

_SMALLEST_BUFFER = 16 << 10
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
class Settings:
    """`run_pipes` may only be set for URLs that the user wrote."""

    dots: Dots = "auto"
    options: Options = field(default=None, repr=False)
    cache: ShardCache | None = None
    run_pipes: bool = False


class TarCursor(NamedTuple):
    """`offset` counts uncompressed bytes; `plain` says that it is an offset in the file itself."""

    offset: int = 0
    samples: int = 0
    plain: bool = False


def looks_like_tar(head: bytes) -> bool:
    """From a file's first bytes: a tar archive, or something compressed that may be one."""
    kind = tar_compression(head)
    if kind == "gzip":
        with contextlib.suppress(DataError):
            head, kind = Blocks(Decompressed(io.BytesIO(head), kind)).peek(2 * BLOCK), None
    return kind is not None or is_header(head[:BLOCK]) or head.startswith(2 * ZEROS)


class Reading(NamedTuple):
    """Which part of a shard to read, and with how much memory.

    Attributes:
        span: Where the part starts and ends, in a shard that is not compressed.
        info: The state that the file must be in, where an earlier look has found one.
        in_steps: Hold no connection between reads, because very many shards are being read at once.
        kinds: Those of the shard's first samples, if it is cut.
        by_reference: Large members may be left in a local file, as Extents.
    """

    span: tuple[int, int | None] = (0, None)
    info: FileInfo | None = None
    buffer_bytes: int = 64 << 20
    in_steps: bool = False
    kinds: Collection[Kind] = ()
    by_reference: bool = False


class ShardReader:
    """Gives (records, sizes, TarCursor of the first record as a list). A download or command starts at once.

    `url` is as a listing gives it. Close it. `interrupt`, from another thread, ends a read that is waiting
    with `transfer.Interrupted`.
    """

    def __init__(
        self,
        url: str,
        settings: Settings,
        cursor: TarCursor | None = None,
        reading: Reading | None = None,
        *,
        keep_data: bool = True,
    ) -> None:
        self._url, self._name, self._is_local = url, redact(url), is_local(url)
        self._settings, self._keep_data = settings, keep_data
        self._reading = reading = reading or Reading()
        self._cursor = cursor or TarCursor(reading.span[0], 0, reading.span[0] > 0)
        self._buffer_bytes = max(_SMALLEST_BUFFER, reading.buffer_bytes // 2)
        self._start = self._cursor.offset if self._cursor.plain and not is_pipe(url) else 0
        self._stream: Any = None
        if not self._is_local:
            self._stream = start_transfer(
                url,
                settings.options,
                self._start,
                reading.span[1],
                info=reading.info,
                buffer_bytes=reading.buffer_bytes,
                in_steps=reading.in_steps,
                cache=settings.cache,
                run_pipes=settings.run_pipes,
            )

    def __iter__(self) -> Generator[tuple[list[Record], list[int], list[Any] | None], None, None]:
        cursor, end = self._cursor, self._reading.span[1]
        try:
            blocks, runs, is_plain = self._runs()
            # What cannot seek is parsed from its start, so that it has the same faults as without the stop.
            count = cursor.samples if blocks.offset == cursor.offset else 0
            try:
                for records, sizes, offset in runs:
                    given = cursor.samples - count  # before the saved position
                    here = [*cursor] if given > 0 else [offset, count, is_plain]
                    count += len(records)
                    if given > 0:
                        records, sizes = records[given:], sizes[given:]
                    yield records, sizes, here if records else None
            except CutShort as error:
                if end is None:
                    raise
                raise self._crossing(end, error) from None
            if count < cursor.samples:
                raise cut_short(blocks, "before the saved position")
        except OSError as error:
            raise unavailable(error, self._name) from None
        except DataError as error:
            error.file = self._name
            raise
        except MemoryError:
            raise DataError(
                "a sample is larger than the memory that is left",
                file=self._name,
                fix="cut it into several samples, or raise the limit on memory",
            ) from None
        finally:
            self.close()

    def interrupt(self) -> None:
        if isinstance(self._stream, ReadAhead | Pipe):
            self._stream.interrupt()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _runs(self) -> tuple[Blocks, Iterable[RecordRun], bool]:
        reading = self._reading
        is_part = reading.span != (0, None)
        blocks, file, is_plain = self._open_blocks()
        watch = None
        if file is not None or (is_plain and not self._is_local and not is_pipe(self._url)):
            watch = ShardWatch(self._url, self._shard_file, blocks, reading.kinds if is_part else ())
        parser = Parser(
            blocks,
            self._name,
            self._settings.dots,
            keep_data=self._keep_data,
            file=file,
            end=reading.span[1],
            watch=watch,
            by_reference=reading.by_reference,
        )
        return blocks, parser if file or is_part else held_back(parser, reading.buffer_bytes), is_plain

    def _open_blocks(self) -> tuple[Blocks, LocalFile | None, bool]:
        """The unpacked bytes, the file if they are those of a local one, and whether they were stored so."""
        start, end = self._reading.span
        info = self._reading.info
        if self._stream is None and (info is not None or os.path.isfile(self._url)):
            self._stream = LocalFile(self._url, self._start, info)
        elif self._stream is None:  # a named pipe, or nothing at all
            self._stream = remote.open_stream(self._url, self._start)
        head = b"" if self._start or start or end is not None else self._head()
        kind = tar_compression(head)
        stream = self._stream
        file = stream if kind is None and isinstance(stream, LocalFile) else None
        if file is None and head:
            stream = Rejoined(head, stream)
        if kind is not None:
            stream = Decompressed(stream, kind, self._buffer_bytes // 2)
        elif end is not None:
            stream = _Ended(stream, self._start, end)
        size = None
        if file is not None:
            size = file.info.size if end is None else end + _Ended.MARKER
        return Blocks(stream, self._start, size, buffer_bytes=self._buffer_bytes), file, kind is None

    def _shard_file(self) -> ShardFile:
        settings = self._settings
        info = self._stream.info if isinstance(self._stream, LocalFile) else self._reading.info
        info = info or remote.stat(self._url, options=settings.options)
        return ShardFile(self._url, info, settings.dots, settings.options, settings.cache)

    def _crossing(self, end: int, error: DataError) -> DataError:
        """Why a member reaches past the end of its part."""
        found = checked_survey(self._shard_file())
        if found.fault is not None and found.sound_to < end:
            return copy.copy(found.fault)
        return Unskippable(
            f"the member that holds byte {end} is itself an archive of samples like the shard's own, and "
            "shuffling took those for the shard's",
            sample=error.sample,
            fix="compress the archives inside the shard, or the shard as a whole",
        )

    def _head(self) -> bytes:
        head = b""
        while len(head) < BLOCK and (piece := self._stream.read(BLOCK - len(head))):
            head += piece
        return head


def count_samples(url: str, settings: Settings) -> int:
    return sum(len(records) for records, _, _ in ShardReader(url, settings, keep_data=False))


class _Ended(io.RawIOBase):
    """A stream that stands at `position`, with an end marker in place of whatever follows `end`."""

    MARKER = 2 * BLOCK

    def __init__(self, stream: Any, position: int, end: int) -> None:
        self._stream, self._position, self._end = stream, position, end

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = self._stream.seek(offset)
        return offset

    def readinto(self, buffer: Any) -> int:
        wanted = max(0, min(len(buffer), self._end - self._position))
        count = self._stream.readinto(buffer[:wanted]) if wanted else 0
        if count == wanted and self._position + count >= self._end:
            zeros = max(0, min(len(buffer) - count, self._end + self.MARKER - self._position - count))
            buffer[count : count + zeros] = bytes(zeros)
            count += zeros
        self._position += count
        return count

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(max(0, min(size, self._end - self._position)))
        self._position += len(data)
        return data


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
        self._find_shard = find_shard
        self._found: ShardFile | None = None
        self._blocks = blocks
        self._is_local = is_local(url)
        self._sees_all = blocks.offset == 0 and not usual
        self.usual = usual
        self._has_met = bool(usual)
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

    def _shard(self) -> ShardFile:
        self._found = self._found or self._find_shard()
        return self._found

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
    known = 0
    hold_until = _ALWAYS_HELD_BYTES
    holds_halves = False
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
            file.seek(padded(max(0, size - length)))
            for name in _names_backwards(file.read(length)):
                if parts := split_name(name, shard.dots == "key"):
                    return decoded(parts[1]).lower() in fields
    return False  # members this big have few headers to read


def _names_backwards(tail: bytes) -> Iterator[bytes]:
    at, cut = len(tail), False
    while (at := tail.rfind(b"ustar", 0, at)) >= 0:
        start = at - _MAGIC_AT
        header = tail[start : start + BLOCK]
        if start % BLOCK or not is_header(header):
            continue
        if cut and header[156] in b"Lx":  # it has the whole of the name that filled the next header
            with contextlib.suppress(DataError):
                if entry := peek_entry(Blocks(io.BytesIO(tail[start:]))):
                    yield entry.name
        cut = header[99] != 0
        if header[156] == ord("0") and not cut:
            yield header_name(header)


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
        if (number, cut) in self._starts:
            return self._starts[number, cut]
        if size is None or self.compression is not None:
            return None
        self._read_first_samples()
        if not self.kinds or any_apart(self.kinds):  # halves, of which reading must see all
            return None
        with self._searching.setdefault(number, Lock()):  # the lanes on both sides ask at once
            if (number, cut) not in self._starts:
                low, high = (padded(size * bound // cut.parts) for bound in (number, number + 1))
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
            sample = next((other for other in found if other.fields in self.kinds), None)
            is_odd = False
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
        blocks = Blocks(file, known, self.info.size, buffer_bytes=BLOCK)  # a run for each sample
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
                file = remote.RandomAccess(url, self._shard.options, self.info, around)
                yield io.BufferedReader(file, _REMOTE_BUFFER)

    def _search(self, file: BinaryIO, offset: int, limit: int) -> Iterator[_Sample]:
        """What look like samples, between two offsets."""
        while (header := _next_header(file, offset, limit)) is not None:
            offset = header + BLOCK
            for sample in self._samples(file, header):
                if sample.start >= limit:
                    return
                yield sample
                offset = sample.start + BLOCK

    def _samples(self, file: BinaryIO, offset: int) -> Iterator[_Sample]:
        """Each whole sample, up to an end marker or to damage."""
        key, start, fields = b"", None, set[str]()
        trusted = from_start = offset == 0  # any other header may have its long name in the one before
        while True:
            file.seek(offset)
            try:
                entry = peek_entry(Blocks(file, offset, buffer_bytes=BLOCK))
            except DataError as error:
                if error.file is not None:  # the storage has failed, which says nothing about the bytes
                    raise
                return
            named = entry and trusted and entry.kind != OTHER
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
            offset, trusted = offset + entry.headers + padded(entry.size), True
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
        letters, block = data[_MAGIC_AT::BLOCK], -1
        while (block := letters.find(b"u", block + 1)) >= 0:
            if is_header(data[block * BLOCK : (block + 1) * BLOCK]):
                return offset + block * BLOCK
        offset += _SEARCH_BYTES
    return None


def _largest_member(head: bytes, compression: str | None) -> int:
    stored = io.BytesIO(head)
    blocks = Blocks(Decompressed(stored, compression) if compression else stored, buffer_bytes=HEAD_BYTES)
    largest = 0
    with contextlib.suppress(DataError):
        while blocks.offset < HEAD_BYTES and (entry := peek_entry(blocks)):
            largest = max(largest, entry.size)
            blocks.skip(min(HEAD_BYTES, entry.headers + padded(entry.size)))
    return largest
