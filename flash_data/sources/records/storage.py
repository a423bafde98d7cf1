"""The files of a RecordFiles source, wherever they are."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.local import LocalFile
from flash_data.io.shard_cache import ShardCache
from flash_data.io.streams import Unpacked, start_transfer
from flash_data.io.transfer import Download
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import identity, is_local, is_pipe, local_path, redact
from flash_data.sources.protocol import Epoch, Shard, Spread
from flash_data.sources.spreading import MOST_CONNECTIONS
from flash_data.support.randomness import key_of

_HEAD_BYTES = 4096
_opened: weakref.WeakKeyDictionary[Unpacked, RecordStorage] = weakref.WeakKeyDictionary()


class FileLook(NamedTuple):
    """`info` is the state in which the file must stay. `seeks` says that its storage serves ranges."""

    info: FileInfo
    seeks: bool
    compression: str | None


class RecordStorage:
    """The files, and what looks at them have shown. It lasts from epoch to epoch."""

    def __init__(self, files: Sequence[Shard], options: Options, cache: ShardCache | None) -> None:
        self.files, self.cache, self._options = list(files), cache, dict(options or {})
        self._urls = [
            local_path(file.name) if is_local(file.name) else os.fspath(file.name) for file in files
        ]
        if any(map(is_pipe, self._urls)):
            raise DataError("a pipe: command can only give tar shards", fix="use a path or a URL")
        self.names = list(map(redact, self._urls))
        self.local = all(map(is_local, self._urls))
        self._states = {number: remote.stat(url) for number, url in enumerate(self._urls) if is_local(url)}
        sizes = [self._states.get(number, file).size for number, file in enumerate(files)]
        self.sizes: list[Any] | None = None if None in sizes else sizes
        self.spread: Spread | None = None
        self._looks: dict[int, FileLook] = {}

    def look(self, number: int, compression: Callable[[int, bytes], str | None]) -> FileLook:
        if number not in self._looks:
            url = self._urls[number]
            if is_local(url):
                with remote.local_errors(url):
                    info, seeks = self._states[number], True
                    head = LocalFile(url, 0, info).read(_HEAD_BYTES)
            else:
                download = Download(url, self._options, 0, _HEAD_BYTES)
                head, info, seeks = download.read_all(), download.info or FileInfo(), download.seeks
            self._looks.setdefault(number, FileLook(info, seeks, compression(number, head)))
        return self._looks[number]

    def open(self, number: int, look: FileLook, epoch: Epoch) -> Unpacked:
        url = self._urls[number]
        open_at: Callable[[int], Any] = functools.partial(LocalFile, url, info=look.info)
        if not is_local(url):
            open_at = functools.partial(
                start_transfer,
                url,
                self._options,
                info=look.info,
                buffer_bytes=epoch.buffer_bytes,
                in_steps=epoch.streams > MOST_CONNECTIONS,
                cache=self.cache,
            )
        file = Unpacked(url, open_at, look.compression, look.info.size)
        _opened[file] = self
        return file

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

    def _present_states(self) -> list[FileInfo]:
        with ThreadPoolExecutor(1 if self.local else 16) as pool:
            return list(pool.map(functools.partial(remote.stat, options=self._options), self._urls))
