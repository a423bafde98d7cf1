"""Files by path or URL. Every failure is a DataError that names the file and shows no credentials.

`options` are the user's `storage_options`: "timeout" and "retries", "headers" for HTTP, and for other
protocols whatever their fsspec file system takes.
"""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

from flash_data.errors import LFS_POINTER, DataError, refuse_lfs_pointer
from flash_data.io import local, transports
from flash_data.io.local import Seekable, local_errors
from flash_data.io.transfer import Download, ReadAhead, Unavailable, retried
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_http, is_local, is_pipe, local_path, redact
from flash_data.io.urls import join as join
from flash_data.support.contacts import note_file, own_read

Url = str | os.PathLike[str]
_SEEKABLE_BUFFER = 256 << 10


def open_stream(url: Url, offset: int = 0, *, options: Options = None) -> BinaryIO:
    """A sequential reader from `offset`. Remote files are read ahead, and broken transfers continued."""
    if is_local(url):
        file = open_seekable(url)
        if offset:
            file.seek(offset)
        return file
    return cast(BinaryIO, io.BufferedReader(ReadAhead(Download(_remote(url), options, offset))))


def open_seekable(url: Url, *, options: Options = None) -> BinaryIO:
    """A file with random access. For a remote one, each read outside a small buffer is a request."""
    if is_local(url):
        with local_errors(url):
            return open(local_path(url), "rb")
    info = stat(url, options=options)
    if info.size is None:
        raise DataError(
            "the server does not tell the file's size, which random access needs",
            file=redact(url),
            fix="download the file first",
        )
    return cast(BinaryIO, io.BufferedReader(RandomAccess(_remote(url), options, info), _SEEKABLE_BUFFER))


def read_bytes(url: Url, limit: int | None = None, *, options: Options = None) -> bytes:
    """A whole file, or its first `limit` bytes."""
    if is_local(url):
        with own_read(local_path(url)):
            data = local.read_bytes(os.fspath(url), limit)
    else:
        note_file(redact(url))
        data = Download(_remote(url), options, 0, limit).read_all()
    if data.startswith(LFS_POINTER):  # spares other files the work of redact
        refuse_lfs_pointer(data, redact(url))
    return data


def write_bytes(url: Url, data: bytes, *, options: Options = None) -> None:
    """Replace a small file in one step, so that nobody reads half of it."""
    if not is_local(url):
        _upload(_remote(url), data, options)
        return
    draft = Path(f"{local_path(url)}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(local_path(url))
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        cause = f"cannot be written: {error.strerror}"
        raise DataError(cause, file=os.fspath(url), fix="write it elsewhere") from None


def _upload(url: str, data: bytes, options: Options) -> None:
    if is_http(url):
        raise DataError(
            "cannot be written over HTTP", file=redact(url), fix="write it elsewhere and upload it"
        )
    system, path = retried(lambda: transports.filesystem(url, options), url, options)
    retried(lambda: system.pipe_file(path, data), url, options)


def stat(url: Url, *, options: Options = None) -> FileInfo:
    """A file's `size`, and its `version`: the ETag or the time of the last change."""
    if is_local(url):
        return local.stat(os.fspath(url))
    return Download(_remote(url), options).describe().info


def exists(url: Url, *, options: Options = None) -> bool:
    """Whether a file or folder is there. Stores answer 403 for missing files too, so that counts as no."""
    if is_local(url):
        return os.path.exists(local_path(url))
    try:
        stat(url, options=options)
    except Unavailable as error:
        if error.status not in (403, 404, 410):
            raise
        return False
    return True


def _remote(url: Url) -> str:
    url = os.fspath(url)
    if is_pipe(url):  # names reach this module from listings and manifests too
        raise DataError(
            "a pipe: command is only run when it is given to fd.WebDataset",
            file=redact(url),
            fix="use a path or a URL",
        )
    return url


class RandomAccess(Seekable):
    """A remote file that makes a request for each read. It holds no connection, so it survives a fork.

    Args:
        around: Replaces each download, as a shard cache does.
    """

    _size: int

    def __init__(
        self, url: str, options: Options, info: FileInfo, around: Callable[[Download], Download] | None = None
    ) -> None:
        super().__init__(info.size)
        self._url, self._options, self._info, self._around = url, options, info, around

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        end = min(self._position + most, self._size)
        if end <= self._position:
            return b""
        download = Download(self._url, self._options, self._position, end, self._info)
        data = (self._around(download) if self._around else download).read_all()
        self._position += len(data)
        return data
