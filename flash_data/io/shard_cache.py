"""Local copies of remote shards, within a size limit, shared by all processes on a host.

A copy is named by its URL and by the remote file's size and version, so an old one is never found. It is
written beside the download, under a lock and another name, and only renamed once it is whole.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from flash_data.io.transfer import Download
from flash_data.io.transports import FileInfo
from flash_data.io.urls import identity, local_path
from flash_data.support import locks

_OURS = re.compile(r"v1-[0-9a-f]{32}-[0-9a-f]{16}\.(shard|part)")
_PIECE = 1 << 20
_log = logging.getLogger("flash_data")


class ShardCache:
    """`limit` is in bytes. By default the copies take at most half of the space that is open to them."""

    def __init__(self, folder: str, limit: int | None = None) -> None:
        self.folder, self._limit = Path(folder), limit
        self._warned = False

    def around(self, download: Download) -> _CachedDownload:
        return _CachedDownload(self, download)

    def find(self, download: Download) -> BinaryIO | None:
        """The copy of the file as it is now. Only asks the server if there is any copy at all."""
        if not any(self.folder.glob(f"{_url_name(download)}-*.shard")):
            return None
        info = download.stat()
        path = self._path(download, info)
        with contextlib.suppress(OSError):  # another process may evict it; once open, that does no harm
            if path.stat().st_size == info.size:
                with contextlib.suppress(PermissionError):
                    os.utime(path)
                return path.open("rb")
        return None

    def reserve(self, download: Download) -> BinaryIO | None:
        """A locked file of the full size to write into. None if there is no room, or another is at it."""
        info = download.info
        if info is None or not info.size:
            return None
        path = self._path(download, info)
        part = path.with_suffix(".part")
        with self._locked():
            self._drop_useless(path, info.size)
            if path.exists() or part.exists() or not self._make_room(info.size):
                return None
            file = part.open("xb")
            locks.claim_file(file.fileno())
            file.truncate(info.size)
            return file

    def release(self, file: BinaryIO, whole: bool) -> None:
        part = Path(file.name)
        try:
            if whole:
                file.flush()
                os.fsync(file.fileno())  # after a crash, a file of the right size must have the right bytes
            with self._locked():  # it loses its own lock here: Windows moves no file that is open
                file.close()
                if whole:
                    part.replace(part.with_suffix(".shard"))
                part.unlink(missing_ok=True)
        except OSError as error:
            self.warn(error)
            with contextlib.suppress(OSError), file:
                part.unlink(missing_ok=True)

    def warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                "Cannot write to the shard cache %s (%s). Reading goes on without.", self.folder, error
            )

    def _path(self, download: Download, info: FileInfo) -> Path:
        return self.folder / f"{_url_name(download)}-{_digest(repr(tuple(info)))[:16]}.shard"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "flash-data.lock").open("ab") as lock, locks.claimed_file(lock.fileno()):
            yield

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for name in filter(_OURS.fullmatch, os.listdir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                yield self.folder / name, (self.folder / name).stat()

    def _drop_useless(self, wanted: Path, size: int) -> None:
        """Older or cut copies of the wanted shard, and what killed writers have left."""
        for path, found in self._files():
            if path.suffix == ".part":
                with contextlib.suppress(OSError):
                    with path.open("r+b") as file:
                        locks.claim_file(file.fileno(), wait=False)
                    path.unlink()
            elif path.name.startswith(wanted.name.rpartition("-")[0]) and (path, found.st_size) != (
                wanted,
                size,
            ):
                path.unlink(missing_ok=True)

    def _make_room(self, size: int) -> bool:
        files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)
        used = sum(found.st_size for _, found in files)
        limit = (shutil.disk_usage(self.folder).free + used) // 2 if self._limit is None else self._limit
        finished = [(path, found.st_size) for path, found in files if path.suffix == ".shard"]
        if used - sum(length for _, length in finished) + size > limit:
            return False
        for path, length in finished:  # the least recently used first
            if used + size <= limit:
                break
            path.unlink(missing_ok=True)
            used -= length
        return True


def cache_for(folder: str | Path | None, limit: int | None) -> ShardCache | None:
    """For a source's arguments `shard_cache` and `shard_cache_bytes`."""
    if limit is not None and (isinstance(limit, str) or limit < 0 or limit != int(limit)):
        raise ValueError(f"shard_cache_bytes must be a whole number that is not negative, not {limit!r}.")
    if folder is None and limit is not None:
        raise ValueError("shard_cache_bytes needs shard_cache, the folder for the copies.")
    return None if folder is None else ShardCache(local_path(folder), limit)


class _CachedDownload:
    """Stands in for a Download: reads the copy where there is one, and otherwise makes it on the way."""

    def __init__(self, cache: ShardCache, download: Download) -> None:
        self._cache, self._download = cache, download
        self._copy: BinaryIO | None = None
        self._part: BinaryIO | None = None
        self._started = False

    def read(self) -> bytes:
        download = self._download
        if not self._started:
            self._started = True
            if copy := self._cache.find(download):
                copy.seek(download.position)
                self._copy = copy
        if self._copy is not None:
            return self._copy.read(_PIECE)
        at_start = download.position == 0
        piece = download.read()
        try:
            if at_start:
                self._part = self._cache.reserve(download)
            if self._part is not None:
                self._part.write(piece)
        except OSError as error:
            self._cache.warn(error)
            self._release(whole=False)
        if download.info and download.position == download.info.size:
            self._release(whole=True)
        return piece

    def interrupt(self) -> None:
        self._download.interrupt()

    def close(self) -> None:
        self._download.close()
        self._release(whole=False)
        if self._copy is not None:
            self._copy.close()

    def _release(self, whole: bool) -> None:
        part, self._part = self._part, None
        if part is not None:
            self._cache.release(part, whole)


def _url_name(download: Download) -> str:
    return f"v1-{_digest(identity(download.url))[:32]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
