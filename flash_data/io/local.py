"""A local file that is read in pieces over a long time."""

from __future__ import annotations

import io
import os
from typing import Any

from flash_data.io.transfer import changed
from flash_data.io.transports import FileInfo
from flash_data.support.descriptors import open_binary, read_into


def info_of(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, str(status.st_mtime_ns))


class LocalFile(io.RawIOBase):
    """Holds no descriptor between reads, so that any number can be open, and notices if the file changes.

    Args:
        info: The state in which the file is expected; by default its present one.
    """

    def __init__(self, path: str, position: int = 0, info: FileInfo | None = None) -> None:
        self.path, self._position = path, position
        self.info = info or info_of(os.stat(path))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.info.size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        descriptor = open_binary(self.path)
        try:
            count = read_into(descriptor, buffer, self._position)
            self._check(descriptor)
        finally:
            os.close(descriptor)
        self._position += count
        return count

    def read(self, size: int = -1) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self._position)
            data = file.read(size)
            self._check(file.fileno())
        self._position += len(data)
        return data

    def _check(self, descriptor: int) -> None:
        if info_of(os.fstat(descriptor)) != self.info:  # after the read, so that it covers what was read
            raise changed(self.path)
