"""The files of a RecordFiles source: their states, how they are opened, and from how many places at once."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from flash_data.core.reader import Epoch, Shard, ShardPart, Spread
from flash_data.errors import DataError, Unkeyable
from flash_data.io import remote
from flash_data.io.local import LocalFile
from flash_data.io.shard_cache import ShardCache
from flash_data.io.streams import Ranges, Unpacked, start_transfer
from flash_data.io.transfer import Download, RandomAccess, ReadAhead
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import identity, is_local, is_pipe, redact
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
_GLANCE_BYTES = 64 << 10
Compression = Callable[[int, bytes], str | None]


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


class _NoVersion:
    """In a cache key, makes a cache on disk ask for a name."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Unkeyable("a command's output, or a shard whose server tells no ETag or time")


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

    def shards(self, parts: int) -> list[Shard]:
        """Each file, or each of its `parts`."""
        if parts not in self._shards:
            sizes = self.sizes or [None] * len(self.names)
            shards = list(map(Shard, self.names, sizes))
            if parts > 1:
                shards = [
                    ShardPart(file.name, file.size and file.size // parts, part=(number, part, parts))
                    for number, file in enumerate(shards)
                    for part in range(parts)
                ]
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
            version: object = info.version if info.version and info.size is not None else _NoVersion()
            versions.append((f"{key_of(identity(url)):016x}", info.size, version))
        return versions

    def _present_states(self, listed: Mapping[int, FileInfo]) -> list[FileInfo]:
        def state(number: int) -> FileInfo:
            if number in listed:
                return listed[number]
            return remote.stat(self._urls[number], options=self._options)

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
        sizing, files = _LOCAL if self.local else _REMOTE, len(self.files)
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

        def open_at(offset: int) -> RandomAccess:
            file = RandomAccess(url, self._options, info, self.cache.around if self.cache else None)
            file.seek(offset)
            return file

        return Unpacked(
            url, open_at, look.compression, info.size, unpacked_size=unpacked_size, input_bytes=_GLANCE_BYTES
        )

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
