"""The samples of a tar stream. This is the whole parser; the C extension only speeds up ordinary stretches.

A record is the flat tuple (shard's name, key, fields, data of the first field, data of the second, ...).
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from flash_data.codecs.tar import headers
from flash_data.codecs.tar.blocks import Blocks
from flash_data.codecs.tar.names import DOTS_FIX, Dots, Grouping, KeyWatch, decoded, split_name
from flash_data.errors import DataError
from flash_data.io.local import LocalFile

native_scan: Callable[..., int] | None
try:
    from flash_data.codecs import _tar

    native_scan = _tar.scan
except ImportError:
    native_scan = None

MAX_SAMPLE_BYTES = 2_000_000_000
MAX_MEMBERS = 65_536

Record = tuple[Any, ...]


class RecordRun(NamedTuple):
    """Consecutive records. Reading from `offset` in the uncompressed shard gives the first of them again."""

    records: list[Record]
    sizes: list[int]
    offset: int


class _Member(NamedTuple):
    key: bytes
    field: bytes
    entry: headers.TarEntry


class Parser:
    """Iterate it once. With `keep_data=False` records end after their fields, and data is skipped.

    Args:
        file: What `blocks` reads, if the C extension may read that by itself.
        end: Where the part of that file ends which `blocks` gives.

    Attributes:
        sound_to: Where the samples end that have been read whole.
    """

    def __init__(
        self,
        blocks: Blocks,
        name: str,
        dots: Dots = "auto",
        *,
        keep_data: bool = True,
        file: LocalFile | None = None,
        end: int | None = None,
        watch: KeyWatch | None = None,
    ) -> None:
        self.grouping, self.sound_to = Grouping(dots, watch), blocks.offset
        self._blocks, self._name = blocks, name
        self._last_dot, self._keep_data = dots == "key", keep_data
        self._key: bytes | None = None
        self._was_ordinary, self._end, self._file = True, end if file else None, None
        if file is not None and os.name == "posix":
            size, modified = file.info.size or 0, int(file.info.version or 0)
            self._file = os.fsencode(file.path), size, modified, size if end is None else end, end is not None

    def __iter__(self) -> Iterator[RecordRun]:
        more = True
        while more:
            run = RecordRun([], [], self._blocks.offset)
            try:
                while more and not self._is_full(run):
                    more = self._step(run)
                    self.sound_to = self._blocks.offset
            except DataError as error:
                if run.records:
                    yield run
                error.file = self._name
                if error.sample is None and self._key is not None:
                    error.sample = decoded(self._key)
                raise
            self.grouping.forget_some()
            self._blocks.rest()
            yield run

    def _is_full(self, run: RecordRun) -> bool:
        return self._blocks.offset - run.offset >= self._blocks.capacity // 2

    def _step(self, run: RecordRun) -> bool:
        """Add what the C extension can take from the buffer, or else one sample. False at the end."""
        blocks, grouping = self._blocks, self.grouping
        if native_scan is not None and self._scan(native_scan, run):
            return blocks.offset != self._end
        member = self._next_member()
        if member is None:
            grouping.seen.clear()  # archives that were joined may use the same keys
            return self._skip_zeros()
        self._key = key = member.key
        spelt, data, size = [], [], len(key)
        while member is not None and member.key == key:
            spelt.append(member.field)
            size += member.entry.size
            if size > MAX_SAMPLE_BYTES or len(spelt) > MAX_MEMBERS:
                raise DataError(
                    f"the sample is over {MAX_SAMPLE_BYTES // 10**9} GB or {MAX_MEMBERS:,} members",
                    fix=DOTS_FIX if b"." in member.field else "cut it into several samples",
                )
            data.append(self._use(member.entry, self._keep_data))
            member = self._next_member()
        name = decoded(key)
        fields = grouping.fields(name, spelt, member.field if member else None)
        run.records.append((self._name, name, fields, *(data if self._keep_data else ())))
        run.sizes.append(size)
        self._key = None
        return True

    def _scan(self, scan: Callable[..., int], run: RecordRun) -> bool:
        blocks, grouping = self._blocks, self.grouping
        # After a miss it looks at one sample only, or each of many misses would cost a whole buffer's work.
        goal = run.offset + blocks.capacity // 2 - blocks.offset if self._was_ordinary else 1
        source = blocks.held() if self._file is None else (*self._file, blocks.offset)
        state = grouping.layouts, grouping.seen, run.records, run.sizes
        used = scan(source, goal, self._name, self._last_dot, self._keep_data, *state)
        if used:
            blocks.leave_behind(used)
        self._was_ordinary = used > 0
        return self._was_ordinary

    def _next_member(self) -> _Member | None:
        """Pass over whatever is not data. None at an end marker."""
        while entry := headers.peek_entry(self._blocks):
            parts = None if entry.kind == headers.OTHER else split_name(entry.name, self._last_dot)
            if parts is None:
                self._use(entry, keep=False)
            elif entry.kind == headers.LINK:
                raise DataError(
                    "a member is a link, and holds no data",
                    sample=headers.shown(entry.name),
                    fix="write the shard with tar --dereference --hard-dereference",
                )
            else:
                return _Member(*parts, entry)
        return None

    def _use(self, entry: headers.TarEntry, keep: bool) -> bytes:
        blocks = self._blocks
        blocks.advance(entry.headers)
        data = blocks.take(entry.size) if keep else b""
        rest = headers.padded(entry.size) - len(data)
        if blocks.skip(rest) < rest:
            raise headers.cut_short(blocks, f"inside {headers.shown(entry.name)!r}")
        return data

    def _skip_zeros(self) -> bool:
        """Pass an end marker and its padding. True if another archive follows."""
        blocks = self._blocks
        while blocks.peek(headers.BLOCK).strip(b"\0") == b"":
            held = bytes(blocks.held()[: 64 << 10])
            if len(held) < headers.BLOCK:
                return False
            blocks.advance((len(held) - len(held.lstrip(b"\0"))) // headers.BLOCK * headers.BLOCK)
        return True
