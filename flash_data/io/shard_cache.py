"""Local copies of remote shards, within a size limit, shared by one user's processes on a host.

A copy is named by its URL and by the remote file's size and version, so an old one is never found. It starts
as a sparse `.part` file, into which each reader writes the range that it downloads. The ranges that are
there are listed after its last byte. Once they cover it, it loses that list and becomes a `.shard` file.
"""

from __future__ import annotations

import contextlib
import email.utils
import hashlib
import logging
import os
import re
import shutil
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

from flash_data.io.transfer import Download
from flash_data.io.transports import FileInfo
from flash_data.io.urls import identity, local_path
from flash_data.support import host, locks

_OURS = re.compile(r"v1-[0-9a-f]{32}-[0-9a-f]{16}\.(shard|part)")
_RANGE = struct.Struct("<QQ")
_PIECE = 1 << 20
# Parts of all shards are read in turn. If each new one evicted another, no copy would ever be finished.
_UNFINISHED_SECONDS = 3600
_log = logging.getLogger("flash_data")


class ShardCache:
    """`limit` is in bytes. By default the copies take at most half of the space that is open to them."""

    def __init__(self, folder: str, limit: int | None = None) -> None:
        self.folder, self._limit = Path(folder), limit
        self._warned = False

    def around(self, download: Download) -> Download:
        """One that has not begun, with this cache in its way."""
        return _CachedDownload(self, download)

    def find(self, download: Download) -> tuple[BinaryIO, int] | None:
        """The copy of the file as it is now, at the download's position, and how far it goes from there.

        It only asks the server if there is a copy.
        """
        name = f"{_url_name(download)}-*"
        if download.info is not None:
            name = self._path(download, download.info).stem
        if not any(self.folder.glob(f"{name}.shard")) and not any(self.folder.glob(f"{name}.part")):
            return None
        info = download.describe().info
        if not _tells_changes(info) or download.info not in (None, info):
            return None
        whole = self._path(download, info)
        for path in (whole.with_suffix(".part"), whole):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                file = stack.enter_context(path.open("rb"))  # once it is open, an eviction does no harm
                size, reach = info.size or 0, download.position
                if path != whole:
                    reach = _reach(file, size, download.position)
                elif os.fstat(file.fileno()).st_size == size:
                    reach = size
                if reach > download.position:
                    with contextlib.suppress(OSError):
                        os.utime(path)
                    download.info = info  # the rest must be of the same file
                    file.seek(download.position)
                    stack.pop_all()
                    return file, reach
        return None

    def reserve(self, download: Download) -> BinaryIO | None:
        """A file of the full size to write into. None if there is no room, or no need."""
        info = download.info
        if info is None or not info.size or not _tells_changes(info):
            return None
        path = self._path(download, info)
        part = path.with_suffix(".part")
        with self._locked():
            if not part.exists():
                self._drop_useless(path, info.size)
                if path.exists() or not self._make_room(info.size):
                    return None
            file = open(part, "r+b", buffering=0, opener=_private)  # noqa: SIM115
            lock_descriptor(file.fileno(), blocking=False)  # one writer's lock keeps it from being evicted
            if file.seek(0, os.SEEK_END) < info.size:
                file.truncate(info.size)
            return file

    def release(self, file: BinaryIO, size: int, start: int, end: int) -> None:
        """Note that a range has been written."""
        part = Path(file.name)
        try:
            with file:
                os.fsync(file.fileno())  # after a crash, a range that is listed must have the right bytes
                with self._locked():
                    if not part.exists() or not os.path.samestat(part.stat(), os.fstat(file.fileno())):
                        return
                    listed = max(0, file.seek(0, os.SEEK_END) - size) // _RANGE.size
                    file.seek(size + listed * _RANGE.size)
                    file.write(_RANGE.pack(start, end))
                    if is_whole := _reach(file, size, 0) == size:
                        file.truncate(size)
                    file.close()  # Windows moves no file that is open
                    if is_whole:
                        part.replace(part.with_suffix(".shard"))
        except OSError as error:
            self.warn(error)

    def warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                "Cannot write to the shard cache %s (%s). Reading goes on without.", self.folder, error
            )

    def _path(self, download: Download, info: FileInfo) -> Path:
        return self.folder / f"{_url_name(download)}-{_digest(repr(tuple(info)))[:16]}.shard"

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        return locks.claimed(self.folder / f"flash-data-{host.user()}.lock")

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        """This user's copies."""
        for name in filter(_OURS.fullmatch, os.listdir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                found = (self.folder / name).stat()
                if os.name != "posix" or found.st_uid == host.user():
                    yield self.folder / name, found

    def _drop_useless(self, wanted: Path, size: int) -> None:
        """Older or cut copies of the wanted shard."""
        for path, found in self._files():
            is_same_shard = path.name.startswith(wanted.name.rpartition("-")[0])
            if is_same_shard and (path != wanted or found.st_size != size):
                path.unlink(missing_ok=True)
            elif found.st_mode & 0o077:
                with contextlib.suppress(OSError):
                    path.chmod(0o600)

    def _make_room(self, size: int) -> bool:
        files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)  # the least recently used first
        used = sum(found.st_size for _, found in files)
        limit = (shutil.disk_usage(self.folder).free + used) // 2 if self._limit is None else self._limit
        if used + size <= limit:
            return True
        spare = [(path, found.st_size) for path, found in files if _may_go(path, found)]
        if used - sum(length for _, length in spare) + size > limit:
            return False
        for path, length in spare:
            if used + size <= limit:
                break
            path.unlink(missing_ok=True)
            used -= length
        return True


def cache_for(folder: str | Path | None, limit: int | None) -> ShardCache | None:
    """For a source's arguments `shard_cache` and `shard_cache_bytes`."""
    if limit is not None and (isinstance(limit, str) or limit < 0 or limit % 1):
        raise ValueError(f"shard_cache_bytes must be a whole number that is not negative, not {limit!r}.")
    if folder is None and limit is not None:
        raise ValueError("shard_cache_bytes needs shard_cache, the folder for the copies.")
    return None if folder is None else ShardCache(local_path(folder), limit)


class _CachedDownload(Download):
    """Reads the copy as far as there is one, and adds the rest to it on the way."""

    def __init__(self, cache: ShardCache, download: Download) -> None:
        where = download.url, download.options, download.position, download.end, download.info
        super().__init__(*where, piece=download.piece, step=download.step)
        self._cache = cache
        self._copy: BinaryIO | None = None
        self._part: BinaryIO | None = None
        self._copied_to: int | None = None
        self._written: tuple[int, int] | None = None

    def read(self) -> bytes:
        if self._copied_to is None:
            self._copy, reach = self._cache.find(self) or (None, 0)
            self._copied_to = min(reach, self.end or reach)
        if self._copy is not None and self.position < self._copied_to:
            with contextlib.suppress(OSError):  # the server still has it
                if piece := self._copy.read(min(_PIECE, self._copied_to - self.position)):
                    self.position += len(piece)
                    return piece
            self._copied_to = 0
        piece = super().read() if self._written else self._first_piece()
        if self._part is not None and self._written is not None:
            try:
                if self._part.write(piece) == len(piece):
                    self._written = self._written[0], self.position
            except OSError as error:
                self._cache.warn(error)
            if self._written[1] != self.position or self.position in (self.end, self._size()):
                self._release()
        return piece

    def close(self) -> None:
        super().close()
        self._release()
        if self._copy is not None:
            self._copy.close()

    def _first_piece(self) -> bytes:
        start = self.position
        piece = super().read()
        if piece and (seconds := _unsettled_seconds(self.info)):
            self.disconnect()
            time.sleep(seconds)
            self.position = start
            piece = super().read()
        self._written = start, start
        try:
            self._part = self._cache.reserve(self) if piece else None
            if self._part is not None:
                self._part.seek(start)
        except OSError as error:
            self._cache.warn(error)
        return piece

    def _size(self) -> int:
        return (self.info and self.info.size) or 0

    def _release(self) -> None:
        part, self._part = self._part, None
        if part is not None and self._written is not None:
            self._cache.release(part, self._size(), *self._written)


def _tells_changes(info: FileInfo) -> bool:
    """Tar pads its files, so a size alone does not."""
    return bool(info.size and info.version)


def _unsettled_seconds(info: FileInfo | None) -> float:
    """An HTTP date has whole seconds. Until its second is over, the file can change and keep its version."""
    date = email.utils.parsedate_tz((info and info.version) or "")
    left = email.utils.mktime_tz(date) + 1.05 - time.time() if date else 0
    return left if 0 < left < 2 else 0


def _reach(part: BinaryIO, size: int, offset: int) -> int:
    """How far the ranges that a `.part` file lists go from `offset` without a gap."""
    part.seek(size)
    listed = part.read()
    for start, end in sorted(_RANGE.iter_unpack(listed[: len(listed) // _RANGE.size * _RANGE.size])):
        if start <= offset < end <= size:
            offset = end
    return offset


def _may_go(path: Path, found: os.stat_result) -> bool:
    if path.suffix == ".shard":
        return True
    try:
        with path.open("r+b") as file:
            if not lock_descriptor(file.fileno(), blocking=False):
                return False
            file.seek(max(0, found.st_size - _RANGE.size))
            is_abandoned = not any(file.read())  # it lists no range: its writer was killed
    except OSError:
        return False
    return is_abandoned or time.time() - found.st_mtime > _UNFINISHED_SECONDS


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _url_name(download: Download) -> str:
    return f"v1-{_digest(f'{host.user()} {identity(download.url)}')[:32]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
