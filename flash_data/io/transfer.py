"""Transfers that outlast faults: bounded retries that go on at the offset, read-ahead, random access."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import random
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from flash_data.errors import DataError, Throttled
from flash_data.io.transports import (
    FileInfo,
    Options,
    Refused,
    Request,
    as_refusal,
    asked_wait,
    request_for,
)
from flash_data.io.urls import redact, scrub

T = TypeVar("T")

RETRIES = 10
FIRST_WAIT = 0.05
LONGEST_WAIT = 8.0
READ_AHEAD_BYTES = 4 << 20
_GATHER_SECONDS = 0.02
RATE_LIMIT_SECONDS = 540.0  # longer than the usual windows, and shorter than the loader's timeout
_SHORTEST_COUNTED_WAIT = 5.0
_PIECE = 4 << 20
_FIXES = {
    401: "check the credentials, in the URL or in storage_options",
    403: "check the credentials and, for a signed URL, that it has not expired",
    404: "check the address and, in a brace pattern, the range and its number of digits",
}
_log = logging.getLogger("flash_data")
_jitter = random.SystemRandom()  # the global generator belongs to the user's run


class Unavailable(DataError):
    """The storage says that a file is not there, or not for us. `status` is HTTP's number for it."""

    def __init__(self, cause: str, status: int = 0, *, file: str, fix: str | None = None) -> None:
        super().__init__(cause, file=file, fix=fix)
        self.status = status


class Outage(DataError):
    """The storage has failed more often than is allowed, though it may well come back."""


class Changed(DataError):
    """A file is no longer the one whose reading was begun."""


def changed(url: str) -> Changed:
    fix = "write new data under new names, or start again once it is in place"
    return Changed("the file changed while it was being read", file=redact(url), fix=fix)


class Interrupted(Exception):
    """Another thread has asked this read to stop."""


def retried(attempt: Callable[[], T], url: str, options: Options, stop: threading.Event | None = None) -> T:
    """Allows so many failures in a row, with growing waits between them. A rate limit is waited out.

    urllib3's Retry would not see fsspec's failures or a body that breaks off, and `stop` could not wake it.
    """
    options = options or {}
    stop = stop or threading.Event()
    allowed = int(options.get("retries", RETRIES))
    failures, seconds_limited = 0, 0.0
    while not stop.is_set():
        try:
            return attempt()
        except (DataError, ImportError, MemoryError):
            raise
        except Exception as caught:
            error = caught  # dealt with outside the handler: it may quote a secret, and must not be chained
        if stop.is_set():
            break
        name = redact(url)
        if refusal := as_refusal(error):
            cause = scrub(str(refusal), url, options)
            raise Unavailable(cause, refusal.status, file=name, fix=_FIXES.get(refusal.status))
        cause = scrub(f"{type(error).__name__}: {error}", url, options)
        wait = min(FIRST_WAIT * 2 ** min(failures, 20), LONGEST_WAIT) * _jitter.uniform(0.7, 1)
        failures += 1
        used_up = failures > allowed
        if (asked := asked_wait(error)) is not None:
            wait = max(wait, asked)
            seconds_limited += max(wait, _SHORTEST_COUNTED_WAIT) if used_up else wait
            if seconds_limited > RATE_LIMIT_SECONDS or (used_up and "retries" in options):
                raise Throttled(
                    f"gave up after {failures} tries in a row, at a rate limit: {cause}",
                    file=name,
                    fix="log in or raise your quota, or keep local copies, as with shard_cache=",
                )
        elif used_up:
            raise Outage(
                f"gave up after {failures} tries in a row; the last ended with {cause}",
                file=name,
                fix='check the server, or raise "retries" or "timeout" in storage_options',
            )
        level = logging.INFO if failures < 3 and wait < LONGEST_WAIT else logging.WARNING
        _log.log(level, "%s: %s. Retry %d in %.1f s.", name, cause, failures, wait)
        stop.wait(wait)
    raise Interrupted


class Download:
    """A range of a remote file, piece by piece. It reconnects where it stopped.

    Args:
        piece: The most bytes that a read gives. For fsspec's file systems, each read is a request.
        step: Make a request for each so many bytes, and so hold no connection between reads.

    Attributes:
        seeks: The storage has answered a range with that range.
    """

    def __init__(
        self,
        url: str,
        options: Options,
        start: int = 0,
        end: int | None = None,
        info: FileInfo | None = None,
        *,
        piece: int = _PIECE,
        step: int | None = None,
    ) -> None:
        self.url, self.options = url, options
        self.position, self.end = start, end
        self.info = info
        self.piece = min(piece, _PIECE)
        self.step = step
        self.seeks = False
        self._stop = threading.Event()
        self._request: Request | None = None
        self._unwanted = 0  # bytes before the position, which a server that ignores ranges sends first

    def read(self) -> bytes:
        """The next piece; empty at the end."""
        attempt = self._attempt if self.step is None else self._whole_step
        piece = retried(attempt, self.url, self.options, self._stop)
        if self._stop.is_set():  # a shut socket can look like the end of the file
            raise Interrupted
        self.position += len(piece)
        return piece

    def describe(self) -> Request:
        """A finished request, whose `info` and `is_folder` are the file's present state."""

        def attempt() -> Request:
            self._request = request = request_for(self.url, self.options)
            try:
                request.info = request.stat()
            finally:
                self.disconnect()
            return request

        return retried(attempt, self.url, self.options, self._stop)

    def read_all(self) -> bytes:
        with contextlib.closing(self):
            return b"".join(iter(self.read, b""))

    def interrupt(self) -> None:
        self._stop.set()
        if request := self._request:
            request.interrupt()

    def close(self) -> None:
        self.disconnect()

    def disconnect(self) -> None:
        """The next read connects again."""
        request, self._request = self._request, None
        if request is not None:
            with contextlib.suppress(Exception):
                request.close()

    def _whole_step(self) -> bytes:
        assert self.step is not None
        start, end = self.position, self.end
        pieces = []
        self.end = start + self.step if end is None else min(end, start + self.step)
        try:
            while piece := self._attempt():
                pieces.append(piece)
                self.position += len(piece)
        finally:
            self.position, self.end = start, end
        if self.seeks:
            self.disconnect()
        else:  # the answer is the whole file, and each new request would download all that lies before it
            self.step = None
        return b"".join(pieces)

    def _attempt(self) -> bytes:
        if self.position == self.end or (self.info and self.position == self.info.size):
            return b""
        try:
            request = self._request or self._connect()
            while self._unwanted and (piece := request.read(min(self._unwanted, self.piece))):
                self._unwanted -= len(piece)
            left = self.piece if self.end is None else self.end - self.position
            piece = request.read(min(self.piece, left))
            if not piece and self.position < (request.info.size or 0):
                raise ConnectionError("the connection closed early")
        except Exception:
            self.disconnect()
            raise
        return piece

    def _connect(self) -> Request:
        self._request = request = request_for(self.url, self.options)
        if self._stop.is_set():
            raise Interrupted
        end = self.end
        if end is None and self.position and self.info:  # some servers ignore a range that has no end
            end = self.info.size
        request.get(self.position, end)
        if request.start > self.position:
            raise Refused("the server sent another range than was asked for")
        self._unwanted = self.position - request.start
        self.info = self.info or request.info
        self.seeks = request.seeks
        for expected, found in zip(self.info, request.info, strict=True):
            if expected != found and None not in (expected, found):
                raise changed(self.url)
        return request


class ReadAhead(io.RawIOBase):
    """Reads a download on a thread of its own, from the moment it is made, a bounded way ahead."""

    def __init__(self, download: Download, most_bytes: int = READ_AHEAD_BYTES) -> None:
        self._download = download
        self._most = min(most_bytes, READ_AHEAD_BYTES)
        self._pieces: deque[memoryview] = deque()
        self._held = 0
        self._wanted = self._most // 2  # so many bytes wake the reader
        self._ended = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._fill, name="flash_data-download", daemon=True)
        self._thread.start()

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> tuple[bytes, FileInfo | None]:
        """The first bytes, which stay to be read, and the state of their file if the download has told it."""
        with self._changed:
            self._wanted = size
            self._changed.wait_for(lambda: self._ended or self._held >= size)
            self._wanted = self._most // 2
            if not self._pieces and self._error is not None:
                raise self._error
            head = b"".join(piece[:size] for piece in self._pieces)[:size]
        return head, self._download.info

    def readinto(self, buffer: Any) -> int:
        if os.getpid() != self._process:
            raise RuntimeError("A remote stream cannot be read after a fork. Open it again in this process.")
        with self._changed:
            # Waking the reader for every packet would cost more than parsing it.
            while not self._ended and self._held < min(len(buffer), self._most // 2):
                if not self._changed.wait(_GATHER_SECONDS) and self._pieces:
                    break
            if not self._pieces and self._error is not None:
                raise self._error
            filled = 0
            while self._pieces and filled < len(buffer):
                piece = self._pieces.popleft()
                taken = min(len(piece), len(buffer) - filled)
                buffer[filled : filled + taken] = piece[:taken]
                filled += taken
                if taken < len(piece):
                    self._pieces.appendleft(piece[taken:])
            self._held -= filled
            self._changed.notify_all()
            return filled

    def interrupt(self) -> None:
        if os.getpid() == self._process:
            self._end(Interrupted())
            self._download.interrupt()

    def close(self) -> None:
        if not self.closed and os.getpid() == self._process:
            self.interrupt()
            if self._thread is not threading.current_thread():
                self._thread.join(2)  # a request that cannot be interrupted ends at its own timeout
            self._pieces.clear()
        super().close()

    def _end(self, error: BaseException | None) -> None:
        with self._changed:
            if not self._ended:
                self._ended, self._error = True, error
            self._changed.notify_all()

    def _fill(self) -> None:
        try:
            with contextlib.closing(self._download):
                while piece := self._download.read():
                    with self._changed:
                        if self._ended:
                            return
                        self._pieces.append(memoryview(piece))
                        self._held += len(piece)
                        if self._held >= self._wanted:
                            self._changed.notify_all()
                        self._changed.wait_for(lambda: self._held < self._most or self._ended)
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)
