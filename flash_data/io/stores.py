"""Requests to object stores: S3, and whatever else fsspec knows."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple

from flash_data.io.transports import (
    OWN_OPTIONS,
    TIMEOUT,
    FileInfo,
    Options,
    Request,
    as_refusal,
    body_place,
    range_header,
)
from flash_data.io.urls import credentials, is_chain, is_s3, split_tail, without_user
from flash_data.support.optional import require

_VERSION_FIELDS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)
_FSSPEC_BLOCK = 16 << 10  # a file of fsspec's fetches what a read asks for, and a block more
_OPEN_ARCHIVES = 64
_s3_clients: dict[tuple[int, str], Any] = {}
_LISTING_SECONDS = 60.0
_listed: dict[tuple[str, str], float] = {}


class _Chain(NamedTuple):
    """The files of an archive share one position in it, and those of a cache one download: hence the lock."""

    system: Any
    lock: threading.Lock
    archive: FileInfo | None
    top: str


def filesystem(url: str, options: Options = None) -> tuple[Any, str]:
    """An fsspec file system that belongs to this process, and the path of `url` in it."""
    import fsspec

    if is_chain(url):
        chain, path = _chain(url, options)
        return chain.system, path
    settings = _settings(options)
    if not is_s3(url):
        return fsspec.core.url_to_fs(url, **settings)
    if login := credentials(url):
        settings.update(key=login[0], secret=login[1])
    # Retries are ours. Those of the layers below would multiply them.
    settings["config_kwargs"] = {
        "read_timeout": (options or {}).get("timeout", TIMEOUT),
        "retries": {"total_max_attempts": 1},
        "max_pool_connections": 256,
        **settings.get("config_kwargs", {}),
    }
    environment = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "FSSPEC_")))
    key = os.getpid(), repr((settings, environment))
    if key not in _s3_clients:
        client = require("s3fs", "s3").S3FileSystem(
            **{"skip_instance_cache": True, "use_listings_cache": False, **settings}
        )
        client.retries = 1
        client.connect()
        _s3_clients.setdefault(key, client)
    return _s3_clients[key], without_user(url).partition("://")[2].rstrip("/")


def _settings(options: Options) -> dict[str, Any]:
    return {name: value for name, value in (options or {}).items() if name not in OWN_OPTIONS}


def _chain(url: str, options: Options) -> tuple[_Chain, str]:
    """fsspec would read an archive's directory again for each file, and make a cache for each thread."""
    import fsspec

    head, tail = split_tail(url)
    scheme, mark, path = head.partition("://")
    place, query = (tail, "") if tail.startswith("::") else (path.partition("/")[0], tail)
    making, made = _chains(os.getpid(), scheme, place, repr(options))
    with making:
        if not made or made[0].archive != _archive_state(made[0].system):
            settings = _settings(options)  # fsspec writes into those of each link
            settings |= {name: dict(link) for name, link in settings.items() if isinstance(link, dict)}
            system = fsspec.core.url_to_fs(url, **settings)[0]
            top = ""
            if state := _archive_state(system):
                top = "./" if system.ls("", detail=False) == ["."] else ""  # as `tar cf a.tar .` leaves it
                for details in system.dir_cache.values():  # a member's own time is often made up
                    details["ETag"] = f"{state.size} {state.version}"
            made[:] = [_Chain(system, threading.Lock(), state, top)]
        chain = made[0]
    if chain.archive is not None:
        return chain, (chain.top + path.removeprefix("./").lstrip("/")).rstrip("/")
    return chain, chain.system._strip_protocol(scheme.rpartition("::")[2] + mark + path + query)


@functools.lru_cache(_OPEN_ARCHIVES)
def _chains(*key: object) -> tuple[threading.Lock, list[_Chain]]:
    return threading.Lock(), []


def _archive_state(system: Any) -> FileInfo | None:
    file = getattr(system, "of", None)
    return None if file is None else info_of(file.fs.info(file.path))


def info_of(details: Mapping[str, Any]) -> FileInfo:
    """From an entry of an fsspec listing."""
    version = next((str(details[name]) for name in _VERSION_FIELDS if details.get(name)), None)
    return FileInfo(details.get("size"), version)


class FsspecRequest(Request):
    _file: Any = None
    _system: Any = None
    _lock: Any = contextlib.nullcontext()

    def stat(self) -> FileInfo:
        self._connect()
        # Some file systems list the whole folder to describe one file, and count that against a quota.
        folder = type(self._system).__name__, self._path.rpartition("/")[0]
        if time.monotonic() > _listed.get(folder, 0):
            _listed[folder] = time.monotonic() + _LISTING_SECONDS
            self._system.invalidate_cache(self._path)
        details = self._system.info(self._path)
        self.is_folder = details.get("type") == "directory"
        return info_of(details)

    def get(self, start: int, end: int | None) -> None:
        self.info = self.stat()
        with self._lock:
            self._file = self._system.open(self._path, "rb", block_size=_FSSPEC_BLOCK)
            # A zip archive's member seeks by reading all that lies before.
            self.seeks = self._file.seekable() and not isinstance(self._file, zipfile.ZipExtFile)
            if start and self.seeks:
                self._file.seek(start)
                self.start = start

    def read(self, most: int) -> bytes:
        with self._lock:
            data = self._file.read(most)
        # Each read is a request of its own, so a new upload could otherwise slip in unseen.
        at_end = self.info.size and self._file.seekable() and self._file.tell() >= self.info.size
        if at_end and self.stat() != self.info:
            raise OSError("the file changed")
        return data

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _connect(self) -> None:
        """The file system is kept, since an archive is closed with it."""
        if self._system is None and is_chain(self.url):
            chain, self._path = _chain(self.url, self.options)
            self._system, self._lock = chain.system, chain.lock
        elif self._system is None:
            self._system, self._path = filesystem(self.url, self.options)


class S3Request(FsspecRequest):
    """One streamed GetObject a file. The file object of s3fs would wait for a request every block."""

    _body: Any = None

    def get(self, start: int, end: int | None) -> None:
        self._connect()
        bucket, key, version = self._system.split_path(self._path)
        extra = {
            **self._system.req_kw,
            **range_header(start, end),
            **({"VersionId": version} if version else {}),
        }
        try:
            answer = self._system.call_s3("get_object", Bucket=bucket, Key=key, **extra)
        except OSError as error:
            if getattr(as_refusal(error), "status", None) != 416:
                raise
            self.info = self.stat()
            self.start = self.info.size or 0
            return
        self._body = answer["Body"]
        self.start, size = body_place(answer.get("ContentRange"), answer.get("ContentLength"))
        self.info, self.seeks = FileInfo(size, answer.get("ETag")), "ContentRange" in answer

    def read(self, most: int) -> bytes:
        from fsspec.asyn import sync

        return b"" if self._body is None else sync(self._system.loop, self._body.read, most)

    def interrupt(self) -> None:
        self.close()

    def close(self) -> None:
        if self._body is not None:
            self._system.loop.call_soon_threadsafe(self._body.close)
