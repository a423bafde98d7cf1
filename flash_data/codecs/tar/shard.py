"""One shard, wherever it is: opened, unpacked, parsed, and found again from a cursor."""

from __future__ import annotations

import contextlib
import copy
import io
import os
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flash_data.codecs.tar import headers
from flash_data.codecs.tar.headers import Blocks, CutShort, tar_compression
from flash_data.codecs.tar.parts import ShardFile, ShardWatch, checked_survey, held_back
from flash_data.codecs.tar.samples import Dots, Kind, Parser, Record
from flash_data.errors import DataError, Unskippable
from flash_data.io import remote
from flash_data.io.compression import Decompressed, Rejoined
from flash_data.io.local import LocalFile, local_errors
from flash_data.io.shard_cache import ShardCache
from flash_data.io.streams import Pipe, start_transfer
from flash_data.io.transfer import ReadAhead
from flash_data.io.transports import FileInfo, Options
from flash_data.io.urls import is_local, is_pipe, local_path, redact

_SMALLEST_BUFFER = 16 << 10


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
        kinds: Those of the shard's first samples, if it is cut.
    """

    span: tuple[int, int | None] = (0, None)
    info: FileInfo | None = None
    buffer_bytes: int = 64 << 20
    in_steps: bool = False
    kinds: Collection[Kind] = ()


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
        self._url = local_path(url) if is_local(url) else url
        self._settings, self._keep_data = settings, keep_data
        self._reading = reading = reading or Reading()
        self._cursor = cursor or TarCursor(reading.span[0], 0, reading.span[0] > 0)
        self._name = redact(url)
        self._buffer_bytes = max(_SMALLEST_BUFFER, reading.buffer_bytes // 2)
        self._start = self._cursor.offset if self._cursor.plain and not is_pipe(url) else 0
        self._stream: Any = None
        if not is_local(url):
            self._stream = start_transfer(
                url,
                settings.options,
                self._start,
                reading.span[1],
                info=reading.info,
                buffer_bytes=reading.buffer_bytes,
                in_steps=reading.in_steps,
                cache=settings.cache,
                run_pipes=settings.run_pipes,
            )

    def __iter__(self) -> Generator[tuple[list[Record], list[int], TarCursor | None], None, None]:
        try:
            with local_errors(self._name):
                yield from self._read()
        except DataError as error:
            error.file = self._name
            raise
        except MemoryError:
            raise DataError(
                "a sample is larger than the memory that is left",
                file=self._name,
                fix="cut it into several samples, or raise the limit on memory",
            ) from None
        finally:
            self.close()

    def interrupt(self) -> None:
        if isinstance(self._stream, ReadAhead | Pipe):
            self._stream.interrupt()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _read(self) -> Iterator[tuple[list[Record], list[int], TarCursor | None]]:
        reading, cursor = self._reading, self._cursor
        end, is_part = reading.span[1], reading.span != (0, None)
        blocks, file, is_plain = self._open_blocks()
        watch = None
        if file is not None or (is_plain and not is_local(self._url) and not is_pipe(self._url)):
            watch = ShardWatch(self._url, self._shard_file, blocks, reading.kinds if is_part else ())
        dots, keep_data = self._settings.dots, self._keep_data
        parser = Parser(blocks, self._name, dots, keep_data=keep_data, file=file, end=end, watch=watch)
        # What cannot seek is parsed from its start, so that it has the same faults as without the stop.
        count = cursor.samples if blocks.offset == cursor.offset else 0
        try:
            for run in parser if file or is_part else held_back(parser, reading.buffer_bytes):
                given, count = max(0, cursor.samples - count), count + len(run.records)
                here = cursor if given else TarCursor(run.offset, count - len(run.records), is_plain)
                yield run.records[given:], run.sizes[given:], here if len(run.records) > given else None
        except CutShort as error:
            if end is None:
                raise
            raise self._crossing(end, error) from None
        if count < cursor.samples:
            raise headers.cut_short(blocks, "before the saved position")

    def _open_blocks(self) -> tuple[Blocks, LocalFile | None, bool]:
        """The unpacked bytes, the file if they are those of a local one, and whether they were stored so."""
        (start, end), info = self._reading.span, self._reading.info
        if self._stream is None and (info is not None or os.path.isfile(self._url)):
            self._stream = LocalFile(self._url, self._start, info)
        elif self._stream is None:  # a named pipe, or nothing at all
            self._stream = remote.open_stream(self._url, self._start)
        head = b"" if self._start or start or end is not None else self._head()
        kind, stream = tar_compression(head), self._stream
        file = stream if kind is None and isinstance(stream, LocalFile) else None
        if file is not None:
            file.seek(self._start)
        elif head:
            stream = Rejoined(head, stream)
        if kind is not None:
            stream = Decompressed(stream, kind, self._buffer_bytes // 2)
        elif end is not None:
            stream = _Ended(stream, self._start, end)
        size = None
        if file is not None:
            size = file.info.size if end is None else end + _Ended.MARKER
        return Blocks(stream, self._start, size, buffer_bytes=self._buffer_bytes), file, kind is None

    def _shard_file(self) -> ShardFile:
        settings = self._settings
        info = self._stream.info if isinstance(self._stream, LocalFile) else self._reading.info
        info = info or remote.stat(self._url, options=settings.options)
        return ShardFile(self._url, info, settings.dots, settings.options, settings.cache)

    def _crossing(self, end: int, error: DataError) -> DataError:
        """Why a member reaches past the end of its part."""
        found = checked_survey(self._shard_file())
        if found.fault is not None and found.sound_to < end:
            return copy.copy(found.fault)
        return Unskippable(
            f"the member that holds byte {end} is itself an archive of samples like the shard's own, and "
            "shuffling took those for the shard's",
            sample=error.sample,
            fix="compress the archives inside the shard, or the shard as a whole",
        )

    def _head(self) -> bytes:
        head = b""
        while len(head) < headers.BLOCK and (piece := self._stream.read(headers.BLOCK - len(head))):
            head += piece
        return head


def count_samples(url: str, settings: Settings) -> int:
    return sum(len(records) for records, _, _ in ShardReader(url, settings, keep_data=False))


class _Ended(io.RawIOBase):
    """A stream that stands at `position`, with an end marker in place of whatever follows `end`."""

    MARKER = 2 * headers.BLOCK

    def __init__(self, stream: Any, position: int, end: int) -> None:
        self._stream, self._position, self._end = stream, position, end

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = self._stream.seek(offset)
        return offset

    def readinto(self, buffer: Any) -> int:
        wanted = max(0, min(len(buffer), self._end - self._position))
        count = self._stream.readinto(buffer[:wanted]) if wanted else 0
        if count == wanted and self._position + count >= self._end:
            zeros = max(0, min(len(buffer) - count, self._end + self.MARKER - self._position - count))
            buffer[count : count + zeros] = bytes(zeros)
            count += zeros
        self._position += count
        return count

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(max(0, min(size, self._end - self._position)))
        self._position += len(data)
        return data
