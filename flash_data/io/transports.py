"""A single request to remote storage, and what its failures mean.

HTTP goes through urllib3, which keeps connections and has no event loop to fork. The rest is fsspec's.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import io
import logging
import os
import re
import socket
import ssl
import tarfile
import threading
import time
import urllib.request
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

import urllib3
from cachetools import TTLCache

from flash_data.io.urls import credentials, is_chain, is_http, is_s3, split_tail, without_user
from flash_data.support import locks
from flash_data.support.optional import require

Options = Mapping[str, Any] | None

TIMEOUT = 20.0
_LASTING = (ssl.SSLCertVerificationError, http.client.InvalidURL, ValueError, TypeError, NotImplementedError)
_SURELY_A_TIME = 10**9
OWN_OPTIONS = ("timeout", "retries")
PASSING_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 509, *range(520, 525)})
_MOST_REDIRECTS = 10
_IDLE_CONNECTIONS = 64  # for each of a few hosts
_HOSTS = 4
_PIECE = 1 << 20  # a read allocates this much, however little has come
_DRAINED_BYTES = 64 << 10
_redirects = TTLCache[str, str](maxsize=4096, ttl=60)
_remembering = locks.Lock(during_forks=True)
_sending = threading.local()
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


class FileInfo(NamedTuple):
    """What tells one state of a file from another. Either part may be unknown."""

    size: int | None = None
    version: str | None = None


class Refused(Exception):
    """An answer that asking again would not change. `status` is HTTP's number for it."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Request:
    """One request. After `get`, `start` is where the body really begins: some servers ignore ranges."""

    info = FileInfo()
    start = 0
    seeks = False
    is_folder = False

    def __init__(self, url: str, options: Options) -> None:
        self.url = url
        self.options = options or {}

    def stat(self) -> FileInfo:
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
        return HttpRequest(url, options)
    return S3Request(url, options) if is_s3(url) else FsspecRequest(url, options)


def as_refusal(error: Exception) -> Refused | None:
    """The lasting cause behind an error, or None if another try may succeed."""
    if isinstance(error, Refused):
        return error
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return Refused("not found (404)", 404)
    if isinstance(error, zipfile.BadZipFile | tarfile.TarError | zlib.error):
        return Refused(f"the archive is damaged ({error})")
    if isinstance(error, PermissionError) or (type(error) is OSError and str(error).startswith("Forbidden")):
        return Refused(f"access denied (403): {error}", 403)
    status = _status_of(error) or _status_of(error.__cause__)
    if status is not None:
        passing = status in PASSING_STATUSES or "RequestTimeout" in str(error.__cause__)  # S3 sends it as 400
        return None if passing else Refused(f"the server answered {status}: {error}", status)
    wrapped = error.args[0] if error.args else None  # urllib3 wraps what went wrong
    is_lasting = isinstance(error, _LASTING) or isinstance(wrapped, _LASTING)
    if is_lasting or type(error).__name__ == "ParamValidationError":
        return Refused(f"{type(error).__name__}: {error}")
    if type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
        return Refused(f'{error} (a public bucket needs storage_options={{"anon": True}})', 403)
    return None


def asked_wait(error: Exception) -> float | None:
    """The seconds for which a rate limit asks us to stay away; 0 if it does not say. None if it is none."""
    headers = urllib3.HTTPHeaderDict()
    for holder in (error, error.__cause__):
        answer = getattr(holder, "response", holder)
        if isinstance(answer, dict):  # botocore's
            headers.update(answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}))
        else:
            headers.update(getattr(answer, "headers", None) or {})
    with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return urllib3.Retry().parse_retry_after(headers.get("retry-after", ""))
    if 429 not in (_status_of(error), _status_of(error.__cause__)) and "SlowDown" not in str(error.__cause__):
        return None
    # The IETF draft's header, which the Hugging Face Hub sends, and its forerunners, which may give a time.
    resets = re.findall(r"\b(?:t|reset)=(\d+)", headers.get("ratelimit", ""))
    resets += [headers.get(name, "") for name in ("ratelimit-reset", "x-ratelimit-reset")]
    reset = max((int(text) for text in resets if text.isdigit()), default=0)
    return max(0, reset - time.time()) if reset > _SURELY_A_TIME else reset


def _status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, wherever the usual clients keep it."""
    answer = getattr(error, "response", None)
    if isinstance(answer, dict):
        places = [answer.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    elif type(error).__name__ == "HttpError":  # gcsfs's; the `code` of aiohttp's errors is no server's answer
        places = [getattr(error, "code", None)]
    else:
        names = "status", "status_code"
        places = [getattr(holder, name, None) for holder in (error, answer) for name in names]
    return next((status for status in places if isinstance(status, int) and 300 <= status < 600), None)


def range_header(start: int, end: int | None) -> dict[str, str]:
    if end is None:
        return {"Range": f"bytes={start}-"} if start else {}
    return {"Range": f"bytes={start}-{end - 1}"}


def body_place(content_range: str | None, length: int | None) -> tuple[int, int | None]:
    """Where a body starts, and the size of the whole file."""
    found = re.match(r"bytes (\d+)-\d+/(\d+)?", content_range or "")
    if found is None:
        return 0, length
    return int(found[1]), int(found[2]) if found[2] else None


class Busy(OSError):
    """The server asks us to come back."""

    def __init__(self, cause: str, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers


class HttpRequest(Request):
    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._response: urllib3.BaseHTTPResponse | None = None
        self._socket: socket.socket | None = None
        self._interrupted = False

    def stat(self) -> FileInfo:
        try:
            self._follow("HEAD", self.url, {})
        except Refused as refusal:
            if refusal.status == 404:
                raise
            self._follow("GET", self.url, range_header(0, 1))  # a signed URL is good for one method only
        return self.info

    def get(self, start: int, end: int | None) -> None:
        with _remembering:
            target = _redirects.get(self.url)
        if end is not None and target is not None:  # spares the first host a request for each range
            # Its signature may have run out, or the first host may know a better mirror by now.
            with contextlib.suppress(Refused, OSError, urllib3.exceptions.HTTPError):
                self._follow("GET", target, range_header(start, end))
                return
            self.close()
            if self._interrupted:
                raise ConnectionError("interrupted")
        self._forget_redirect()
        target = self._follow("GET", self.url, range_header(start, end))
        if target != self.url:
            with _remembering:
                _redirects[self.url] = target

    def _forget_redirect(self) -> None:
        with _remembering:
            _redirects.pop(self.url, None)

    def read(self, most: int) -> bytes:
        if self._response is None:
            return b""
        try:
            data = self._response.read1(min(most, _PIECE))
        except Exception:
            self._forget_redirect()
            raise
        if self._response.connection is None:  # the body has ended, and others may borrow the connection
            self._socket = None
        return data

    def interrupt(self) -> None:
        self._interrupted = True
        if opened := self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(opened, socket.SHUT_RDWR)

    def close(self) -> None:
        response, self._response = self._response, None
        if response is None:
            return
        if response.length_remaining == 0 and not self._interrupted:
            response.drain_conn()
        else:
            response.close()
        self._socket = None
        response.release_conn()

    def watch(self, opened: socket.socket | None) -> None:
        self._socket = opened
        if self._interrupted:
            self.interrupt()

    def _follow(self, method: str, url: str, headers: dict[str, str]) -> str:
        """Send the request, and return where it was answered."""
        for _ in range(_MOST_REDIRECTS):
            response = self._send(method, url, headers)
            if response.status < 300:
                break
            if (response.length_remaining or 0) <= _DRAINED_BYTES and not response.chunked:
                response.drain_conn()
            self.close()
            if not (location := response.get_redirect_location()):
                self._failed(response.status, response.headers)
                return url
            url = urljoin(without_user(url), location)
            if not is_http(url):
                raise Refused("the server redirects to something other than HTTP")
        else:
            raise Refused(f"the server redirects more than {_MOST_REDIRECTS} times")
        length = response.headers.get("Content-Length", "")
        stated = int(length) if length.isdigit() else None
        self.start, size = body_place(response.headers.get("Content-Range"), stated)
        self.info = FileInfo(size, response.headers.get("ETag") or response.headers.get("Last-Modified"))
        self.seeks = response.status == 206
        self.is_folder = urlsplit(url).path.endswith("/")
        return url

    def _send(self, method: str, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        if unknown := set(self.options) - {"headers", *OWN_OPTIONS}:
            raise Refused(f"storage_options for HTTP are headers, timeout and retries, not {sorted(unknown)}")
        own = {name: str(value) for name, value in self.options.get("headers", {}).items()}
        if any(re.search(r"[\r\n]", value) for value in own.values()):
            raise Refused("a header in storage_options holds a line end")  # http.client would print the value
        if login := credentials(self.url):
            own["Authorization"] = _basic(login)
        address = quote(without_user(url), safe="%/:=&?~#+!$,;'@()*[]")
        scheme, host = urlsplit(address)[:2]
        if (scheme, host) != urlsplit(without_user(self.url))[:2]:  # no other host sees the user's headers
            own = {name: value for name, value in own.items() if name.lower() == "user-agent"}
        sent = urllib3.HTTPHeaderDict({"User-Agent": "flash-data"})
        sent.update({**own, **headers})
        pools = _pools(os.getpid(), _proxy_for(scheme, host), tls_context() if scheme == "https" else None)
        _sending.request = self
        try:
            self._response = pools.urlopen(
                method,
                address,
                headers=sent,
                timeout=self.options.get("timeout", TIMEOUT),
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
                release_conn=False,
            )
        finally:
            _sending.request = None
        return self._response

    def _failed(self, status: int, headers: Mapping[str, str]) -> None:
        size = re.fullmatch(r"bytes \*/(\d+)", headers.get("Content-Range", ""))
        if status == 416 and size:  # the range starts at or past the end
            self.start = int(size[1])
            self.info = FileInfo(self.start)
            return
        cause = f"the server answered {status} {http.client.responses.get(status, '')}".rstrip()
        raise Busy(cause, status, headers) if status in PASSING_STATUSES else Refused(cause, status)


@functools.cache
def tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _basic(login: tuple[str, str]) -> str:
    return urllib3.make_headers(basic_auth=":".join(login).encode().decode("latin-1"))["authorization"]


def _proxy_for(scheme: str, host: str) -> str | None:
    """As the environment's `http_proxy`, `https_proxy` and `no_proxy` say."""
    if f"{scheme}_proxy" not in os.environ and f"{scheme.upper()}_PROXY" not in os.environ:
        return None  # asking urllib costs as much as a request
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)


class _Watched:
    """A connection that tells its request which socket to shut, if another thread must end a wait."""

    sock: Any

    def getresponse(self) -> Any:
        _sending.request.watch(self.sock)
        return super().getresponse()  # type: ignore[misc]


def _without_queries(record: logging.LogRecord) -> bool:
    """urllib3 logs each request's target, whose query may be a signature."""
    if getattr(_sending, "request", None) is not None:
        record.msg, record.args = re.sub(r"\?\S+", "", record.getMessage()), ()
    return True


logging.getLogger("urllib3.connectionpool").addFilter(_without_queries)
logging.getLogger("urllib3.connection").addFilter(_without_queries)


class _HttpPool(urllib3.HTTPConnectionPool):
    class ConnectionCls(_Watched, urllib3.connection.HTTPConnection):  # type: ignore[misc]
        pass


class _HttpsPool(urllib3.HTTPSConnectionPool):
    class ConnectionCls(_Watched, urllib3.connection.HTTPSConnection):  # type: ignore[misc]
        pass


@functools.cache
def _pools(process: int, proxy: str | None, tls: ssl.SSLContext | None) -> urllib3.PoolManager:
    """A forked process must not use its parent's connections."""
    settings: dict[str, Any] = {"num_pools": _HOSTS, "maxsize": _IDLE_CONNECTIONS}
    if tls is not None:
        settings["ssl_context"] = tls
    if proxy is None:
        pools = urllib3.PoolManager(**settings)
    else:
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = credentials(proxy)
        headers = login and {"Proxy-Authorization": _basic(login)}
        pools = urllib3.ProxyManager(without_user(proxy), proxy_headers=headers, **settings)
    pools.pool_classes_by_scheme = {"http": _HttpPool, "https": _HttpsPool}
    return pools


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
        uncached = {"skip_instance_cache": True, "use_listings_cache": False}
        client = require("s3fs", "s3").S3FileSystem(**uncached | settings)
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
    """A lock, and a list that holds the chain once it has been opened under that lock."""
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
            if isinstance(self._file, io.BytesIO):  # memory:// gives all its readers the same object
                self._file = io.BytesIO(self._file.getvalue())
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
        extra = self._system.req_kw | range_header(start, end)
        if version:
            extra["VersionId"] = version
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
        self.info = FileInfo(size, answer.get("ETag"))
        self.seeks = "ContentRange" in answer

    def read(self, most: int) -> bytes:
        from fsspec.asyn import sync

        return b"" if self._body is None else sync(self._system.loop, self._body.read, most)

    def interrupt(self) -> None:
        self.close()

    def close(self) -> None:
        if self._body is not None:
            self._system.loop.call_soon_threadsafe(self._body.close)
