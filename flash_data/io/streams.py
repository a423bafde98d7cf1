"""A file's bytes in sequence, from any storage or a `pipe:` command, for any format."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import select
import signal
import subprocess
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.compression import INPUT_BYTES, compression_of, unpacking
from flash_data.io.local import LocalFile, Seekable
from flash_data.io.shard_cache import ShardCache
from flash_data.io.transfer import Download, Interrupted, ReadAhead
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_local, is_pipe, redact

_SMALLEST_STEP = 128 << 10
_HEAD_BYTES = 16
_FAR = 1 << 20  # a new request is quicker than reading past so much
_SMALLEST_RANGE = 16 << 10
SILENCE_SECONDS = 300.0
# Leads the command's process group, and kills it when our end of its input closes: even after a SIGKILL.
_GUARD = "read -r _; kill -s KILL 0"


def start_transfer(
    url: str,
    options: Options,
    start: int = 0,
    end: int | None = None,
    *,
    info: FileInfo | None = None,
    buffer_bytes: int,
    in_steps: bool = False,
    cache: ShardCache | None = None,
    run_pipes: bool = False,
) -> Pipe | ReadAhead:
    """Start a download, or a command, which runs from its start.

    Args:
        info: The state that the file must be in.
        in_steps: Hold no connection between reads.
        cache: Keeps a copy of what is read.
        run_pipes: May only be set for URLs that the user wrote.
    """
    if is_pipe(url):
        if not run_pipes:
            raise DataError("a pipe: command is only run when the user gives it", file=redact(url))
        return Pipe(url, (options or {}).get("timeout", SILENCE_SECONDS))
    ahead = max(_SMALLEST_STEP, buffer_bytes)
    download = Download(url, options, start, end, info, piece=ahead, step=ahead if in_steps else None)
    return ReadAhead(cache.around(download) if cache else download, ahead)


def open_sequential(url: str, offset: int, options: Options, unpack: bool) -> BinaryIO:
    """The file from `offset`, unpacked if it is compressed. `offset` and `tell` count the unpacked bytes."""
    kind = compression_of(remote.read_bytes(url, _HEAD_BYTES, options=options)) if unpack else None
    info = remote.stat(url, options=options) if offset or is_local(url) else FileInfo()
    if is_local(url) and info.size is not None:
        open_at: Callable[[int], Any] = functools.partial(LocalFile, remote.local_path(url), info=info)
    else:
        open_at = functools.partial(remote.open_stream, url, options=options)
    file = io.BufferedReader(Unpacked(url, open_at, kind, info.size), _SMALLEST_STEP)
    if offset:
        file.seek(offset - 1)
        if not file.read(1):
            file.close()
            raise DataError(f"the file ends before byte {offset}", file=redact(url), fix="restore it")
    return cast(BinaryIO, file)


class Ranges(Seekable):
    """A remote file, of which no more is asked for than will be read.

    Attributes:
        end: Where the reads will end. Past it, short ranges are fetched, each twice as long as the last.
    """

    _size: int

    def __init__(self, fetch: Callable[[int, int], ReadAhead], size: int) -> None:
        super().__init__(size)
        self._fetch, self.end = fetch, size
        self._stream: ReadAhead | None = None
        self._reached = self._stop = 0
        self._extra = _SMALLEST_RANGE

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        stream = self._stream
        if stream is None or not self._reached <= self._position < min(self._stop, self._reached + _FAR):
            stream = self._next_range()
        while gap := self._position - self._reached:
            if not (count := len(stream.read(gap) or b"")):
                return 0
            self._reached += count
        count = stream.readinto(buffer)
        self._position = self._reached = self._position + count
        return count

    def interrupt(self) -> None:
        if stream := self._stream:
            stream.interrupt()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        super().close()

    def _next_range(self) -> ReadAhead:
        if self._stream is not None:
            self._stream.close()
        stop = self.end
        if stop <= self._position:
            self._extra = 2 * self._extra if self._position == self._stop > stop else _SMALLEST_RANGE
            stop = self._position + self._extra
        self._reached, self._stop = self._position, min(stop, self._size)
        self._stream = self._fetch(self._reached, self._stop)
        return self._stream


class Unpacked(Seekable):
    """A file's unpacked bytes. Nothing is opened before the first read, and a seek takes the cheapest way.

    Args:
        open_at: Gives the stored bytes from an offset.
        kind: The compression, if any.
        size: The stored size, if known.
        unpacked_size: The most that the file may unpack to, if known.
        input_bytes: How much is read at a time to be unpacked.
        begun: The stored bytes from the start, if they are open already.
    """

    def __init__(
        self,
        url: str,
        open_at: Callable[[int], Any],
        kind: str | None,
        size: int | None,
        *,
        unpacked_size: int | None = None,
        input_bytes: int = INPUT_BYTES,
        begun: ReadAhead | None = None,
    ) -> None:
        super().__init__(None)
        self._url, self._open_at, self._kind, self._stored_size = url, open_at, kind, size
        self._unpacked_size, self._input_bytes = unpacked_size, input_bytes
        self._stream: Any = begun
        self._bytes: Any = None
        self._reached = 0

    def readinto(self, buffer: Any) -> int:
        try:
            with remote.local_errors(redact(self._url)):
                arrived = (self._bytes is not None and self._reached == self._position) or self._go()
                count = self._bytes.readinto(memoryview(buffer)) if arrived else 0
        except DataError as error:
            error.file = error.file or redact(self._url)
            raise
        self._position += count
        self._reached += count
        return count

    def interrupt(self) -> None:
        """From another thread, ends a read that is waiting with `transfer.Interrupted`."""
        if isinstance(stream := self._stream, ReadAhead):
            stream.interrupt()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        super().close()

    def _go(self) -> bool:
        """Bring the stream to the position. False if it ends before."""
        gap = self._position - self._reached
        if not self._kind and isinstance(self._stream, Seekable):
            self._reached = self._stream.seek(min(self._position, self._stored_size or 0))
        elif self._stream is None or gap < 0 or (gap > _FAR and not self._kind):
            if self._stream is not None:
                self._stream.close()
            self._reached = 0 if self._kind else min(self._position, self._stored_size or self._position)
            self._stream, self._bytes = self._open_at(self._reached), None
        if self._bytes is None:
            self._bytes = unpacking(self._stream, self._kind, self._input_bytes, self._unpacked_size)
        while gap := self._position - self._reached:
            count = self._bytes.readinto(memoryview(bytearray(min(gap, _SMALLEST_STEP))))
            if not count:
                return False
            self._reached += count
        return True


class Pipe(io.RawIOBase):
    """Runs a shell command. Neither it nor its children outlive this object, or this process."""

    def __init__(self, url: str, timeout: float = SILENCE_SECONDS) -> None:
        self._name, self._timeout = redact(url), timeout
        self._process = os.getpid()
        self._interrupted = False
        self._children: list[subprocess.Popen[bytes]] = []
        if not hasattr(os, "killpg"):
            raise NotImplementedError(
                "A pipe: command needs a POSIX shell. On Windows, give a path or a URL."
            )
        import fcntl

        guard = subprocess.Popen(_GUARD, shell=True, stdin=subprocess.PIPE, process_group=0)
        self._children.append(guard)
        self._command = subprocess.Popen(
            url.removeprefix("pipe:"),
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=guard.pid,
        )
        self._children.append(self._command)
        self._output = cast(io.FileIO, self._command.stdout)
        with contextlib.suppress(OSError, AttributeError):  # Linux can let the command run further ahead
            fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._ready = select.poll()
        self._ready.register(self._output, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        status = None
        if self._ready.poll(self._timeout * 1000):
            if count := self._output.readinto(buffer):
                return count
            with contextlib.suppress(subprocess.TimeoutExpired):  # its message would quote the command
                status = self._command.wait(self._timeout)
        if self._interrupted:
            raise Interrupted
        if status is None:
            raise DataError(
                f"the command neither wrote nor ended for {self._timeout:g} s",
                file=self._name,
                fix='check the command, or raise "timeout" in storage_options',
            )
        if status:
            raise DataError(
                f"the command ended with exit status {status}",
                file=self._name,
                fix="see its own messages on standard error, or run it by hand",
            )
        return 0

    def interrupt(self) -> None:
        self._interrupted = True
        if os.getpid() == self._process and self._children and self._children[0].returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._children[0].pid, signal.SIGKILL)

    def close(self) -> None:
        if not self.closed and os.getpid() == self._process:
            self.interrupt()
            for child in self._children:
                with child:  # closes its pipes and waits
                    child.kill()
        super().close()
