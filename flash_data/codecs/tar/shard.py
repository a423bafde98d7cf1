"""One shard, wherever it is: opened, unpacked, parsed, and found again from a cursor."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flash_data.codecs.tar import headers
from flash_data.codecs.tar.adjacency import whole_samples
from flash_data.codecs.tar.blocks import Blocks
from flash_data.codecs.tar.headers import CutShort, tar_compression
from flash_data.codecs.tar.names import Dots
from flash_data.codecs.tar.parts import Ended
from flash_data.codecs.tar.samples import Parser, Record, skip_to
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.compression import Decompressed, Rejoined
from flash_data.io.local import LocalFile
from flash_data.io.pipe import Pipe
from flash_data.io.shard_cache import ShardCache
from flash_data.io.streams import start_transfer
from flash_data.io.transfer import ReadAhead
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_local, is_pipe, redact

_SMALLEST_BUFFER = 16 << 10
_LEAST_HELD = 128 << 10


@dataclass(frozen=True)
class Settings:
    """`run_pipes` may only be set for URLs that the user wrote."""

    dots: Dots = "auto"
    options: Options = field(default=None, repr=False)
    cache: ShardCache | None = None
    run_pipes: bool = False


class TarCursor(NamedTuple):
    """`offset` counts uncompressed bytes; `plain` says that it is an offset in the file itself."""

    offset: int = 0
    samples: int = 0
    plain: bool = False


def looks_like_tar(head: bytes) -> bool:
    """From a file's first bytes: a tar archive, or something compressed that may be one."""
    kind = tar_compression(head)
    if kind == "gzip":
        with contextlib.suppress(DataError):
            head, kind = Blocks(Decompressed(io.BytesIO(head), kind)).peek(2 * headers.BLOCK), None
    return kind is not None or headers.is_header(head[: headers.BLOCK]) or head.startswith(2 * headers.ZEROS)


class Reading(NamedTuple):
    """Which part of a shard to read, and with how much memory.

    Attributes:
        span: Where the part starts and ends, in a shard that is not compressed.
        info: The state that the file must be in, where an earlier look has found one.
        in_steps: Hold no connection between reads, because very many shards are being read at once.
    """

    span: tuple[int, int | None] = (0, None)
    info: FileInfo | None = None
    buffer_bytes: int = 64 << 20
    in_steps: bool = False


class ShardReader:
    """Gives (records, sizes, cursor of the first record). A download or command starts at once.

    Close it. `interrupt`, from another thread, ends a read that is waiting with `transfer.Interrupted`.
    """

    def __init__(
        self,
        url: str,
        settings: Settings,
        cursor: TarCursor | None = None,
        reading: Reading | None = None,
        *,
        keep_data: bool = True,
    ) -> None:
        self._url = remote.local_path(url) if is_local(url) else url
        self._settings, self._keep_data = settings, keep_data
        self._reading = reading = reading or Reading()
        self._cursor = cursor or TarCursor(reading.span[0], 0, reading.span[0] > 0)
        self._name = redact(url)
        self._buffer_bytes = max(_SMALLEST_BUFFER, reading.buffer_bytes // 2)
        self._start = self._cursor.offset if self._cursor.plain and not is_pipe(url) else 0
        self._stream: Any = None if is_local(url) else self._open_remote()

    def __iter__(self) -> Generator[tuple[list[Record], list[int], TarCursor | None], None, None]:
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
        settings, reading = self._settings, self._reading
        return start_transfer(
            self._url,
            settings.options,
            self._start,
            reading.span[1],
            info=reading.info,
            buffer_bytes=reading.buffer_bytes,
            in_steps=reading.in_steps,
            cache=settings.cache,
            run_pipes=settings.run_pipes,
        )

    def _read(self) -> Iterator[tuple[list[Record], list[int], TarCursor | None]]:
        (start, end), info, held_bytes, _ = self._reading
        if self._stream is None and (info is not None or os.path.isfile(self._url)):
            self._stream = LocalFile(self._url, self._start, info)
        elif self._stream is None:  # a named pipe, or nothing at all
            self._stream = remote.open_stream(self._url, self._start)
        is_part = start > 0 or end is not None
        head = b"" if self._start or is_part else self._head()
        kind, stream = tar_compression(head), self._stream
        file = stream if kind is None and isinstance(stream, LocalFile) else None
        if file is not None:
            file.seek(self._start)
        elif head:
            stream = Rejoined(head, stream)
        if kind is not None:
            stream = Decompressed(stream, kind, self._buffer_bytes // 2)
        elif end is not None:
            stream = Ended(stream, self._start, end)
        size = None if file is None else file.info.size if end is None else end + Ended.MARKER
        blocks = Blocks(stream, self._start, size, buffer_bytes=self._buffer_bytes)
        for _ in skip_to(blocks, self._cursor.offset):
            yield [], [], None
        count, dots = self._cursor.samples, self._settings.dots
        parser = Parser(blocks, self._name, dots, keep_data=self._keep_data, file=file, end=end)
        try:
            for run in whole_samples(parser, file, dots, max(_LEAST_HELD, held_bytes), is_part):
                cursor = TarCursor(run.offset, count, kind is None) if run.records else None
                count += len(run.records)
                yield run.records, run.sizes, cursor
        except CutShort as error:
            if end is None:
                raise
            raise DataError(
                f"a member that holds byte {end} is damaged, or is itself an archive of samples like the "
                "shard's own, which are then read as if they were",
                sample=error.sample,
                fix="write the shard again, with any archive inside it compressed",
            ) from None

    def _head(self) -> bytes:
        head = b""
        while len(head) < headers.BLOCK and (piece := self._stream.read(headers.BLOCK - len(head))):
            head += piece
        return head


def count_samples(url: str, settings: Settings) -> int:
    return sum(len(records) for records, _, _ in ShardReader(url, settings, keep_data=False))
