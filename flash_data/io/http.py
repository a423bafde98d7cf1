"""HTTP requests through urllib3, which keeps connections for the next one and has no event loop to fork."""

from __future__ import annotations

import contextlib
import functools
import http.client
import logging
import os
import re
import socket
import ssl
import threading
import urllib.request
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import urllib3
from cachetools import TTLCache

from flash_data.io.transports import (
    OWN_OPTIONS,
    PASSING_STATUSES,
    TIMEOUT,
    FileInfo,
    Options,
    Refused,
    Request,
    body_place,
    range_header,
)
from flash_data.io.urls import credentials, is_http, without_user
from flash_data.support import locks

_MOST_REDIRECTS = 10
_IDLE_CONNECTIONS = 64  # for each of a few hosts
_HOSTS = 4
_PIECE = 1 << 20  # a read allocates this much, however little has come
_DRAINED_BYTES = 64 << 10
_redirects = TTLCache[str, str](maxsize=4096, ttl=60)
_remembering = locks.Lock(during_forks=True)
_sending = threading.local()


class Busy(OSError):
    """The server asks us to come back."""

    def __init__(self, cause: str, status: int, headers: Any) -> None:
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
        self.start, size = body_place(
            response.headers.get("Content-Range"), int(length) if length.isdigit() else None
        )
        self.info = FileInfo(size, response.headers.get("ETag") or response.headers.get("Last-Modified"))
        self.seeks, self.is_folder = response.status == 206, urlsplit(url).path.endswith("/")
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

    def _failed(self, status: int, headers: Any) -> None:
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
