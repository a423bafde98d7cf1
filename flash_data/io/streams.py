"""A file's bytes in sequence, from any storage, for any format."""

from __future__ import annotations

import io
from typing import Any, BinaryIO, cast

from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.compression import Decompressed, compression_of
from flash_data.io.local import LocalFile
from flash_data.io.pipe import SILENCE_SECONDS, Pipe
from flash_data.io.shard_cache import ShardCache
from flash_data.io.transfer import Download, ReadAhead
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_local, is_pipe, redact

_SMALLEST_STEP = 128 << 10
_HEAD_BYTES = 16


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
    download = Download(url, options, start, end, info, step=ahead if in_steps else None)
    return ReadAhead(cache.around(download) if cache and end is None else download, ahead)


def open_sequential(url: str, offset: int, options: Options, unpack: bool) -> BinaryIO:
    """The file from `offset`, unpacked if it is compressed. `offset` and `tell` count the unpacked bytes."""
    kind = compression_of(remote.read_bytes(url, _HEAD_BYTES, options=options)) if unpack else None
    info = remote.stat(url, options=options) if offset or is_local(url) else FileInfo()
    start = 0 if kind else offset if info.size is None else min(offset, info.size)
    if is_local(url) and info.size is not None:
        stream: Any = LocalFile(remote.local_path(url), start, info)
    else:
        stream = remote.open_stream(url, start, options=options)
    raw = _Unpacked(url, stream, kind, start)
    while raw.tell() < offset:
        if not raw.read(min(offset - raw.tell(), _SMALLEST_STEP)):
            raw.close()
            raise DataError(f"the file ends before byte {offset}", file=redact(url), fix="restore it")
    return cast(BinaryIO, io.BufferedReader(raw, _SMALLEST_STEP))


class _Unpacked(io.RawIOBase):
    def __init__(self, url: str, stream: Any, kind: str | None, position: int) -> None:
        self._url, self._stream, self._position = url, stream, position
        self._bytes = Decompressed(stream, kind) if kind else stream

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            with remote.local_errors(redact(self._url)):
                count = self._bytes.readinto(memoryview(buffer))
        except DataError as error:
            error.file = error.file or redact(self._url)
            raise
        self._position += count
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()
