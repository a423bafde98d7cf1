"""Single requests to remote storage, without retries: HTTP, S3, and whatever else fsspec knows."""

from __future__ import annotations

import base64
import contextlib
import functools
import http.client
import os
import re
import socket
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from flash_data.formats.urls import credentials, is_http, without_user
from flash_data.optional import require

Options = Mapping[str, Any] | None

TIMEOUT = 20.0
_OWN_OPTIONS = ("timeout", "retries")
_PASSING_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 509, *range(520, 525)})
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


class Info(NamedTuple):
    """What tells one state of a file from another. Either part may be unknown."""

    size: int | None = None
    version: str | None = None


class Refused(Exception):
    """An answer that asking again would not change. `status` is HTTP's number for it."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Busy(OSError):
    """The server asks us to come back, perhaps after `wait` seconds."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class Request:
    """One request. After `get`, `start` is where the body really begins: some servers ignore ranges."""

    info = Info()
    start = 0
    is_folder = False

    def __init__(self, url: str, options: Options) -> None:
        self.url = url
        self.options = options or {}

    def stat(self) -> Info:
        raise NotImplementedError

    def get(self, start: int, end: int | None) -> None:
        raise NotImplementedError

    def read(self, most: int) -> bytes:
        raise NotImplementedError

    def interrupt(self) -> None:
        """From another thread: make a blocked call return, where that is possible."""

    def close(self) -> None:
        pass


def request_for(url: str, options: Options) -> Request:
    if is_http(url):
        return _Http(url, options)
    return (_S3 if _is_s3(url) else _Fsspec)(url, options)


def filesystem(url: str, options: Options = None) -> tuple[Any, str]:
    """An fsspec file system that belongs to this process, and the path of `url` in it."""
    import fsspec

    settings = {name: value for name, value in (options or {}).items() if name not in _OWN_OPTIONS}
    if not _is_s3(url):
        if is_http(url):
            require("aiohttp", "http")
        return fsspec.core.url_to_fs(url, **settings)
    if login := credentials(url):
        settings.update(key=login[0], secret=login[1])
    # Retries are ours. Those of the layers below would multiply them.
    settings["config_kwargs"] = {
        "read_timeout": (options or {}).get("timeout", TIMEOUT),
        "retries": {"total_max_attempts": 1},
        "max_pool_connections": 64,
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


def info_of(details: Mapping[str, Any]) -> Info:
    """From an entry of an fsspec listing."""
    version = next((str(details[name]) for name in _VERSION_FIELDS if details.get(name)), None)
    return Info(details.get("size"), version)


def as_refusal(error: Exception) -> Refused | None:
    """The lasting cause behind an error, or None if another try may succeed."""
    if isinstance(error, Refused):
        return error
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return Refused("not found (404)", 404)
    if isinstance(error, PermissionError):
        return Refused(f"access denied (403): {error}", 403)
    status = _status_of(error) or _status_of(error.__cause__)
    if status is not None:
        passing = status in _PASSING_STATUSES or "RequestTimeout" in str(
            error.__cause__
        )  # S3 sends it as 400
        return None if passing else Refused(f"the server answered {status}: {error}", status)
    reason = getattr(error, "reason", error)
    lasting = (
        ssl.SSLCertVerificationError | http.client.InvalidURL | ValueError | TypeError | NotImplementedError
    )
    if (
        isinstance(reason, lasting)
        or isinstance(error, lasting)
        or type(error).__name__ == "ParamValidationError"
    ):
        return Refused(f"{type(error).__name__}: {error}")
    if type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
        return Refused(f'{error} (a public bucket needs storage_options={{"anon": True}})', 403)
    return None


def _status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, wherever the usual clients keep it."""
    answer = getattr(error, "response", None)
    if isinstance(answer, dict):
        places = [answer.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        places = [
            getattr(holder, name, None) for holder in (error, answer) for name in ("status", "status_code")
        ]
    return next((status for status in places if isinstance(status, int) and 300 <= status < 600), None)


def _is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def _range(start: int, end: int | None) -> dict[str, str]:
    return {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if start or end is not None else {}


def _place(content_range: str | None, length: int | None) -> tuple[int, int | None]:
    """Where a body starts, and the size of the whole file."""
    found = re.match(r"bytes (\d+)-\d+/(\d+)?", content_range or "")
    return (int(found[1]), int(found[2]) if found[2] else None) if found else (0, length)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Follows only to HTTP, and shows the user's headers to no other host."""

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        if not is_http(newurl):
            fp.close()
            raise Refused("the server redirects to something other than HTTP")
        same_host = urlsplit(newurl)[:2] == urlsplit(req.full_url)[:2]
        kept = {name: value for name, value in req.headers.items() if same_host or name == "Range"}
        return urllib.request.Request(newurl, headers=kept, method=req.get_method())


class _Connections(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Remembers its sockets, so that another thread can shut them."""

    def __init__(self) -> None:
        urllib.request.AbstractHTTPHandler.__init__(self)
        self._sockets: list[socket.socket] = []
        self._shut = False

    def http_open(self, req: Any) -> Any:
        return self.do_open(self._watched(http.client.HTTPConnection), req)

    def https_open(self, req: Any) -> Any:
        return self.do_open(self._watched(http.client.HTTPSConnection), req, context=_tls_context())

    def shut(self) -> None:
        self._shut = True
        for opened in self._sockets:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(opened, socket.SHUT_RDWR)

    def _watched(self, kind: Any) -> Any:
        def connected(host: str, **settings: Any) -> Any:
            connection = kind(host, **settings)

            def connect() -> None:
                del connection.connect
                connection.connect()
                self._sockets.append(connection.sock)
                if self._shut:
                    self.shut()

            connection.connect = connect
            return connection

        return connected


class _Http(Request):
    """On the standard library: one streamed GET a file, with no event loop to break at a fork."""

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._connections = _Connections()
        self._response: Any = None

    def stat(self) -> Info:
        try:
            self._send("HEAD", {})
        except Refused as refusal:
            if refusal.status == 404:
                raise
            self._send("GET", _range(0, 1))  # a signed URL is good for one method only
        return self.info

    def get(self, start: int, end: int | None) -> None:
        self._send("GET", _range(start, end))

    def read(self, most: int) -> bytes:
        if self._response is None:
            return b""
        data = self._response.read1(most)
        if not data and self._response.length:
            raise ConnectionError("the connection closed early")
        return data

    def interrupt(self) -> None:
        self._connections.shut()

    def close(self) -> None:
        if self._response is not None:
            self._response.close()

    def _send(self, method: str, headers: dict[str, str]) -> None:
        if unknown := set(self.options) - {"headers", *_OWN_OPTIONS}:
            raise Refused(f"storage_options for HTTP are headers, timeout and retries, not {sorted(unknown)}")
        headers = {"User-Agent": "flash-data", **self.options.get("headers", {}), **headers}
        if any(re.search(r"[\r\n]", str(value)) for value in headers.values()):
            raise Refused("a header in storage_options holds a line end")  # http.client would print the value
        if login := credentials(self.url):
            headers["Authorization"] = "Basic " + base64.b64encode(":".join(login).encode()).decode()
        address = quote(without_user(self.url), safe="%/:=&?~#+!$,;'@()*[]")
        opener = urllib.request.build_opener(self._connections, _Redirects)
        try:
            response = opener.open(
                urllib.request.Request(address, headers=headers, method=method),
                timeout=self.options.get("timeout", TIMEOUT),
            )
        except urllib.error.HTTPError as error:
            error.close()
            self._failed(error.code, error.headers)
            return
        self._response = response
        length = response.headers.get("Content-Length", "")
        self.start, size = _place(
            response.headers.get("Content-Range"), int(length) if length.isdigit() else None
        )
        self.info = Info(size, response.headers.get("ETag") or response.headers.get("Last-Modified"))
        self.is_folder = urlsplit(response.url).path.endswith("/")

    def _failed(self, status: int, headers: Any) -> None:
        size = re.fullmatch(r"bytes \*/(\d+)", headers.get("Content-Range", ""))
        if status == 416 and size:  # the range starts at or past the end
            self.start = int(size[1])
            self.info = Info(self.start)
            return
        cause = f"the server answered {status} {http.client.responses.get(status, '')}".rstrip()
        if status in _PASSING_STATUSES:
            wait = headers.get("Retry-After", "")
            raise Busy(cause, int(wait) if wait.isdigit() else 0)
        raise Refused(cause, status)


class _Fsspec(Request):
    _file: Any = None

    def stat(self) -> Info:
        system, path = filesystem(self.url, self.options)
        system.invalidate_cache(path)
        details = system.info(path)
        self.is_folder = details.get("type") == "directory"
        return info_of(details)

    def get(self, start: int, end: int | None) -> None:
        self.info = self.stat()
        system, path = filesystem(self.url, self.options)
        self._file = system.open(path, "rb", block_size=_FSSPEC_BLOCK if end is None else max(end - start, 2))
        if start and self._file.seekable():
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


class _S3(_Fsspec):
    """One streamed GetObject a file. The file object of s3fs would wait for a request every block."""

    _body: Any = None

    def get(self, start: int, end: int | None) -> None:
        self._system, path = filesystem(self.url, self.options)
        bucket, key, version = self._system.split_path(path)
        extra = {**self._system.req_kw, **_range(start, end), **({"VersionId": version} if version else {})}
        try:
            answer = self._system.call_s3("get_object", Bucket=bucket, Key=key, **extra)
        except OSError as error:
            if getattr(as_refusal(error), "status", None) != 416:
                raise
            self.info = self.stat()
            self.start = self.info.size or 0
            return
        self._body = answer["Body"]
        self.start, size = _place(answer.get("ContentRange"), answer.get("ContentLength"))
        self.info = Info(size, answer.get("ETag"))

    def read(self, most: int) -> bytes:
        from fsspec.asyn import sync

        return b"" if self._body is None else sync(self._system.loop, self._body.read, most)

    def interrupt(self) -> None:
        self.close()

    def close(self) -> None:
        if self._body is not None:
            self._system.loop.call_soon_threadsafe(self._body.close)
