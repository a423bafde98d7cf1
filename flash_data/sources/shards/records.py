"""`RecordFiles`: the base of formats whose files hold one record of bytes after another."""

from __future__ import annotations

import functools
import io
import re
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn, Protocol, Self, TypeVar

from flash_data.core.reader import (
    Chunk,
    Epoch,
    Location,
    Reader,
    Shard,
    ShardedReader,
    ShardPart,
    Spread,
    Traits,
    close_chunks,
    leaves,
    samples_in,
    walk_records,
)
from flash_data.errors import DataError, Throttled, Unkeyable, refuse_lfs_pointer
from flash_data.io import patterns, remote
from flash_data.io.compression import compression_of
from flash_data.io.local import LocalFile, fetched
from flash_data.io.patterns import File
from flash_data.io.shard_cache import ShardCache, cache_for
from flash_data.io.streams import Ranges, Unpacked, start_transfer
from flash_data.io.transfer import Changed, Download, Interrupted, Outage, ReadAhead, Unavailable
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import as_text, basename, identity, is_local, is_pipe, local_path, redact
from flash_data.sources.base import ShardedSource, ShardedSourceReader, checked_classes, checked_length
from flash_data.sources.paths import Probe
from flash_data.sources.split_names import refuse_several_splits
from flash_data.support.optional import is_ours
from flash_data.support.randomness import key_of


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
_LOCAL_THREADS = 4
_HEAD_BYTES = 4096
_GLANCE_BYTES, _GLANCE_INPUT = 8 << 10, 64 << 10
_LEAST_BUFFER, _MOST_BUFFER = 16 << 10, 1 << 20
_CHUNK_RECORDS = 256
_PROBED_FILES, _PROBED_RECORDS = 3, 6
# Two remote parts may both download the record between them, so it must be a small share of each.
_RECORDS_A_REMOTE_PART = 16
_LARGE_RECORD_BYTES, _MOST_RECORD_BYTES = 16 << 20, 1 << 30
_SMALLER = "copy the file again if it is damaged, or write smaller samples"
# What a folder or a glob brings along with the shards.
COMPANION_NAME = re.compile(
    r"(\.(idx|index|jsonl?|parquet|txt|csv|md|pbtxt|config|ya?ml|md5|sha\d*|lock)|LICENSE|README|_SUCCESS)$",
    re.IGNORECASE,
)
Record = tuple[int, int, bytes]  # the file's number, the position in it, and the bytes
AnyFiles = TypeVar("AnyFiles", bound="RecordFiles")
Compression = Callable[[int, bytes], str | None]


class FilePart(NamedTuple):
    """The records that `RecordFiles.records` is asked for. A file's parts must together give each once.

    Attributes:
        number: The file's place in `files`.
        part: Which of the file's parts this is, from 0.
        parts: Into how many about equal parts the file is cut. It is 1 unless the format sets `can_cut`.
        size: The file's stored size in bytes. It is known wherever `parts` is above 1.
        start: To resume, the position of the first record to give. None is the start of the part.
        read_to: Call it with the offset at which your next reads end, so that a remote file is downloaded no
            further. By default that is `size * (part + 1) // parts`. Reading on past it only costs requests.
    """

    number: int
    part: int
    parts: int
    size: int | None
    start: int | None
    read_to: Callable[[int], object] = bool


class RecordFiles(ShardedSource):
    """A format whose files hold records of bytes. Define `records` and `parse`.

    It is then read as tar shards are: from any storage, compressed or not, and from many places at once.

    Args:
        files: As `Probe.shards` lists them. Stated numbers of `samples` give loaders a `len()`.
        length: The number of samples, where the files do not state theirs.
        classes: Class names by label.
        storage_options: As `WebDataset` takes them.
        shard_cache: A folder that keeps copies of remote files. The ranks of a host can share it.
        shard_cache_bytes: Its size limit. By default half of the free space.

    Attributes:
        can_cut: Set it if `records` can give any part of a file that is not compressed.
        on_threads: Set it if `parse` is quick and thread-safe, so that it needs no worker processes.
    """

    can_cut = False
    on_threads = False

    def __init__(
        self,
        files: Sequence[Shard],
        *,
        length: int | None = None,
        classes: Sequence[str] | None = None,
        storage_options: dict[str, Any] | None = None,
        shard_cache: str | Path | None = None,
        shard_cache_bytes: int | None = None,
    ) -> None:
        self.length, self.classes = checked_length(length), checked_classes(classes)
        cache = cache_for(shard_cache, shard_cache_bytes)
        located, states = [], {}
        for number, file in enumerate(files):
            url = as_text(file.name)
            if is_pipe(url):
                raise DataError("a pipe: command can only give tar shards", fix="use a path or a URL")
            if is_local(url):
                url = local_path(url)
                states[number] = remote.stat(url)
            located.append(replace(file, name=url))
        self._storage = RecordStorage(located, states, storage_options, cache)

    def __repr__(self) -> str:
        names = self._storage.names
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return f"{type(self).__name__}({''.join(names[:1])!r}{more})"

    def records(self, file: BinaryIO, part: FilePart) -> Iterator[tuple[int, bytes]]:
        """Find the records of a part. It runs on the reading threads, so leave costly work to `parse`.

        Args:
            file: The unpacked bytes, at their start. It can seek, and is closed for you.
            part: Which records to give.

        Returns:
            Each record's position and bytes. A position is any number at which `part.start` can find it.

        Raises:
            DataError: The rest of the part cannot be read.
        """
        raise NotImplementedError(f"{type(self).__name__} must define records(file, part).")

    def parse(self, data: bytes, number: int) -> dict[str, Any]:
        """Turn a record into a sample's fields, in the workers. `__key__` and `__url__` are added to them.

        Args:
            data: As `records` gave it.
            number: Its file's place in `files`.

        Raises:
            DataError: The record is damaged. Its file and key are filled in for you.
        """
        raise NotImplementedError(f"{type(self).__name__} must define parse(data, number).")

    def compression(self, number: int, head: bytes) -> str | None:
        """How a file is compressed: "gzip", "zlib", "bzip2", "xz", "zstd", "brotli", "snappy" or None.

        Args:
            number: Its place in `files`.
            head: Its first 4 KB. By default these tell gzip, bzip2, xz and Zstandard.
        """
        return compression_of(head)

    def unpacked_size(self, number: int) -> int | None:
        """How many bytes a file has once it is unpacked, if the format states that. It bounds memory."""
        return None

    def record_sizes(self, file: BinaryIO, part: FilePart) -> Iterator[int]:
        """About how large a file's records are. The first few decide how finely the files are cut.

        By default they are read. Define this if their sizes can be told without that.
        """
        return (len(data) for _, data in self.records(file, part))

    def key(self, number: int, position: int) -> str:
        """A sample's `__key__`. By default its file's name and its position, as in "train-3:4096"."""
        return f"{basename(self._storage.names[number])}:{position}"

    def shards(self) -> Sequence[Any]:
        return self._storage.files

    def read(self, shard: Any) -> Iterator[Any]:
        return (record for record, _ in walk_records(self.make_reader(), self._listed.index(shard)))

    def decode(self, record: Any) -> dict[str, Any]:
        number, position, data = record
        name, key = self._storage.names[number], self.key(number, position)
        try:
            return {"__key__": key, "__url__": name, **self.parse(data, number)}
        except DataError as error:
            error.file, error.sample = name, key
            raise
        except MemoryError:
            if len(data) < _LARGE_RECORD_BYTES:  # then it is not this record's fault
                raise
            cause = f"there is no memory to parse a record of {len(data):,} bytes"
            raise DataError(cause, file=name, sample=key, fix="write smaller samples") from None

    def make_reader(self) -> ShardedReader:
        return RecordReader(self)


class RecordReader(ShardedSourceReader[AnyFiles]):
    """Cuts the files into parts, and sees each part through faults."""

    # `read_part` begins with an empty chunk, once its download runs. The loader can then open parts ahead.
    opens_early = False
    epoch: Epoch | None = None

    def __init__(self, source: AnyFiles, epoch: Epoch | None = None) -> None:
        super().__init__(source)
        self.epoch = epoch
        self._lost: dict[int, DataError] = {}

    @property
    def storage(self) -> RecordStorage:
        return self.source._storage

    @property
    def parts(self) -> int:
        """Into how many parts each file is cut."""
        return 1 if self.epoch is None else self.epoch.cut or 1

    def traits(self) -> Traits:
        return Traits(user_code=not vars(type(self.source)).get("on_threads"))  # a subclass says so anew

    def for_epoch(self, epoch: Epoch) -> Self:
        return type(self)(self.source, epoch)

    def has_steady_shards(self) -> bool:
        return True

    def reads_anywhere(self) -> bool:
        return is_ours(type(self)) and is_ours(type(self.source).records)

    def shards(self) -> Sequence[Shard]:
        return self.storage.shards(self.parts)

    def spread(self) -> Spread:
        if self.storage.spread is None or not self.storage.spread.sure:
            self.storage.spread = self._look()
        return self.storage.spread

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        if self.epoch is None:
            return self.for_epoch(Epoch()).chunks(index, cursor)
        number, part = divmod(index, self.parts)
        chunks = self._checked_chunks(number, part, self.epoch, cursor)
        if self.opens_early:
            next(chunks, None)
        return chunks

    def close(self) -> None:
        self.storage.interrupt()

    def _look(self) -> Spread:
        """The first file that can be read stands for all."""
        sure = True
        for number in range(min(_PROBED_FILES, len(self.storage.files))):
            try:
                return self.spread_like(number)._replace(sure=sure)
            except Throttled:
                raise
            except DataError as error:  # reported when its turn comes
                sure = sure and not isinstance(error, Outage)
        return Spread(threads=self.storage.threads, sure=sure)

    def _checked_chunks(self, number: int, part: int, epoch: Epoch, cursor: Any) -> Iterator[Chunk]:
        name = self.storage.names[number]
        if number in self._lost:  # each of its parts would otherwise wait through all the retries
            raise DataError(self._lost[number].cause, file=name, fix=self._lost[number].fix)
        latest, before_latest, count = cursor, 0, 0
        try:
            while True:  # goes on from the latest cursor where a read is interrupted
                chunks, ordinal = self.read_part(number, part, epoch, latest), before_latest
                try:
                    for chunk in chunks:
                        if chunk.cursor is not None:
                            latest, before_latest = chunk.cursor, ordinal
                        repeated = count - ordinal
                        ordinal += len(chunk.records)
                        count = max(count, ordinal)
                        yield Chunk(chunk.records[repeated:], chunk.sizes[repeated:]) if repeated else chunk
                    break
                except Interrupted:
                    # Some loader of this source is closing. If it is another one, ours asks for more.
                    yield Chunk([], [])
                finally:
                    close_chunks(chunks)
            if self.parts == 1:
                self.check_count(number, cursor, count)
        except DataError as error:
            error.file = name
            if isinstance(error, Outage | Changed):
                self._lost[number] = DataError(error.cause, fix=error.fix)
            raise

    def count(self) -> int | None:
        return samples_in(self.storage.files) if self.source.length is None else self.source.length

    def check_count(self, number: int, cursor: Any, count: int) -> None:
        """Raises DataError if a whole file should not have `count` records from `cursor` on."""
        stated = self.storage.files[number].samples
        if cursor is None and stated not in (None, count):
            cause = f"the file has {count} samples, but is said to have {stated}"
            raise DataError(cause, fix="copy or write the file again")

    def load(self, refs: Any) -> Sequence[Any]:
        values = [value for record in refs for value in record]
        if (whole := fetched(values)) is not values:
            each = iter(whole)
            refs = [tuple(islice(each, len(record))) for record in refs]
        return super().load(refs) if self.traits().user_code else list(map(self.source.decode, refs))

    def locate(self, ref: Any) -> Location:
        return self.storage.names[ref[0]], self.source.key(ref[0], ref[1])

    def cache_key(self) -> object:
        unkeyed = ("_storage", "_listed", "length")
        own = {name: value for name, value in vars(self.source).items() if name not in unkeyed}
        return type(self.source), own, self.storage.versions({})

    def read_part(self, number: int, part: int, epoch: Epoch, cursor: Any) -> Iterator[Chunk]:
        records: list[Record] = []
        sizes: list[int] = []
        room = most = _buffer_bytes(epoch)
        try:
            with closing(self._records(FilePart(number, part, self.parts, None, cursor), epoch)) as found:
                for position, data in found:
                    records.append((number, position, data))
                    sizes.append(len(data))
                    room -= len(data)
                    if room <= 0 or len(records) == _CHUNK_RECORDS:
                        yield _chunk(records, sizes)
                        records, sizes, room = [], [], most
        except DataError:
            yield _chunk(records, sizes)
            raise
        yield _chunk(records, sizes)

    def _records(self, part: FilePart, epoch: Epoch) -> Generator[tuple[int, bytes], None, None]:
        source, storage, number = self.source, self.storage, part.number
        is_whole = part.parts == 1 and part.start is None
        if is_whole:
            look, begun = storage.begin(number, source.compression, epoch)
        else:
            look, begun = storage.look(number, source.compression), None
        size = look.info.size
        if look.compression or not size:  # the first part takes all
            if part.part:
                return
            part = part._replace(parts=1)
        raw: Any
        if not is_whole and (raw := storage.open_ranges(number, look, epoch)):
            part = part._replace(read_to=functools.partial(setattr, raw, "end"))
            part.read_to((size or 0) * (part.part + 1) // part.parts)
        else:
            raw = storage.open(number, look, epoch, source.unpacked_size(number), begun)
        with io.BufferedReader(raw, _buffer_bytes(epoch)) as file:
            yield from source.records(file, part._replace(size=size))

    def spread_like(self, number: int) -> Spread:
        """The Spread if all files are like this one."""
        storage, can_cut = self.storage, self.source.can_cut
        look = storage.look(number, self.source.compression)
        record_bytes = self._record_bytes(number, look, can_cut and look.has_parts)
        spread = storage.spread_like(look, record_bytes, can_cut=can_cut)
        if spread.cut and not storage.local:
            most = storage.mean_size(look) // max(1, _RECORDS_A_REMOTE_PART * record_bytes)
            return spread._replace(cut=min(spread.cut, most) if most > 1 else None)
        return spread

    def _record_bytes(self, number: int, look: FileLook, cuts: bool) -> int:
        """The size of the record that a byte lies in, on average."""
        raw = self.storage.glance(number, look, self.source.unpacked_size(number))
        with io.BufferedReader(raw, _GLANCE_BYTES) as file:
            found = self.source.record_sizes(file, FilePart(number, 0, 1, look.info.size, None))
            sizes = list(islice(found, _PROBED_RECORDS if cuts else 1))
        return sum(size * size for size in sizes) // max(1, sum(sizes))


def _buffer_bytes(epoch: Epoch) -> int:
    return min(_MOST_BUFFER, max(_LEAST_BUFFER, epoch.buffer_bytes // 2))


def _chunk(records: list[Record], sizes: list[int]) -> Chunk:
    return Chunk(records, sizes, records[0][1] if records else None)


def find_shards(
    urls: patterns.Urls, options: Options, shards_among: Callable[[list[File]], list[File]], kind: str
) -> Iterator[tuple[list[File], str]]:
    """The shards that each name stands for. A folder must hold one split, but a pattern is taken as meant."""
    try:
        for found, given in patterns.find_each(urls, options=options):
            if not (shards := shards_among(found)):
                cause = f"no {kind} here, only files such as {basename(found[0].url)!r}"
                raise DataError(
                    cause, file=redact(given), fix="check the path; use ** to look into subfolders"
                )
            if found[0].found_by == "folder":
                refuse_several_splits([basename(shard.url) for shard in shards], given, by_file_name=True)
            yield shards, given
    except DataError as error:
        if not isinstance(error, Unavailable):  # the advice to use ** would join the splits
            refuse_split_folders(Probe(urls, storage_options=dict(options or {})))
        raise


def refuse_split_folders(probe: Probe) -> None:
    """For a folder without data of its own, which may be the root of a train and a val folder."""
    if probe.folder is not None:
        refuse_several_splits(probe.sample_names, probe.folder)


def toggle_sizes(reader: Reader) -> None:
    """Have all its files learn or forget their sizes, which are part of its fingerprint where known."""
    for storage in {leaf.storage for leaf in leaves(reader) if isinstance(leaf, RecordReader)}:
        storage.toggle_sizes()


def take(file: BinaryIO, size: int) -> bytes:
    """The next `size` bytes, or fewer at the file's end. `read` alone would allocate them all first."""
    if size <= _LARGE_RECORD_BYTES:
        return file.read(size)
    if size > _MOST_RECORD_BYTES:
        raise DataError(f"a record is said to have {size:,} bytes, and the limit is 1 GiB", fix=_SMALLER)
    data = io.BytesIO()
    try:
        while piece := file.read(min(_LARGE_RECORD_BYTES, size - data.tell())):
            data.write(piece)
        return data.getvalue()
    except MemoryError:
        data.close()
        raise DataError(f"there is no memory for a record of {size:,} bytes", fix=_SMALLER) from None


class _Transfer(Protocol):
    def interrupt(self) -> None: ...


Transfer = TypeVar("Transfer", bound=_Transfer)
_opened: weakref.WeakKeyDictionary[_Transfer, RecordStorage] = weakref.WeakKeyDictionary()


class FileLook(NamedTuple):
    """`info` is the state in which the file must stay. `seeks` says whether its storage serves ranges."""

    info: FileInfo
    seeks: bool | None
    compression: str | None

    @property
    def has_parts(self) -> bool:
        """Whether reading can begin in the middle."""
        return bool(self.seeks and self.info.size and not self.compression)


class NoVersion:
    """In a cache key, makes a cache on disk ask for a name."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Unkeyable("a command's output, or a file whose server tells no ETag or time")


class RecordStorage:
    """The files, and what looks at them have shown. It lasts from epoch to epoch.

    Args:
        files: Their names are absolute paths, URLs or commands.
        states: Those of the local files, by number.
    """

    def __init__(
        self, files: Sequence[Shard], states: dict[int, FileInfo], options: Options, cache: ShardCache | None
    ) -> None:
        self.files, self.cache = list(files), cache
        self._states, self._options = states, dict(options or {})
        self._urls = [file.name for file in files]
        self.names = list(map(redact, self._urls))
        self.local = len(states) == len(files)
        self.sizes = _if_all_known([states.get(number, file).size for number, file in enumerate(files)])
        self.spread: Spread | None = None
        self._looks: dict[int, FileLook] = {}

    @property
    def options(self) -> Options:
        return self._options

    def shards(self, parts: int) -> list[Shard]:
        """Each file, or each of its `parts`."""
        if parts not in self._shards:
            shards: list[Shard] = []
            for number, name in enumerate(self.names):
                size = self.sizes[number] // parts if self.sizes else None
                if parts == 1:
                    shards.append(Shard(name, size))
                else:
                    shards += (ShardPart(name, size, part=(number, part, parts)) for part in range(parts))
            self._shards[parts] = shards
        return self._shards[parts]

    @functools.cached_property
    def _shards(self) -> dict[int, list[Shard]]:
        return {}

    def toggle_sizes(self) -> None:
        """Learn or forget the sizes, which a checkpoint made on other storage may or may not know."""
        had_sizes, self.sizes = self.sizes is not None, None
        if not had_sizes and not any(map(is_pipe, self._urls)):
            with suppress(DataError):
                self.sizes = _if_all_known([info.size for info in self._present_states({})])
        self._shards.clear()

    def versions(self, listed: Mapping[int, FileInfo]) -> list[tuple[str, int | None, object]]:
        """Changes with any of the files, and holds no secret. Those that are `listed` are not asked for."""
        versions = []
        for url, info in zip(self._urls, self._present_states(listed), strict=True):
            version: object = info.version if info.version and info.size is not None else NoVersion()
            versions.append((f"{key_of(identity(url)):016x}", info.size, version))
        return versions

    def _present_states(self, listed: Mapping[int, FileInfo]) -> list[FileInfo]:
        def state(number: int) -> FileInfo:
            return listed.get(number) or remote.stat(self._urls[number], options=self._options)

        numbers = range(len(self._urls))
        if self.local:
            return list(map(state, numbers))
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(state, numbers))

    @property
    def threads(self) -> int | None:
        """How many threads the lanes need; None for one each."""
        return _LOCAL_THREADS if self.local else None

    def spread_like(self, look: FileLook, record_bytes: int, *, can_cut: bool) -> Spread:
        """The lanes and the number of parts for each file, if all are like the one that was looked at."""
        lanes = _LANES_BY_COMPRESSION.get(look.compression, _LANES_UNPACKED_WHOLE)
        if self.local and look.compression in ("gzip", "zlib"):  # no connection, and little memory for a lane
            lanes = _LOCAL.lanes
        if not (can_cut and look.has_parts):
            return Spread(lanes, self.threads, None, record_bytes)
        sizing = _LOCAL if self.local else _REMOTE
        files = len(self.files)
        parts = _count_parts(self.mean_size(look), files, record_bytes, sizing)
        return Spread(
            lanes=min(sizing.lanes, max(lanes, files, parts * files * 2 // 5)),
            # With small records the time goes into parsing, and more threads only queue for the GIL.
            threads=2 if self.local and record_bytes < _SMALL_RECORD_BYTES else self.threads,
            cut=parts if parts > 1 else None,
            record_bytes=record_bytes,
        )

    def mean_size(self, look: FileLook) -> int:
        """Of all files where their sizes are known, and otherwise of the one that was looked at."""
        return sum(self.sizes) // len(self.sizes) if self.sizes else look.info.size or 0

    def read_head(self, number: int, size: int, info: FileInfo | None) -> tuple[bytes, FileInfo, bool | None]:
        """A file's first bytes, its state, which must be `info` if that is given, and whether it seeks."""
        url = self._urls[number]
        if is_local(url):
            with remote.local_errors(url):
                file = LocalFile(url, 0, info)
                return file.read(size), file.info, True
        download = Download(url, self._options, 0, size, info)  # a copy would not tell whether it seeks
        return download.read_all(), download.info or FileInfo(), download.seeks

    def look(self, number: int, compression: Compression) -> FileLook:
        known = self._looks.get(number)
        if known is None or known.seeks is None:
            state = self._states.get(number) if known is None else known.info
            head, info, seeks = self.read_head(number, _HEAD_BYTES, state)
            refuse_lfs_pointer(head)
            known = self._looks[number] = FileLook(info, seeks, compression(number, head))
        return known

    def begin(self, number: int, compression: Compression, epoch: Epoch) -> tuple[FileLook, ReadAhead | None]:
        """The look at a file that will be read whole. If that takes a request, it is the download's own."""
        url = self._urls[number]
        if number in self._looks or is_local(url):
            return self._looks.get(number) or self.look(number, compression), None
        stream = self.watched(self._transfer(url, None, epoch)(0))
        try:
            head, info = stream.peek(_HEAD_BYTES)
            refuse_lfs_pointer(head)
            look = FileLook(info or FileInfo(), None, compression(number, head))
        except BaseException:
            stream.close()
            raise
        return self._looks.setdefault(number, look), stream

    def open(
        self, number: int, look: FileLook, epoch: Epoch, unpacked_size: int | None, begun: ReadAhead | None
    ) -> Unpacked:
        url = self._urls[number]
        open_at: Callable[[int], Any] = functools.partial(LocalFile, url, info=look.info)
        if not is_local(url):
            open_at = self._transfer(url, look.info, epoch)
        kind, size = look.compression, look.info.size
        return self.watched(Unpacked(url, open_at, kind, size, unpacked_size=unpacked_size, begun=begun))

    def open_ranges(self, number: int, look: FileLook, epoch: Epoch) -> Ranges | None:
        """For reading some of a file. None if that is local, or can only be had from its start."""
        url = self._urls[number]
        if is_local(url) or not look.has_parts:
            return None
        return self.watched(Ranges(self._transfer(url, look.info, epoch), look.info.size or 0))

    def glance(self, number: int, look: FileLook, unpacked_size: int | None) -> Unpacked:
        """For reading a few bytes, with no download running ahead."""
        url, info = self._urls[number], look.info
        if is_local(url) or not look.seeks or not info.size:
            return self.open(number, look, Epoch(buffer_bytes=0), unpacked_size, None)

        def open_at(offset: int) -> remote.RandomAccess:
            file = remote.RandomAccess(url, self._options, info, self.cache.around if self.cache else None)
            file.seek(offset)
            return file

        kind, size = look.compression, info.size
        return Unpacked(url, open_at, kind, size, unpacked_size=unpacked_size, input_bytes=_GLANCE_INPUT)

    def watched(self, transfer: Transfer) -> Transfer:
        """Lets `interrupt` end its reads."""
        _opened[transfer] = self
        return transfer

    def interrupt(self) -> None:
        for file in [ref() for ref in _opened.keyrefs()]:
            if file is not None and _opened.get(file) is self:
                file.interrupt()

    def _transfer(self, url: str, info: FileInfo | None, epoch: Epoch) -> Callable[..., Any]:
        return functools.partial(
            start_transfer,
            url,
            self._options,
            info=info,
            buffer_bytes=epoch.buffer_bytes,
            in_steps=reads_in_steps(epoch),
            cache=self.cache,
        )


def reads_in_steps(epoch: Epoch) -> bool:
    """Whether so many files are read at once that none may hold a connection between its reads."""
    return epoch.streams > _REMOTE.lanes


def _if_all_known(sizes: list[int | None]) -> list[int] | None:
    known = [size for size in sizes if size is not None]
    return known if len(known) == len(sizes) else None


def _count_parts(size: int, shards: int, record_bytes: int, sizing: _Parts) -> int:
    small = min(_PARTS_OF_A_SMALL_SHARD, -(-sizing.wanted // shards))
    wanted = max(size // sizing.usual, small, -(-_FEWEST_PARTS // shards))
    return min(wanted, size // max(sizing.least, _SAMPLES_A_PART * record_bytes), _MOST_PARTS // shards)
