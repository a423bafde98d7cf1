"""Where stores live: on disk, a subfolder for each key, which `flash-data cache` lists; or in memory.

The kernel frees anonymous memory when the last process that uses it ends, however it ends. The first
process to want a store there listens on an abstract socket, which has no file either, and hands the
descriptors to the same user's other processes. Both are Linux's. Elsewhere a temporary folder stands in.
"""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import socket
import struct
import tempfile
import threading
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.cache.store import COLUMNS, ID, NOT_A_SAMPLE, ROW_BYTES, Segment, Store, shared
from flash_data.io.local import HAS_MEMORY_FILES, memory_file
from flash_data.support import host, locks
from flash_data.support.randomness import key_of

MANIFEST = "manifest.json"
_INDEX = re.compile(r"index(|-[0-9a-f]{16})\.bin")
# Also the files of earlier releases, whose caches can be cleared.
_OURS = re.compile(
    r"(index|entries|\.lock)(-[0-9a-f]{16})?(\.bin|\.arrows)?|\.first|\.[0-9a-f]{32}|manifest\.json"
)
_KEY = re.compile(r"[0-9a-f]{32}")
_FORMAT, _VERSION = "flash_data.cache", 3
_TIMES_FREE = 4  # without a budget, a cache stops at four fifths of the free space
_LONGEST_MANIFEST = 1 << 16
_making = locks.Lock()
_WAIT_SECONDS = 10.0
_ATTEMPTS = 20


class CacheInfo(NamedTuple):
    """One key's cache. `used` is when a job last opened it, in seconds since 1970."""

    path: Path
    key: str
    description: str
    samples: int
    bytes: int
    used: float


def open_folder(folder: Path, description: str) -> Store:
    """The store in `folder`. If that cannot be written, the store says so when it is first tried."""
    if folder.parent.is_file():
        raise NotADirectoryError(f"A cache needs a folder, but {folder.parent} is a file.")
    with _making:
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _read_manifest(folder):
                _write_manifest(folder, description)
            os.utime(folder / MANIFEST)
        # A cache that was cleared and made again has another id.
        name = folder.resolve(), host.name(), _read_manifest(folder).get("id")
        return shared(name, lambda: _open(folder))


def list_caches(path: str | Path) -> list[CacheInfo]:
    """The caches in a folder that was given as `cache=`, the most recently used first."""
    found = []
    for folder in Path(path).expanduser().iterdir():
        if is_cache(folder):
            with suppress(OSError):  # being cleared, or another user's
                found.append(_described(folder))
    return sorted(found, key=lambda info: -info.used)


def _described(folder: Path) -> CacheInfo:
    files = {file: file.stat() for file in _files_of(folder)}
    ids = [np.empty(0, "<u8")]
    for file, status in files.items():
        if _INDEX.fullmatch(file.name):
            rows = np.fromfile(file, ("<u8", COLUMNS), status.st_size // ROW_BYTES)
            ids.append(rows.reshape(-1, COLUMNS)[:, ID])
    return CacheInfo(
        path=folder,
        key=folder.name,
        description=str(_read_manifest(folder).get("description", "damaged")),
        samples=int((np.unique(np.concatenate(ids)) < NOT_A_SAMPLE).sum()),
        bytes=sum(status.st_size for status in files.values()),
        used=max(status.st_mtime for status in files.values()),
    )


def clear_caches(path: str | Path, key: str = "") -> list[CacheInfo]:
    """Remove the caches whose keys start with `key`, and nothing else. Running jobs are not disturbed."""
    chosen = [info for info in list_caches(path) if info.key.startswith(key)]
    for info in chosen:
        for file in _files_of(info.path):
            file.unlink(missing_ok=True)
        with suppress(OSError):  # it holds a user's own files, or a job has just written to it
            info.path.rmdir()
    return chosen


def _files_of(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if _OURS.fullmatch(file.name)]


def is_cache(folder: Path) -> bool:
    if not _KEY.fullmatch(folder.name) or not folder.is_dir():
        return False
    return bool(_read_manifest(folder) or (_hosts(folder) and any(folder.glob("entries*"))))


def _hosts(folder: Path) -> list[str]:
    """What follows "index" and "entries" in the names of each segment's files."""
    with suppress(OSError):
        return sorted(found[1] for name in os.listdir(folder) if (found := _INDEX.fullmatch(name)))
    return []


def _open(folder: Path) -> Store:
    own = f"-{key_of(host.name()):016x}"
    known = {own}

    def others() -> list[Segment]:
        new = [name for name in _hosts(folder) if name not in known]
        known.update(new)
        return [_segment(folder, name) for name in new]

    def has_room(size: int) -> bool:
        return size <= _TIMES_FREE * shutil.disk_usage(folder).free

    return Store(str(folder.resolve()), _segment(folder, own), has_room, others)


def _segment(folder: Path, suffix: str) -> Segment:
    names = f"entries{suffix}.bin", f"index{suffix}.bin", f".lock{suffix}"
    return Segment(*(str(folder / name) for name in names))


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    with suppress(OSError, ValueError, RecursionError), open(folder / MANIFEST, "rb") as file:
        manifest = json.loads(file.read(_LONGEST_MANIFEST))
        if isinstance(manifest, dict) and manifest.get("format") == _FORMAT:
            return manifest
    return {}


def _write_manifest(folder: Path, description: str) -> None:
    manifest = {"format": _FORMAT, "version": _VERSION, "description": description, "id": uuid.uuid4().hex}
    draft = folder / f".{manifest['id']}"
    try:
        draft.write_text(json.dumps(manifest, indent=1) + "\n")
        draft.replace(folder / MANIFEST)
    finally:
        draft.unlink(missing_ok=True)


def open_memory(name: str) -> Store:
    if not HAS_MEMORY_FILES:
        return shared(name, lambda: _in_folder(Path(tempfile.gettempdir(), f"flash_data-cache-{name}")))
    return shared(name, lambda: _join(f"\0flash_data-cache-{os.getuid()}-{name}"))


def _in_folder(folder: Path) -> Store:
    """Spawned workers find it by its name. The process that made it removes it, unless that is killed."""
    segment = _segment(folder, "")
    store = _in_memory(segment)
    with suppress(FileExistsError):
        folder.mkdir(0o700)
        weakref.finalize(store, _remove, folder, segment, os.getpid())
    return store


def _remove(folder: Path, segment: Segment, maker: int) -> None:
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
            return _in_files(_receive(address))
        except (TimeoutError, PermissionError):
            break
        except OSError:  # the host has only just started, or ended
            time.sleep(0.01)
    return _in_files(_new_files())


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
    store = _in_files(files)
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


def _in_files(descriptors: list[int]) -> Store:
    """The store owns these descriptors, of its entries and its index."""
    entries, index = (f"/proc/self/fd/{descriptor}" for descriptor in descriptors)
    segment = Segment(entries, index, lock=index)
    for descriptor in descriptors:
        weakref.finalize(segment, os.close, descriptor).atexit = False
    return _in_memory(segment)


def _in_memory(segment: Segment) -> Store:
    return Store("memory", segment, lambda size: size <= host.available_memory())
