"""Stores on disk: one subfolder for each key. Also what `flash-data cache` lists and clears."""

from __future__ import annotations

import json
import os
import re
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.cache.store import COLUMNS, ID, NOT_A_SAMPLE, ROW_BYTES, DiskSegment, Store, shared
from flash_data.errors import DataError
from flash_data.support import host, locks
from flash_data.support.randomness import key_of

FORMAT = "flash_data.cache"
VERSION = 3
MANIFEST = "manifest.json"
_INDEX = re.compile(r"index(|-[0-9a-f]{16})\.bin")
_OURS = re.compile(
    r"(index|entries|\.lock)(-[0-9a-f]{16})?(\.bin|\.arrows)?|\.first|\.[0-9a-f]{32}|manifest\.json"
)
_FIRST_WRITER = ".first"  # whose files have no suffix
KEY = re.compile(r"[0-9a-f]{32}")
_TIMES_FREE = 4  # without a budget, a cache stops at four fifths of the free space
_LONGEST_MANIFEST = 1 << 16
_making = locks.Lock()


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
    manifest = _read_manifest(folder)
    if manifest is not None and manifest["version"] > VERSION:
        raise DataError(
            f"the cache has format version {manifest['version']}, and this flash_data reads {VERSION}",
            file=str(folder),
            fix="upgrade flash_data, or use another cache folder",
        )
    if folder.parent.is_file():
        raise NotADirectoryError(f"A cache needs a folder, but {folder.parent} is a file.")
    with _making:
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if _read_manifest(folder) is None:
                _write_manifest(folder, description)
            os.utime(folder / MANIFEST)
        # A cache that was cleared and made again has another id.
        name = folder.resolve(), host.name(), (_read_manifest(folder) or {}).get("id")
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
        description=str((_read_manifest(folder) or {}).get("description", "damaged")),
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
    if not KEY.fullmatch(folder.name) or not folder.is_dir():
        return False
    if _read_manifest(folder) is not None:
        return True
    return bool(_hosts(folder)) and any(folder.glob("entries*"))


def _hosts(folder: Path) -> list[str]:
    """What follows "index" and "entries" in the names of each segment's files."""
    with suppress(OSError):
        return sorted(found[1] for name in os.listdir(folder) if (found := _INDEX.fullmatch(name)))
    return []


def _open(folder: Path) -> Store:
    own = f"-{key_of(host.name()):016x}"
    # Making a file is atomic between hosts, unlike a lock.
    with suppress(OSError), open(folder / _FIRST_WRITER, "xb") as claim:
        claim.write(own.encode())
    with suppress(OSError):
        own = "" if (folder / _FIRST_WRITER).read_bytes() == own.encode() else own
    known = {own}

    def segment(name: str) -> DiskSegment:
        return DiskSegment(
            [folder / f"entries{name}.bin", folder / f"index{name}.bin", folder / f".lock{name}"]
        )

    def others() -> list[DiskSegment]:
        new = [name for name in _hosts(folder) if name not in known]
        known.update(new)
        return list(map(segment, new))

    def has_room(size: int) -> bool:
        return size <= _TIMES_FREE * shutil.disk_usage(folder).free

    return Store(str(folder.resolve()), segment(own), has_room, others)


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, RecursionError), open(folder / MANIFEST, "rb") as file:
        manifest = json.loads(file.read(_LONGEST_MANIFEST))
        if isinstance(manifest, dict) and manifest.get("format") == FORMAT:
            return manifest if isinstance(manifest.get("version"), int) else None
    return None


def _write_manifest(folder: Path, description: str) -> None:
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    manifest = {"format": FORMAT, "version": VERSION, "description": description, "created": created}
    manifest["id"] = uuid.uuid4().hex
    draft = folder / f".{manifest['id']}"
    try:
        draft.write_text(json.dumps(manifest, indent=1) + "\n")
        draft.replace(folder / MANIFEST)
    finally:
        draft.unlink(missing_ok=True)
