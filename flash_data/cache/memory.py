"""Stores in anonymous memory, which the kernel frees when the last process using them ends, however it ends.

The first process to want one listens on an abstract socket, which has no file either, and hands the
descriptors to the same user's other processes. Both are Linux's. Elsewhere a temporary folder stands in.
"""

from __future__ import annotations

import errno
import os
import shutil
import socket
import struct
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from flash_data.cache.store import DiskSegment, MemorySegment, Store, shared
from flash_data.io.local import HAS_MEMORY_FILES, memory_file
from flash_data.support import host, locks

_WAIT_SECONDS = 10.0
_ATTEMPTS = 20


def open_memory(name: str) -> Store:
    if not HAS_MEMORY_FILES:
        return shared(name, lambda: _in_folder(Path(tempfile.gettempdir(), f"flash_data-cache-{name}")))
    return shared(name, lambda: _join(f"\0flash_data-cache-{os.getuid()}-{name}"))


def _in_folder(folder: Path) -> Store:
    """Spawned workers find it by its name. The process that made it removes it, unless that is killed."""
    segment = DiskSegment([folder / part for part in ("entries", "index", "lock")])
    store = Store("memory", segment, lambda size: size <= host.available_memory())
    with suppress(FileExistsError):
        folder.mkdir(0o700)
        weakref.finalize(store, _remove, folder, segment, os.getpid())
    return store


def _remove(folder: Path, segment: DiskSegment, maker: int) -> None:
    if os.getpid() == maker:
        segment.bytes = segment.bytes[:0].copy()  # Windows removes no file that is mapped
        shutil.rmtree(folder, ignore_errors=True)


def _join(address: str) -> Store:
    for _ in range(_ATTEMPTS):
        try:
            return _host(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                break
        try:
            return _store(_receive(address))
        except (TimeoutError, PermissionError):
            break
        except OSError:  # the host has only just started, or ended
            time.sleep(0.01)
    return _store(_new_files())


def _host(address: str) -> Store:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
        listener.listen(256)
    except OSError:
        listener.close()
        raise
    locks.after_fork(listener, socket.socket.close)  # no thread serves it there
    files = _new_files()
    store = _store(files)
    weakref.finalize(store, _stop, listener).atexit = False
    arguments = (listener, weakref.ref(store), files)
    threading.Thread(target=_serve, args=arguments, name="flash_data-cache", daemon=True).start()
    return store


def _serve(listener: socket.socket, store: weakref.ref[Store], files: list[int]) -> None:
    with listener, suppress(OSError):
        while True:
            connection, _ = listener.accept()
            with connection, suppress(OSError):
                alive = store()  # keeps the descriptors open while they are sent
                if alive is not None and _is_this_user(connection):
                    socket.send_fds(connection, [b"1"], files)
            alive = None


def _stop(listener: socket.socket) -> None:
    with suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)


def _receive(address: str) -> list[int]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_WAIT_SECONDS)
        connection.connect(address)
        if not _is_this_user(connection):
            raise PermissionError
        files = socket.recv_fds(connection, 1, 2, socket.MSG_CMSG_CLOEXEC)[1]
    if len(files) != 2:
        raise ConnectionResetError
    for file in files:
        os.set_inheritable(file, False)
    return files


def _is_this_user(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack("3I", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()


def _new_files() -> list[int]:
    return [memory_file(f"flash_data-cache-{part}") for part in ("entries", "index")]


def _store(files: list[int]) -> Store:
    return Store("memory", MemorySegment(*files), lambda size: size <= host.available_memory())
