"""How the loader reads a RecordFiles source."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from flash_data.core.reader import Chunk, Epoch, Location, Shard, ShardPart, Spread, Traits
from flash_data.errors import DataError, Throttled
from flash_data.io.transfer import Changed, Interrupted, Outage
from flash_data.sources.base import ShardedSourceReader
from flash_data.sources.records.storage import FileLook, RecordStorage
from flash_data.sources.spreading import spread_over

if TYPE_CHECKING:
    from flash_data.sources.records.source import RecordFiles

Record = tuple[int, int, bytes]  # the file's number, the position in it, and the bytes
_LEAST_BYTES, _MOST_BYTES = 16 << 10, 1 << 20
_GLANCE_BYTES = 8 << 10
_CHUNK_RECORDS = 256
_PROBED_FILES, _PROBED_RECORDS = 3, 6
# Two remote parts may both download the record between them, so it must be a small share of each.
_RECORDS_A_REMOTE_PART = 16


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


class RecordReader(ShardedSourceReader["RecordFiles"]):
    def __init__(self, source: RecordFiles, storage: RecordStorage, epoch: Epoch | None = None) -> None:
        super().__init__(source)
        self._storage, self._epoch = storage, epoch or Epoch()
        self._lost: dict[int, DataError] | None = None if epoch is None else {}

    def traits(self) -> Traits:
        return Traits(user_code=not vars(type(self.source)).get("on_threads"))

    def for_epoch(self, epoch: Epoch) -> RecordReader:
        return RecordReader(self.source, self._storage, epoch)

    def has_steady_shards(self) -> bool:
        return True

    def shards(self) -> Sequence[Shard]:
        return self._parts if self._epoch.cut else self._files()

    def count(self) -> int | None:
        counts: list[Any] = [file.samples for file in self._storage.files]
        return sum(counts) if self.source.length is None and None not in counts else self.source.length

    def spread(self) -> Spread:
        if self._storage.spread is None or not self._storage.spread.sure:
            self._storage.spread = self._look()
        return self._storage.spread

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        parts = self._epoch.cut or 1
        number, part = divmod(index, parts)
        name, stated = self._storage.names[number], self._storage.files[number].samples
        if self._lost and number in self._lost:  # each of its parts would wait through all the retries
            raise DataError(self._lost[number].cause, file=name, fix=self._lost[number].fix)
        records: list[Record] = []
        sizes: list[int] = []
        room = most = self._buffer_bytes
        count = 0
        try:
            with closing(self._records(number, part, parts, cursor)) as found:
                for item in found:
                    if item is not None:
                        records.append((number, *item))
                        sizes.append(len(item[1]))
                        room, count = room - sizes[-1], count + 1
                    if item is None or room <= 0 or len(records) == _CHUNK_RECORDS:
                        yield _chunk(records, sizes)
                        records, sizes, room = [], [], most
        except DataError as error:
            error.file = name
            if self._lost is not None and isinstance(error, Outage | Changed):
                self._lost[number] = DataError(error.cause, fix=error.fix)
            yield _chunk(records, sizes)
            raise
        yield _chunk(records, sizes)
        if parts == 1 and cursor is None and stated not in (None, count):
            cause = f"the file has {count} samples, but is said to have {stated}"
            raise DataError(cause, file=name, fix="copy or write the file again")

    def load(self, refs: Any) -> Sequence[Any]:
        return list(map(self.source.decode, refs)) if not self.traits().user_code else super().load(refs)

    def locate(self, ref: Record) -> Location:
        return self._storage.names[ref[0]], self.source.key(ref[0], ref[1])

    def toggle_sizes(self) -> None:
        self._storage.toggle_sizes()

    def cache_key(self) -> object:
        own = {
            name: value
            for name, value in vars(self.source).items()
            if value is not self._storage and name != "length"
        }
        return type(self.source), own, self._storage.versions()

    def close(self) -> None:
        self._storage.interrupt()

    def _files(self) -> list[Shard]:
        names = self._storage.names
        return list(map(Shard, names, self._storage.sizes or [None] * len(names)))

    @functools.cached_property
    def _parts(self) -> list[Shard]:
        parts = self._epoch.cut
        return [
            ShardPart(file.name, file.size and file.size // parts, part=(number, part, parts))
            for number, file in enumerate(self._files())
            for part in range(parts)
        ]

    @property
    def _buffer_bytes(self) -> int:
        return min(_MOST_BYTES, max(_LEAST_BYTES, self._epoch.buffer_bytes // 2))

    def _records(
        self, number: int, part: int, parts: int, start: int | None
    ) -> Generator[tuple[int, bytes] | None, None, None]:
        """Gives None where a closing loader broke in. If that was another one, ours asks for more."""
        given = 0
        while True:
            try:
                with closing(self._part(FilePart(number, part, parts, None, start))) as found:
                    for item in islice(found, given, None):
                        start, given = item[0], 1
                        yield item
                return
            except Interrupted:
                yield None

    def _part(self, part: FilePart) -> Generator[tuple[int, bytes], None, None]:
        source, storage, number = self.source, self._storage, part.number
        is_whole = part.parts == 1 and part.start is None
        if is_whole:
            look, begun = storage.begin(number, source.compression, self._epoch)
        else:
            look, begun = storage.look(number, source.compression), None
        size = look.info.size
        if look.compression or not size:  # the first part takes all
            if part.part:
                return
            part = part._replace(parts=1)
        raw: Any
        if not is_whole and (raw := storage.open_ranges(number, look, self._epoch)):
            part = part._replace(read_to=functools.partial(setattr, raw, "end"))
            part.read_to((size or 0) * (part.part + 1) // part.parts)
        else:
            raw = storage.open(number, look, self._epoch, source.unpacked_size(number), begun)
        with io.BufferedReader(raw, self._buffer_bytes) as file:
            yield from source.records(file, part._replace(size=size))

    def _look(self) -> Spread:
        """The first file that can be read stands for all."""
        storage, sure = self._storage, True
        for number in range(min(_PROBED_FILES, len(storage.files))):
            try:
                look = storage.look(number, self.source.compression)
                cuts = bool(self.source.can_cut and look.seeks and look.info.size)
                record_bytes = self._record_bytes(number, look, cuts and not look.compression)
            except Throttled:
                raise
            except DataError as error:  # reported when its turn comes
                sure = sure and not isinstance(error, Outage)
                continue
            sizes = storage.sizes or [look.info.size or 0]
            spread = spread_over(
                len(storage.files),
                sizes if cuts else None,
                local=storage.local,
                compression=look.compression,
                record_bytes=record_bytes,
            )
            if spread.cut and not storage.local:
                most = sum(sizes) // len(sizes) // max(1, _RECORDS_A_REMOTE_PART * record_bytes)
                spread = spread._replace(cut=min(spread.cut, most) if most > 1 else None)
            return spread._replace(sure=sure)
        return Spread(sure=sure)

    def _record_bytes(self, number: int, look: FileLook, cuts: bool) -> int:
        """The size of the record that a byte lies in, on average."""
        raw = self._storage.glance(number, look, self.source.unpacked_size(number))
        with io.BufferedReader(raw, _GLANCE_BYTES) as file:
            found = self.source.record_sizes(file, FilePart(number, 0, 1, look.info.size, None))
            sizes = list(islice(found, _PROBED_RECORDS if cuts else 1))
        return sum(size * size for size in sizes) // max(1, sum(sizes))


def _chunk(records: list[Record], sizes: list[int]) -> Chunk:
    return Chunk(records, sizes, records[0][1] if records else None)
