"""`RecordFiles`: the base of formats whose files hold one record of bytes after another."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar

from flash_data.core.reader import Chunk, Epoch, Location, Reader, Shard, ShardedReader, Spread, Traits
from flash_data.core.walk import Mark, walk, walk_records
from flash_data.errors import DataError, Throttled
from flash_data.io import remote
from flash_data.io.compression import compression_of
from flash_data.io.shard_cache import cache_for
from flash_data.io.transfer import Changed, Interrupted, Outage
from flash_data.io.urls import as_text, basename, is_local, is_pipe, local_path
from flash_data.sources.base import ShardedSource, ShardedSourceReader, checked_classes, checked_length
from flash_data.sources.derived.wrapper import leaves
from flash_data.sources.shards.storage import FileLook, RecordStorage

Record = tuple[int, int, bytes]  # the file's number, the position in it, and the bytes
AnyFiles = TypeVar("AnyFiles", bound="RecordFiles")
_LEAST_BUFFER, _MOST_BUFFER = 16 << 10, 1 << 20
_GLANCE_BYTES = 8 << 10
_CHUNK_RECORDS = 256
_PROBED_FILES, _PROBED_RECORDS = 3, 6
# Two remote parts may both download the record between them, so it must be a small share of each.
_RECORDS_A_REMOTE_PART = 16
_LARGE_RECORD_BYTES, _MOST_RECORD_BYTES = 16 << 20, 1 << 30
_SMALLER = "copy the file again if it is damaged, or write smaller samples"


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


class FilesReader(ShardedSourceReader[AnyFiles]):
    """Cuts the files into parts, and sees each part through faults. A subclass finds the records in one."""

    # `read_part` begins with an empty chunk, once its download runs. The loader can then open parts ahead.
    opens_early = False
    epoch: Epoch | None = None

    def __init__(self, source: AnyFiles, epoch: Epoch | None = None) -> None:
        super().__init__(source)
        self.epoch = epoch
        self._lost: dict[int, DataError] = {}

    def read_part(self, number: int, part: int, epoch: Epoch, cursor: Any) -> Iterator[Chunk]:
        """The chunks of one of a file's `parts`."""
        raise NotImplementedError

    def check_count(self, number: int, cursor: Any, count: int) -> None:
        """Raises DataError if a whole file should not have `count` records from `cursor` on."""
        raise NotImplementedError

    def spread_like(self, number: int) -> Spread:
        """The Spread if all files are like this one."""
        raise NotImplementedError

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
        try:
            count = yield from self._unbroken_chunks(number, part, epoch, cursor)
            if self.parts == 1:
                self.check_count(number, cursor, count)
        except DataError as error:
            error.file = name
            if isinstance(error, Outage | Changed):
                self._lost[number] = DataError(error.cause, fix=error.fix)
            raise

    def _unbroken_chunks(
        self, number: int, part: int, epoch: Epoch, cursor: Any
    ) -> Generator[Chunk, None, int]:
        """Goes on from the last cursor where a read is interrupted. Returns the number of records."""
        reached = Mark(cursor=cursor)
        while True:
            try:
                for chunk, mark in walk(self.read_part(number, part, epoch, reached.cursor), reached):
                    repeated = reached.ordinal - mark.ordinal
                    reached = mark.at(max(reached.ordinal, mark.ordinal + len(chunk.records)))
                    yield Chunk(chunk.records[repeated:], chunk.sizes[repeated:]) if repeated else chunk
                return reached.ordinal
            except Interrupted:
                # Some loader of this source is closing. If it is another one, ours asks for more.
                yield Chunk([], [])


class RecordReader(FilesReader[RecordFiles]):
    """Finds the records with the source's `records`."""

    def count(self) -> int | None:
        counts = [file.samples for file in self.storage.files]
        if self.source.length is not None or None in counts:
            return self.source.length
        return sum(filter(None, counts))

    def check_count(self, number: int, cursor: Any, count: int) -> None:
        stated = self.storage.files[number].samples
        if cursor is None and stated not in (None, count):
            cause = f"the file has {count} samples, but is said to have {stated}"
            raise DataError(cause, fix="copy or write the file again")

    def load(self, refs: Any) -> Sequence[Any]:
        return super().load(refs) if self.traits().user_code else list(map(self.source.decode, refs))

    def locate(self, ref: Record) -> Location:
        return self.storage.names[ref[0]], self.source.key(ref[0], ref[1])

    def cache_key(self) -> object:
        unkeyed = ("_storage", "_listed", "length")
        own = {name: value for name, value in vars(self.source).items() if name not in unkeyed}
        return type(self.source), own, self.storage.versions({})

    def read_part(self, number: int, part: int, epoch: Epoch, cursor: int | None) -> Iterator[Chunk]:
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


def toggle_sizes(reader: Reader) -> None:
    """Have all its files learn or forget their sizes, which are part of its fingerprint where known."""
    for storage in {leaf.storage for leaf in leaves(reader) if isinstance(leaf, FilesReader)}:
        storage.toggle_sizes()


def take(file: BinaryIO, size: int) -> bytes:
    """The next `size` bytes, or fewer at the file's end. `read` alone would allocate them all first."""
    if size <= _LARGE_RECORD_BYTES:
        return file.read(size)
    if size > _MOST_RECORD_BYTES:
        raise DataError(
            f"a record is said to have {size:,} bytes, and the limit is 1 GiB",
            fix=_SMALLER,
        )
    data = io.BytesIO()
    try:
        while piece := file.read(min(_LARGE_RECORD_BYTES, size - data.tell())):
            data.write(piece)
        return data.getvalue()
    except MemoryError:
        data.close()
        raise DataError(f"there is no memory for a record of {size:,} bytes", fix=_SMALLER) from None
