"""Local files, read in pieces or mapped. They hold no descriptor, and a change of the file is noticed."""

from __future__ import annotations

import ctypes
import functools
import importlib
import io
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from stat import S_ISREG
from typing import Any

import numpy as np

from flash_data.io.transfer import Changed, Unavailable, changed
from flash_data.io.transports import FileInfo
from flash_data.io.urls import local_path
from flash_data.support.contacts import Contacts

_MOST_PARTS = 1024  # IOV_MAX
_HEAD_BYTES = 32 << 10
_reading = threading.local()
_POSITIONAL = hasattr(os, "preadv")
_seeking = threading.Lock()  # where it is needed there is no fork, so only threads share a descriptor
_LIBC: Any = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_MFD_CLOEXEC = 1
HAS_MEMORY_FILES = getattr(_LIBC, "memfd_create", None) is not None and os.path.isdir("/proc/self/fd")
CAN_PLACE = hasattr(mmap, "MAP_PRIVATE")  # Windows cannot map a file at a chosen address
_MAP_FIXED = 0x10
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_JUST_LOOKED_SECONDS = 0.0005
_SECONDS_A_FILE = 0.0005  # a look at a file takes about a hundredth of this

try:
    _guard: Any = importlib.import_module("flash_data.codecs._guard")
except ImportError:
    _guard = None
try:
    _read_extents = importlib.import_module("flash_data.codecs._tar").read_extents
except ImportError:
    _read_extents = None


def memory_file(label: str) -> int:
    """An empty file in memory, without a name. By way of libc, as conda's Pythons lack os.memfd_create."""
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


def _read_into(descriptor: int, buffer: Any, offset: int) -> int:
    if _POSITIONAL:
        return os.preadv(descriptor, [buffer], offset)
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer) or 0


def write_at(descriptor: int, parts: Sequence[Any], offset: int) -> None:
    """All of these runs of bytes, end to end."""
    parts = list(parts)
    at = 0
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


def info_of(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, str(status.st_mtime_ns))


def stat(path: str) -> FileInfo:
    """What is no plain file has no size."""
    with local_errors(path):
        found = os.stat(local_path(path))
    return info_of(found) if S_ISREG(found.st_mode) else FileInfo(None, str(found.st_mtime_ns))


def read_bytes(path: str, limit: int | None = None) -> bytes:
    with local_errors(path), open(local_path(path), "rb") as file:
        return file.read(limit)


@contextmanager
def local_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unavailable(error, path) from None


def unavailable(error: OSError, path: str | os.PathLike[str]) -> Unavailable:
    error.filename = None  # it may be a URL that was made into a Path, password and all
    if isinstance(error, FileNotFoundError):
        return Unavailable("no such file", 404, file=os.fspath(path), fix="check the path")
    return Unavailable(f"cannot be read: {error.strerror or error}", file=os.fspath(path))


class Seekable(io.RawIOBase):
    """A file whose seeks cost nothing until the next read."""

    def __init__(self, size: int | None, position: int = 0) -> None:
        self._size, self._position = size, position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._position, self._size)[whence]
        if origin is None:
            raise io.UnsupportedOperation("A shard cannot be read from its end.")
        if origin + offset < 0:
            raise OSError(f"Cannot seek to {origin + offset}.")
        self._position = origin + offset
        return self._position


class LocalFile(Seekable):
    """Holds no descriptor between reads, so that any number can be open, and notices if the file changes.

    Args:
        info: The state in which the file is expected; by default its present one.
    """

    def __init__(self, path: str, position: int = 0, info: FileInfo | None = None) -> None:
        self.path = path
        self.info = info or info_of(os.stat(path))
        super().__init__(self.info.size, position)

    def readinto(self, buffer: Any) -> int:
        descriptor = open_binary(self.path)
        try:
            count = _read_into(descriptor, buffer, self._position)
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


class Extent(tuple[tuple[bytes, int, int], int, int]):
    """Stands in a record for bytes that lie in a file of this host, so that only their worker touches them.

    It is (file, offset, size). `file` is a path, with the size and the time that it must still have, or with
    a size of -1 for any. A NamedTuple would take several times as long to make and to pickle.
    """

    __slots__ = ()

    def read(self) -> bytes:
        (name, size, modified), offset, count = self
        path = os.fsdecode(name)
        with local_errors(path), open(path, "rb") as file:
            file.seek(offset)
            data = file.read(count)
            if size >= 0 and info_of(os.fstat(file.fileno())) != FileInfo(size, str(modified)):
                raise changed(path)
        return data


def fetched(values: list[Any]) -> list[Any]:
    """The values, with its bytes in place of each Extent."""
    if not any(issubclass(kind, Extent) for kind in set(map(type, values))):
        return values
    extents = tuple(value for value in values if isinstance(value, Extent))
    each = iter(_heads(extents) if getattr(_reading, "heads", False) else _read(extents))
    return [next(each) if isinstance(value, Extent) else value for value in values]


def _read(extents: tuple[Extent, ...]) -> list[bytes]:
    found = _read_extents(extents) if _read_extents else []
    if Contacts.current is not None:
        Contacts.current.others -= len(found)  # one read each, of a file whose state has been checked
    return found + [extent.read() for extent in extents[len(found) :]]  # this says what went wrong


@contextmanager
def only_jpeg_heads() -> Iterator[None]:
    """On this thread, `fetched` gives only the start of a JPEG, which mostly holds all of its header."""
    _reading.heads = True
    try:
        yield
    finally:
        _reading.heads = False


def _heads(extents: tuple[Extent, ...]) -> list[bytes]:
    found = _read(tuple(Extent((file, offset, min(size, _HEAD_BYTES))) for file, offset, size in extents))
    others = [at for at, head in enumerate(found) if len(head) == _HEAD_BYTES and head[:2] != b"\xff\xd8"]
    for at, whole in zip(others, _read(tuple(extents[at] for at in others)), strict=True):
        found[at] = whole
    return found


class AddressRange:
    """Room for files side by side. Views of `bytes` keep them mapped.

    Args:
        private: The pages look writable, as torch needs, yet no write can reach a file.
    """

    def __init__(self, length: int, private: bool = False) -> None:
        self._protection = mmap.PROT_READ | mmap.PROT_WRITE * private
        self._flags = (mmap.MAP_PRIVATE | _NO_RESERVE if private else mmap.MAP_SHARED) | _MAP_FIXED
        # Python's own mmap keeps a descriptor and cannot choose an address, but it can own the range.
        self.memory = mmap.mmap(-1, length or 1, mmap.MAP_PRIVATE | _NO_RESERVE, self._protection)
        self.bytes = np.frombuffer(self.memory, np.uint8, length)
        if _guard is not None:
            watched = _guard.watch(self.bytes.ctypes.data, length)
            weakref.finalize(self.memory, _guard.forget, watched).atexit = False

    def place(self, descriptor: int, size: int, offset: int = 0) -> None:
        address = self.bytes.ctypes.data + offset
        if size and _map_at()(address, size, self._protection, self._flags, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_file(descriptor: int, size: int, private: bool = False) -> np.ndarray:
    if not CAN_PLACE:
        access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
        return np.frombuffer(mmap.mmap(descriptor, size, access=access) if size else b"", np.uint8)
    room = AddressRange(size, private)
    room.place(descriptor, size)
    return room.bytes


class Watch:
    """Notices that one of some mapped files is no longer the one that was mapped.

    Make it before mapping them. Around a read, it replaces the result or error of a changed file by its own.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._states = {path: _state(path) for path in paths}
        self._due = 0.0
        self._faults = faults()
        _watches[id(self)] = self

    def __enter__(self) -> None:
        # Between quick reads one look is enough, if a cut cannot end the process.
        if _guard is None or time.monotonic() > self._due + _JUST_LOOKED_SECONDS:
            self.check()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception | None):
            self.check(at_once=error is not None)

    def check(self, at_once: bool = False) -> None:
        """Of many files it looks less often, so that looking costs a hundredth."""
        now = time.monotonic()
        if now < self._due and self._faults == faults() and not at_once:
            return
        for path, (inode, info) in self._states.items():
            inode_now, info_now = _state(path)
            if inode_now == inode and info_now != info:  # one that was renamed or removed stays mapped
                self._due = 0.0
                raise changed(path)
        self._due = now + _SECONDS_A_FILE * (len(self._states) - 1)
        self._faults = faults()


_watches = weakref.WeakValueDictionary[int, Watch]()


def faults() -> int:
    """How often this process has read zeros in place of a mapped file that was cut."""
    return 0 if _guard is None else _guard.faults()


class whole_mappings:
    """Refuses the work inside it if a mapped file was cut meanwhile."""

    def __enter__(self) -> None:
        self._before = faults()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if faults() == self._before or isinstance(error, Changed) or not isinstance(error, Exception | None):
            return
        for reference in reversed(_watches.valuerefs()):  # the count of faults does not say which file
            if (watch := reference()) is not None:
                watch.check(at_once=True)
        raise Changed("a file was cut while it was being read", fix="write new data under new names")


def _state(path: str) -> tuple[int, FileInfo]:
    try:
        status = os.stat(path)
    except OSError:
        return -1, FileInfo()
    return status.st_ino, info_of(status)


@functools.cache
def _map_at() -> Callable[..., int]:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    return function
