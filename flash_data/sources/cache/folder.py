"""Stores on disk: one subfolder for each key. Also what `flash-data cache` lists and clears."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.sources.cache.index import NOT_A_SAMPLE, ROW_BYTES
from flash_data.sources.cache.memory import private_memory
from flash_data.sources.cache.store import Store, shared

logger = logging.getLogger("flash_data")

FORMAT = "flash_data.cache"
VERSION = 1
MANIFEST, ENTRIES, INDEX = "manifest.json", "entries.arrows", "index.bin"
KEY = re.compile(r"[0-9a-f]{32}")
_TIMES_FREE = 4  # without a budget, a cache stops at four fifths of the free space
_LONGEST_MANIFEST = 1 << 16


class CacheInfo(NamedTuple):
    """One key's cache. `used` is when a job last opened it, in seconds since 1970."""

    path: Path
    key: str
    description: str
    samples: int
    bytes: int
    used: float


def open_folder(folder: Path, description: str) -> Store:
    """The store in `folder`. Where none can be made, one that stays empty."""
    manifest = _read_manifest(folder)
    if manifest is not None and manifest["version"] > VERSION:
        raise DataError(
            f"the cache has format version {manifest['version']}, and this flash_data reads {VERSION}",
            file=str(folder),
            fix="upgrade flash_data, or use another cache folder",
        )
    if folder.parent.is_file():
        raise NotADirectoryError(f"A cache needs a folder, but {folder.parent} is a file.")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for name in (ENTRIES, INDEX):
            os.close(os.open(folder / name, os.O_CREAT | os.O_RDONLY, 0o666))
        if manifest is None:
            _write_manifest(folder, description)
        os.utime(folder / MANIFEST)
    try:
        files = [os.stat(folder / name) for name in (ENTRIES, INDEX)]
        return shared(tuple((file.st_dev, file.st_ino) for file in files), lambda: _open(folder))
    except OSError as error:
        logger.warning("Cannot keep a cache in %s (%s): running without one.", folder.parent, error.strerror)
        store = private_memory()
        store.read_only = True
        return store


def list_caches(path: str | Path) -> list[CacheInfo]:
    """The caches in a folder that was given as `cache=`, the most recently used first."""
    found = []
    for folder in Path(path).expanduser().iterdir():
        if is_cache(folder):
            with suppress(FileNotFoundError):  # being cleared
                files = {file.name: file.stat() for file in folder.iterdir()}
                ids = np.fromfile(folder / INDEX, "<u8", files[INDEX].st_size // ROW_BYTES * 6)[::6]
                found.append(
                    CacheInfo(
                        folder,
                        folder.name,
                        str((_read_manifest(folder) or {}).get("description", "damaged")),
                        int((np.unique(ids) < NOT_A_SAMPLE).sum()),
                        sum(file.st_size for file in files.values()),
                        max(file.st_mtime for file in files.values()),
                    )
                )
    return sorted(found, key=lambda info: -info.used)


def clear_caches(path: str | Path, key: str = "") -> list[CacheInfo]:
    """Remove the caches whose keys start with `key`, and nothing else. Running jobs are not disturbed."""
    chosen = [info for info in list_caches(path) if info.key.startswith(key)]
    for info in chosen:
        shutil.rmtree(info.path)
    return chosen


def is_cache(folder: Path) -> bool:
    return bool(KEY.fullmatch(folder.name)) and (folder / INDEX).is_file() and (folder / ENTRIES).is_file()


def _open(folder: Path) -> Store:
    writable = all(os.access(folder / name, os.W_OK) for name in (ENTRIES, INDEX))
    data, index = (
        os.open(folder / name, os.O_RDWR if writable else os.O_RDONLY) for name in (ENTRIES, INDEX)
    )

    def has_room(size: int) -> bool:
        disk = os.fstatvfs(data)
        return size <= _TIMES_FREE * disk.f_bavail * disk.f_frsize

    store = Store(str(folder), data, index, has_room, durable=True)
    store.read_only = not writable
    return store


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, RecursionError), open(folder / MANIFEST, "rb") as file:
        manifest = json.loads(file.read(_LONGEST_MANIFEST))
        if isinstance(manifest, dict) and manifest.get("format") == FORMAT:
            return manifest if isinstance(manifest.get("version"), int) else None
    return None


def _write_manifest(folder: Path, description: str) -> None:
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    manifest = {"format": FORMAT, "version": VERSION, "description": description, "created": created}
    draft = folder / f".{uuid.uuid4().hex}"
    try:
        draft.write_text(json.dumps(manifest, indent=1) + "\n")
        draft.replace(folder / MANIFEST)
    finally:
        draft.unlink(missing_ok=True)
