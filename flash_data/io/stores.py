"""Requests to object stores: S3, and whatever else fsspec knows."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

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
from flash_data.io.urls import credentials, is_http, without_user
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
_FSSPEC_BLOCK = 8 << 20
_s3_clients: dict[tuple[int, str], Any] = {}
_LISTING_SECONDS = 60.0
_listed: dict[tuple[str, str], float] = {}


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def filesystem(url: str, options: Options = None) -> tuple[Any, str]:
    """An fsspec file system that belongs to this process, and the path of `url` in it."""
    import fsspec

    settings = {name: value for name, value in (options or {}).items() if name not in OWN_OPTIONS}
    if not is_s3(url):
        if is_http(url):
            require("aiohttp", "http")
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


def info_of(details: Mapping[str, Any]) -> FileInfo:
    """From an entry of an fsspec listing."""
    version = next((str(details[name]) for name in _VERSION_FIELDS if details.get(name)), None)
    return FileInfo(details.get("size"), version)


class FsspecRequest(Request):
    _file: Any = None

    def stat(self) -> FileInfo:
        system, path = filesystem(self.url, self.options)
        # Some file systems list the whole folder to describe one file, and count that against a quota.
        folder = type(system).__name__, path.rpartition("/")[0]
        if time.monotonic() > _listed.get(folder, 0):
            _listed[folder] = time.monotonic() + _LISTING_SECONDS
            system.invalidate_cache(path)
        details = system.info(path)
        self.is_folder = details.get("type") == "directory"
        return info_of(details)

    def get(self, start: int, end: int | None) -> None:
        self.info = self.stat()
        system, path = filesystem(self.url, self.options)
        self._file = system.open(path, "rb", block_size=_FSSPEC_BLOCK if end is None else max(end - start, 2))
        self.seeks = self._file.seekable()
        if start and self.seeks:
            self._file.seek(start)
            self.start = start

    def read(self, most: int) -> bytes:
        data = self._file.read(most)
        # Each block is a request of its own, so a new upload could otherwise slip in unseen.
        at_end = self.info.size and self._file.seekable() and self._file.tell() >= self.info.size
        if at_end and self.stat() != self.info:
            raise OSError("the file changed")
        return data

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class S3Request(FsspecRequest):
    """One streamed GetObject a file. The file object of s3fs would wait for a request every block."""

    _body: Any = None

    def get(self, start: int, end: int | None) -> None:
        self._system, path = filesystem(self.url, self.options)
        bucket, key, version = self._system.split_path(path)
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
