"""The files of a RecordFiles source, wherever they are."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from flash_data.core.reader import Epoch, Shard, Spread
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.local import LocalFile
from flash_data.io.shard_cache import ShardCache
from flash_data.io.streams import Ranges, Unpacked, start_transfer
from flash_data.io.transfer import Download, RandomAccess, ReadAhead
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import as_text, identity, is_local, is_pipe, local_path, redact
from flash_data.sources.spreading import MOST_CONNECTIONS
from flash_data.support.randomness import key_of

_HEAD_BYTES = 4096
_GLANCE_BYTES = 64 << 10
Compression = Callable[[int, bytes], str | None]
_opened: weakref.WeakKeyDictionary[Unpacked | Ranges | ReadAhead, RecordStorage] = weakref.WeakKeyDictionary()


class FileLook(NamedTuple):
    """`info` is the state in which the file must stay. `seeks` says whether its storage serves ranges."""

    info: FileInfo
    seeks: bool | None
    compression: str | None


class RecordStorage:
    """The files, and what looks at them have shown. It lasts from epoch to epoch."""

    def __init__(self, files: Sequence[Shard], options: Options, cache: ShardCache | None) -> None:
        self.files, self.cache, self._options = list(files), cache, dict(options or {})
        given = [as_text(file.name) for file in files]
        self._urls = [local_path(url) if is_local(url) else url for url in given]
        if any(map(is_pipe, self._urls)):
            raise DataError("a pipe: command can only give tar shards", fix="use a path or a URL")
        self.names = list(map(redact, self._urls))
        self.local = all(map(is_local, self._urls))
        self._states = {number: remote.stat(url) for number, url in enumerate(self._urls) if is_local(url)}
        sizes = [self._states.get(number, file).size for number, file in enumerate(files)]
        self.sizes: list[Any] | None = None if None in sizes else sizes
        self.spread: Spread | None = None
        self._looks: dict[int, FileLook] = {}

    def look(self, number: int, compression: Compression) -> FileLook:
        known = self._looks.get(number)
        if known is None or known.seeks is None:
            url = self._urls[number]
            if is_local(url):
                with remote.local_errors(url):
                    info, seeks = self._states[number], True
                    head = LocalFile(url, 0, info).read(_HEAD_BYTES)
            else:
                download = Download(url, self._options, 0, _HEAD_BYTES, known and known.info)
                head, info, seeks = download.read_all(), download.info or FileInfo(), download.seeks
            known = self._looks[number] = FileLook(info, seeks, compression(number, head))
        return known

    def begin(self, number: int, compression: Compression, epoch: Epoch) -> tuple[FileLook, ReadAhead | None]:
        """The look at a file that will be read whole. If that takes a request, it is the download's own."""
        url = self._urls[number]
        if number in self._looks or is_local(url):
            return self._looks.get(number) or self.look(number, compression), None
        stream = self._transfer(url, None, epoch)(0)
        _opened[stream] = self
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
        file = Unpacked(url, open_at, kind, size, unpacked_size=unpacked_size, begun=begun)
        _opened[file] = self
        return file

    def open_ranges(self, number: int, look: FileLook, epoch: Epoch) -> Ranges | None:
        """For reading some of a file. None if that is local, or can only be had from its start."""
        url = self._urls[number]
        if is_local(url) or look.compression or not look.seeks or not look.info.size:
            return None
        file = Ranges(self._transfer(url, look.info, epoch), look.info.size)
        _opened[file] = self
        return file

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

    def interrupt(self) -> None:
        for file in [ref() for ref in _opened.keyrefs()]:
            if file is not None and _opened.get(file) is self:
                file.interrupt()

    def toggle_sizes(self) -> None:
        sizes = None
        if self.sizes is None:
            with suppress(DataError):
                sizes = [info.size for info in self._present_states()]
        self.sizes = sizes if sizes and None not in sizes else None

    def versions(self) -> list[tuple[Any, ...]]:
        """Changes with any of the files, and holds no secret."""
        pairs = zip(self._urls, self._present_states(), strict=True)
        return [(f"{key_of(identity(url)):016x}", *info) for url, info in pairs]

    def _transfer(self, url: str, info: FileInfo | None, epoch: Epoch) -> Callable[..., Any]:
        return functools.partial(
            start_transfer,
            url,
            self._options,
            info=info,
            buffer_bytes=epoch.buffer_bytes,
            in_steps=epoch.streams > MOST_CONNECTIONS,
            cache=self.cache,
        )

    def _present_states(self) -> list[FileInfo]:
        with ThreadPoolExecutor(1 if self.local else 16) as pool:
            return list(pool.map(functools.partial(remote.stat, options=self._options), self._urls))
