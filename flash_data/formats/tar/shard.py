"""One shard, wherever it is: opened, unpacked, parsed, and found again from a cursor."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flash_data.errors import DataError
from flash_data.formats import remote
from flash_data.formats.pipe import SILENCE_SECONDS, Pipe
from flash_data.formats.shard_cache import ShardCache
from flash_data.formats.tar import headers
from flash_data.formats.tar.adjacency import whole_samples
from flash_data.formats.tar.blocks import Blocks
from flash_data.formats.tar.compression import Decompressed, Rejoined, compression_of
from flash_data.formats.tar.names import Dots
from flash_data.formats.tar.samples import Parser, Record, skip_to
from flash_data.formats.transfer import Download, ReadAhead
from flash_data.formats.transports import Options
from flash_data.formats.urls import is_local, is_pipe, redact


@dataclass(frozen=True)
class Settings:
    """`run_pipes` may only be set for URLs that the user wrote."""

    dots: Dots = "auto"
    options: Options = field(default=None, repr=False)
    cache: ShardCache | None = None
    run_pipes: bool = False


class Cursor(NamedTuple):
    """`offset` counts uncompressed bytes; `plain` says that it is an offset in the file itself."""

    offset: int = 0
    samples: int = 0
    plain: bool = False


def looks_like_tar(head: bytes) -> bool:
    """From a file's first bytes: a tar archive, or something compressed that may be one."""
    kind = compression_of(head)
    if kind == "gzip":
        with contextlib.suppress(DataError):
            head, kind = Blocks(Decompressed(io.BytesIO(head), kind)).peek(2 * headers.BLOCK), None
    return kind is not None or headers.is_header(head[: headers.BLOCK]) or head.startswith(2 * headers.ZEROS)


class ShardReader:
    """Gives (records, sizes, cursor of the first record). A download or command starts at once.

    Close it. `interrupt`, from another thread, ends a read that is waiting with `transfer.Interrupted`.
    """

    def __init__(
        self, url: str, settings: Settings, cursor: Cursor | None = None, *, keep_data: bool = True
    ) -> None:
        self._url, self._settings, self._keep_data = url, settings, keep_data
        self._cursor = cursor or Cursor()
        self._name = redact(url)
        self._start = self._cursor.offset if self._cursor.plain and not is_pipe(url) else 0
        self._stream: Any = None if is_local(url) else self._open_remote()

    def __iter__(self) -> Generator[tuple[list[Record], list[int], Cursor | None], None, None]:
        try:
            with remote.local_errors(self._name):
                yield from self._read()
        except DataError as error:
            error.file = self._name
            raise
        finally:
            self.close()

    def interrupt(self) -> None:
        if isinstance(self._stream, ReadAhead | Pipe):
            self._stream.interrupt()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _open_remote(self) -> Any:
        url, options = self._url, self._settings.options
        if is_pipe(url):
            if not self._settings.run_pipes:
                raise DataError("a pipe: command is only run when the user gives it", file=self._name)
            return Pipe(url, (options or {}).get("timeout", SILENCE_SECONDS))
        download = Download(url, options, self._start)
        return ReadAhead(self._settings.cache.around(download) if self._settings.cache else download)

    def _read(self) -> Iterator[tuple[list[Record], list[int], Cursor | None]]:
        file_size = None
        if self._stream is None:
            self._stream = remote.open_stream(self._url, self._start)
            found = os.fstat(self._stream.fileno())
            file_size = found.st_size if stat.S_ISREG(found.st_mode) else None
        head = b"" if self._start else self._head()
        kind = compression_of(head)
        if kind is None and file_size is not None:
            self._stream.seek(self._start)
            blocks, path = Blocks(self._stream, self._start, file_size), remote.local_path(self._url)
        else:
            stream = Rejoined(head, self._stream)
            blocks, path = Blocks(Decompressed(stream, kind) if kind else stream, self._start), None
        for _ in skip_to(blocks, self._cursor.offset):
            yield [], [], None
        count, dots = self._cursor.samples, self._settings.dots
        for run in whole_samples(Parser(blocks, self._name, dots, keep_data=self._keep_data), path, dots):
            cursor = Cursor(run.offset, count, kind is None) if run.records else None
            count += len(run.records)
            yield run.records, run.sizes, cursor

    def _head(self) -> bytes:
        head = b""
        while len(head) < headers.BLOCK and (piece := self._stream.read(headers.BLOCK - len(head))):
            head += piece
        return head


def count_samples(url: str, settings: Settings) -> int:
    return sum(len(records) for records, _, _ in ShardReader(url, settings, keep_data=False))
