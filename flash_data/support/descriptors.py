"""Files by descriptor, read and written at an offset. Windows lacks the calls for that, and seeks first."""

from __future__ import annotations

import ctypes
import io
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

_MOST_PARTS = 1024  # IOV_MAX
_POSITIONAL = hasattr(os, "preadv")
_seeking = threading.Lock()  # where it is needed there is no fork, so only threads share a descriptor
_LIBC: Any = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_MFD_CLOEXEC = 1
HAS_MEMORY_FILES = getattr(_LIBC, "memfd_create", None) is not None


def memory_file(label: str) -> int:
    """An empty file in memory, without a path. By way of libc, as conda's Pythons lack os.memfd_create."""
    descriptor: int = _LIBC.memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def open_binary(path: str | os.PathLike[str], write: bool = False) -> int:
    """With `write`, the file is made if it is missing, for this user alone."""
    flags = os.O_RDWR | os.O_CREAT if write else os.O_RDONLY
    return os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600)


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    if _POSITIONAL:
        return os.pread(descriptor, size, offset)
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


def read_into(descriptor: int, buffer: Any, offset: int) -> int:
    """For a descriptor that no other thread uses."""
    if _POSITIONAL:
        return os.preadv(descriptor, [buffer], offset)
    with io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer) or 0


def write_at(descriptor: int, parts: Sequence[Any], offset: int) -> None:
    """All of these runs of bytes, end to end."""
    parts, at = list(parts), 0
    while at < len(parts):
        if _POSITIONAL:
            written = os.pwritev(descriptor, parts[at : at + _MOST_PARTS], offset)
        else:
            with _seeking:
                os.lseek(descriptor, offset, os.SEEK_SET)
                written = os.write(descriptor, parts[at])
        offset += written
        while at < len(parts) and written >= len(parts[at]):
            written -= len(parts[at])
            at += 1
        if written:
            parts[at] = memoryview(parts[at])[written:]
