"""A file's bytes in sequence, from any storage, for any format."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.compression import compression_of, unpacking
from flash_data.io.local import LocalFile
from flash_data.io.pipe import SILENCE_SECONDS, Pipe
from flash_data.io.shard_cache import ShardCache
from flash_data.io.transfer import Download, ReadAhead
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_local, is_pipe, redact

_SMALLEST_STEP = 128 << 10
_HEAD_BYTES = 16
_FAR = 1 << 20  # a new request is quicker than reading past so much


def start_transfer(
    url: str,
    options: Options,
    start: int = 0,
    end: int | None = None,
    *,
    info: FileInfo | None = None,
    buffer_bytes: int,
    in_steps: bool = False,
    cache: ShardCache | None = None,
    run_pipes: bool = False,
) -> Pipe | ReadAhead:
    """Start a download, or a command, which runs from its start.

    Args:
        info: The state that the file must be in.
        in_steps: Hold no connection between reads.
        cache: Keeps a copy, if the file is read to its end.
        run_pipes: May only be set for URLs that the user wrote.
    """
    if is_pipe(url):
        if not run_pipes:
            raise DataError("a pipe: command is only run when the user gives it", file=redact(url))
        return Pipe(url, (options or {}).get("timeout", SILENCE_SECONDS))
    ahead = max(_SMALLEST_STEP, buffer_bytes)
    download = Download(url, options, start, end, info, piece=ahead, step=ahead if in_steps else None)
    return ReadAhead(cache.around(download) if cache and end is None else download, ahead)


def open_sequential(url: str, offset: int, options: Options, unpack: bool) -> BinaryIO:
    """The file from `offset`, unpacked if it is compressed. `offset` and `tell` count the unpacked bytes."""
    kind = compression_of(remote.read_bytes(url, _HEAD_BYTES, options=options)) if unpack else None
    info = remote.stat(url, options=options) if offset or is_local(url) else FileInfo()
    if is_local(url) and info.size is not None:
        open_at: Callable[[int], Any] = functools.partial(LocalFile, remote.local_path(url), info=info)
    else:
        open_at = functools.partial(remote.open_stream, url, options=options)
    file = io.BufferedReader(Unpacked(url, open_at, kind, info.size), _SMALLEST_STEP)
    if offset:
        file.seek(offset - 1)
        if not file.read(1):
            file.close()
            raise DataError(f"the file ends before byte {offset}", file=redact(url), fix="restore it")
    return cast(BinaryIO, file)


class Unpacked(io.RawIOBase):
    """A file's unpacked bytes. Nothing is opened before the first read, and a seek takes the cheapest way.

    Args:
        open_at: Gives the stored bytes from an offset.
        kind: The compression, if any.
        size: The stored size, if known.
    """

    def __init__(self, url: str, open_at: Callable[[int], Any], kind: str | None, size: int | None) -> None:
        self._url, self._open_at, self._kind, self._size = url, open_at, kind, size
        self._stream: Any = None
        self._bytes: Any = None
        self._position = self._reached = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("A shard cannot be read from its end.")
        self._position = offset + (self._position if whence else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            with remote.local_errors(redact(self._url)):
                arrived = (self._stream is not None and self._reached == self._position) or self._go()
                count = self._bytes.readinto(memoryview(buffer)) if arrived else 0
        except DataError as error:
            error.file = error.file or redact(self._url)
            raise
        self._position += count
        self._reached += count
        return count

    def interrupt(self) -> None:
        """From another thread, ends a read that is waiting with `transfer.Interrupted`."""
        if isinstance(stream := self._stream, ReadAhead):
            stream.interrupt()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        super().close()

    def _go(self) -> bool:
        """Bring the stream to the position. False if it ends before."""
        gap = self._position - self._reached
        jumps = not self._kind and (gap > _FAR or isinstance(self._stream, LocalFile))
        if self._stream is None or gap < 0 or jumps:
            if self._stream is not None:
                self._stream.close()
            self._reached = 0 if self._kind else min(self._position, self._size or self._position)
            self._stream = self._open_at(self._reached)
            self._bytes = unpacking(self._stream, self._kind) if self._kind else self._stream
        while gap := self._position - self._reached:
            count = self._bytes.readinto(memoryview(bytearray(min(gap, _SMALLEST_STEP))))
            if not count:
                return False
            self._reached += count
        return True
