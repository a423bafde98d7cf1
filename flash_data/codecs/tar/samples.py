"""The parser: from a stream's blocks to headers of ustar, GNU and PAX, and from members to samples.

What would give merged or half samples is refused. The C extension only speeds up ordinary stretches.
A record is the flat tuple (shard's name, key, fields, data of the first field, data of the second, ...).
"""

from __future__ import annotations

import io
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from flash_data.codecs.text import is_text
from flash_data.errors import DataError, refuse_lfs_pointer
from flash_data.io.compression import compression_of
from flash_data.io.local import Extent, LocalFile

BUFFER_BYTES = 1 << 20
_SMALLEST_READ = 16 << 10
_DIRECT_FROM = 256 << 10
_NO_BUFFER = memoryview(bytearray())
BLOCK = 512
ZEROS = bytes(BLOCK)
MAX_NAME_BYTES = 4096
MAX_HEADER_BYTES = 4 << 20
FILE, LINK, OTHER = "file", "link", "other"

_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]*)=")
_KINDS = {
    **dict.fromkeys(b"0\x007", FILE),
    **dict.fromkeys(b"12", LINK),
    **dict.fromkeys(b"3456DV", OTHER),  # devices, folders, FIFOs, GNU's folder dumps and volume labels
}
_WITHOUT_DATA = frozenset(b"123456")
_EXTENSIONS = frozenset(b"LKxX")
_NOT_TAR = {
    b"PK\x03\x04": ("a zip archive", "unpack it and write tar shards"),
    b"\x04\x22\x4d\x18": ("compressed with lz4", 'read it as "pipe:lz4 -dc FILE"'),
    b"PAR1": ("a Parquet file", "read it with fd.Table"),
    b"<": ("a web page or XML", "check the address, and whether it needs a login"),
}
_AGAIN = "copy or write the shard again"
Dots = Literal["auto", "field", "key"]
Fields = tuple[str, ...]
Kind = frozenset[str]  # a sample's fields, in any order

REMEMBERED_KEYS = 32_768
_MOST_LAYOUTS = 1024
_MOST_SHARED = 64
# Fields without dots pass the checks in any archive, so the C extension may take even a part's first sample.
_plain_layouts: dict[bytes, Fields] = {}
DOTS_FIX = (
    'if the dots belong to the keys, pass dots="key" to fd.WebDataset; '
    'if these members are fields of one sample, pass dots="field"'
)
native_scan: Callable[..., int] | None
Packed: type[Any] | None
try:
    from flash_data.codecs import _tar

    native_scan, Packed = _tar.scan, _tar.Packed
except ImportError:
    native_scan = Packed = None

MAX_SAMPLE_BYTES = 2_000_000_000
MAX_MEMBERS = 65_536

Record = tuple[Any, ...]


def column(records: list[Record], at: int) -> list[Any]:
    return list(map(itemgetter(at), records)) if native_scan is None else _tar.column(records, at)


class Blocks:
    """Reads `stream`, which stands at `offset`. `file_size` is given for a local file, where it can seek."""

    def __init__(
        self, stream: Any, offset: int = 0, file_size: int | None = None, *, buffer_bytes: int | None = None
    ) -> None:
        self.offset = offset
        self._stream, self._file_size = stream, file_size
        self.capacity = min(BUFFER_BYTES, buffer_bytes or BUFFER_BYTES)
        self._buffer = _NO_BUFFER
        self._start = self._end = 0
        self._read_size = self.capacity
        self._error: DataError | None = None

    def held(self) -> memoryview:
        """What has been read and not used. Valid until the next call."""
        return self._buffer[self._start : self._end]

    def advance(self, count: int) -> None:
        self._start += count
        self.offset += count

    def leave_behind(self, count: int) -> None:
        """As `advance`, also past what is held of a local file, which someone else has read."""
        if count <= self._end - self._start:
            self.advance(count)
        else:
            self._seek(self.offset + count)

    def rest(self) -> None:
        """Give up a local file's buffer. Many are read in turn, and can then share one that is warm."""
        if self._file_size is not None:
            self._buffer, self._start, self._end = _NO_BUFFER, 0, 0

    def peek(self, count: int, ahead: int = 0) -> bytes:
        """Bytes from so far ahead, without using any. Fewer only at the end of the stream."""
        if self._end - self._start < ahead + count:
            self._fill(ahead + count)
        return bytes(self.held()[ahead : ahead + count])

    def take(self, count: int) -> bytes:
        """The next bytes, copied once. Fewer, or none, only if the stream has not that many."""
        if count <= self._end - self._start:
            self.advance(count)
            return bytes(self._buffer[self._start - count : self._start])
        if self._file_size is not None and count - len(self.held()) > _DIRECT_FROM:
            self._seek(self.offset)
            self._stream.seek(self.offset)
            data = self._stream.read(count) if count <= self._file_size - self.offset else b""
            self.offset += len(data)
            return data
        # It grows as data arrives, whatever size a header claims, and hands over its memory without a copy.
        gathered = io.BytesIO()
        self._pass(count, gathered)
        return gathered.getvalue()

    def skip(self, count: int) -> int:
        """Returns how many bytes there were to skip."""
        if self._file_size is None or count - len(self.held()) <= _SMALLEST_READ:
            return self._pass(count, None)
        count = max(0, min(count, self._file_size - self.offset))
        self._seek(self.offset + count)
        return count

    def _pass(self, count: int, into: io.BytesIO | None) -> int:
        left = count
        while left and (self._start < self._end or self._fill(1)):
            piece = self.held()[:left]
            if into is not None:
                into.write(piece)
            self.advance(len(piece))
            left -= len(piece)
        return count - left

    def _seek(self, offset: int) -> None:
        self.offset, self._start, self._end = offset, 0, 0
        self._read_size = _SMALLEST_READ  # the next member is probably big too

    def _fill(self, count: int) -> bool:
        left = self.held()
        if self._file_size is not None:  # only now, as the C extension may do all the reading
            self._stream.seek(self.offset + len(left))
        if max(count, self.capacity) > len(self._buffer):
            self._buffer = np.empty(max(2 * count, self.capacity), np.uint8).data
        self._buffer[: len(left)] = left
        self._start, self._end = 0, len(left)
        goal = min(count + self._read_size, len(self._buffer))
        self._read_size = min(2 * self._read_size, self.capacity)
        try:
            while self._error is None and self._end < count:
                read = self._stream.readinto(self._buffer[self._end : goal])
                if not read:
                    break
                self._end += read
        except DataError as error:  # put off, so that the samples before the fault are still given
            self._error = error
        if self._end < count and self._error is not None:
            raise self._error
        return self._end >= count


class CutShort(DataError):
    """The bytes end where the archive does not."""


class TarEntry(NamedTuple):
    """`headers` is the number of bytes before its data."""

    name: bytes
    kind: str
    size: int
    headers: int


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def tar_compression(head: bytes) -> str | None:
    if not head or is_header(head[:BLOCK]):  # a member's name may be anything
        return None
    return compression_of(head)


def is_header(block: bytes) -> bool:
    if len(block) != BLOCK:
        return False
    stated = _number(block[148:156])
    rest = block[:148] + block[156:]
    # Adler-32's low half is one plus the sum of the bytes, as long as that cannot wrap.
    total = (zlib.adler32(rest[:252]) & 0xFFFF) + (zlib.adler32(rest[252:]) & 0xFFFF) - 2 + 8 * ord(" ")
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in rest)  # old tars add signed


def cut_short(blocks: Blocks, where: str) -> DataError:
    return CutShort(
        f"the shard is cut short {where}, at byte {blocks.offset + len(blocks.held())}", fix=_AGAIN
    )


def peek_entry(blocks: Blocks) -> TarEntry | None:
    """The next entry, without using its headers. None at an end marker."""
    at, long_name, pax = 0, b"", dict[bytes, bytes]()
    while True:
        header = blocks.peek(BLOCK, at)
        if header == ZEROS and at == 0:
            _check_end_marker(blocks)
            return None
        size = _number(header[124:136]) if is_header(header) else None
        if size is None:
            raise _bad_header(blocks, header, at)
        at += BLOCK
        if header[156] not in _EXTENSIONS:
            return _entry(header, size, at, long_name, pax)
        if at + size > MAX_HEADER_BYTES:
            raise DataError(
                f"the headers at byte {blocks.offset} are over the limit of {MAX_HEADER_BYTES >> 20} MiB",
                fix="write the shard without extended attributes",
            )
        content = blocks.peek(size, at)
        if len(content) < size:
            raise cut_short(blocks, "inside a header")
        if header[156] == ord("L"):
            long_name = content.partition(b"\0")[0]
        elif header[156] != ord("K"):
            pax.update(_pax_records(content, blocks.offset))
        at += padded(size)


def header_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":  # GNU keeps times where POSIX has the prefix
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def shown(name: bytes) -> str:
    return name[:200].decode(errors="backslashreplace")


def _entry(header: bytes, size: int, headers: int, long_name: bytes, pax: dict[bytes, bytes]) -> TarEntry:
    name = pax.get(b"path") or long_name or header_name(header)
    flag = header[156]
    if len(name) > MAX_NAME_BYTES:
        raise DataError(
            f"a name is over the limit of {MAX_NAME_BYTES} bytes", sample=shown(name), fix="shorten it"
        )
    if flag == ord("S") or any(keyword.startswith(b"GNU.sparse.") for keyword in pax):
        raise DataError(
            "a member is stored sparse", sample=shown(name), fix="write the shard without --sparse"
        )
    kind = OTHER if flag == ord("g") else _KINDS.get(flag)
    if kind is None:
        raise DataError(
            f"a member has the tar type {chr(flag)!r}, which is not a file",
            sample=shown(name),
            fix="write the shard as one volume of plain files",
        )
    if stated := pax.get(b"size"):
        if not stated.isdigit() or len(stated) > 20:
            raise DataError("a PAX header has a size that is no number", sample=shown(name), fix=_AGAIN)
        size = int(stated)
    return TarEntry(name, kind, 0 if flag in _WITHOUT_DATA else size, headers)


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:  # GNU's binary form
        return int.from_bytes(field[1:], "big")
    found = _OCTAL.fullmatch(field)
    return int(found[1] or b"0", 8) if found else None


def _pax_records(content: bytes, offset: int) -> dict[bytes, bytes]:
    records, at = {}, 0
    while at < len(content) and content[at]:
        found = _PAX_RECORD.match(content, at)
        end = at + int(found[1]) if found else 0
        if not found or end <= found.end() or content[end - 1 : end] != b"\n":
            raise DataError(f"the PAX header at byte {offset} is damaged", fix=_AGAIN)
        records[found[2]] = content[found.end() : end - 1]
        at = end
    return records


def _check_end_marker(blocks: Blocks) -> None:
    second = blocks.peek(BLOCK, BLOCK)
    if len(second) < BLOCK:
        raise cut_short(blocks, "inside its end marker")
    if second != ZEROS:
        raise DataError(f"the header at byte {blocks.offset} is wiped out by zeros", fix=_AGAIN)


def _bad_header(blocks: Blocks, header: bytes, at: int) -> DataError:
    if blocks.offset + at == 0:
        if not header:
            return DataError(
                "the shard has 0 bytes, as after a failed download; even an empty tar has an end marker",
                fix=f"{_AGAIN}, or delete it",
            )
        refuse_lfs_pointer(header)
        for magic, (what, fix) in _NOT_TAR.items():
            if header.startswith(magic):
                return DataError(f"not a tar archive but {what}", fix=fix)
        if is_text(header) and (b"\n" in header or len(header) > 100):  # a cut header is only a name
            return DataError(
                f"not a tar archive but text, which begins with {header[:24]!r}",
                fix="if it lists shards, pass its lines as a list: Path(...).read_text().splitlines()",
            )
        if len(header) == BLOCK and header[257:262] != b"ustar":
            return DataError(f"not a tar archive: it begins with {header[:16]!r}", fix="check the path")
    if len(header) < BLOCK:
        return cut_short(blocks, "inside a header" if header or at else "between members, with no end marker")
    return DataError(f"the header at byte {blocks.offset + at} is damaged", fix=_AGAIN)


class Misgrouped(DataError):
    """Samples that were read before this was found may be wrong too."""


def split_name(name: bytes, last_dot: bool) -> tuple[bytes, bytes] | None:
    """A member's key and field. None for what is not data: hidden files, folders, files with no extension."""
    while name.startswith(b"./"):
        name = name[2:]
    top, base = name.partition(b"/")[0], name.rpartition(b"/")[2]
    if top == b"__MACOSX" or (top.startswith(b"__") and top.endswith(b"__")):
        return None
    dot = base.find(b".")
    if dot <= 0 or base.endswith(b".") or base.lower() in (b"thumbs.db", b"desktop.ini"):
        return None
    if last_dot:
        dot = max(dot, base.lower().removesuffix(b".gz").rfind(b"."))
    return name[: len(name) - len(base) + dot], base[dot + 1 :]


def decoded(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def field_parts(field: str) -> tuple[str, str]:
    """A field's role and its extension: ("left", "jpg") for "left.jpg", and ("", "txt") for "txt.gz"."""
    role, _, extension = field.removesuffix(".gz").rpartition(".")
    return role, extension


class KeyWatch(Protocol):
    """Knows more of a shard than a reader that is on its way, or that began in the middle.

    Attributes:
        usual: Kinds that it need not be told of.
    """

    usual: Collection[Kind]

    def meet(self, fields: Kind) -> None:
        """The next sample is the first of its kind. Raises Misgrouped if the shard's members lie apart."""

    def vouches(self) -> bool:
        """Whether reading from the shard's start accepts the next sample."""


class Grouping:
    """What one archive has shown so far.

    Attributes:
        layouts: Fields that have passed the checks, by their spelling in the shard.
        seen: The fields of the archive's first and latest keys, and of those that lack a member.
        unchecked: Keys that belong in `seen`, each ended by a zero. They came while there was one layout.
    """

    def __init__(self, dots: Dots, watch: KeyWatch | None = None) -> None:
        self.kinds = set(watch.usual if watch else ())
        shared = _plain_layouts.copy().items()
        self.layouts = {spelling: fields for spelling, fields in shared if frozenset(fields) in self.kinds}
        self.seen: dict[str, Fields] = {}
        self.unchecked = bytearray()
        self._dots, self._watch = dots, watch
        self._roles: set[str] = set()

    def fields(self, key: str, spelt: Sequence[bytes], following: bytes | None) -> Fields:
        """Check a sample. `following` is the first field of the next one."""
        spelling = b"/".join(spelt)
        fields = self.layouts.get(spelling)
        if fields is None:
            fields = tuple(decoded(field).lower() for field in spelt)
            _check_distinct(key, fields)
            if self._dots == "auto":
                self._check_dots(key, fields, following)
            if (kind := frozenset(fields)) not in self.kinds and len(self.kinds) < _MOST_LAYOUTS:
                if self._watch is not None:
                    self._watch.meet(kind)
                self.kinds.add(kind)
            if len(self.layouts) < _MOST_LAYOUTS:
                self.layouts[spelling] = fields
            if len(_plain_layouts) < _MOST_SHARED and b"." not in spelling:
                _plain_layouts[spelling] = fields
        self._enter_unchecked()
        earlier = self.seen.setdefault(key, fields)
        if set(earlier) != set(fields):
            raise Misgrouped(
                f"the members of this sample are not adjacent: {_listed(key, fields)} came apart from "
                f"{_listed(key, earlier)}",
                sample=key,
                fix="write the shard again in the order of the names, for example with tar --sort=name",
            )
        return fields

    def forget_some(self) -> None:
        if len(self.seen) + len(self.unchecked) // 2 > 3 * REMEMBERED_KEYS:
            self._enter_unchecked()
        if len(self.seen) > 3 * REMEMBERED_KEYS:
            kept = dict(islice(self.seen.items(), REMEMBERED_KEYS))
            if len(self.kinds) > 1:  # what lacks a member may yet turn out to be a half
                most = max(map(len, self.kinds))
                short = (item for item in reversed(self.seen.items()) if len(item[1]) < most)
                kept.update(islice(short, REMEMBERED_KEYS // 2))
            kept.update(islice(self.seen.items(), len(self.seen) - REMEMBERED_KEYS, None))
            self.seen = kept

    def _enter_unchecked(self) -> None:
        if self.unchecked:
            keys = decoded(bytes(self.unchecked[:-1])).split("\0")
            self.seen |= dict.fromkeys(keys, next(iter(self.layouts.values())))
            self.unchecked.clear()

    def _check_dots(self, key: str, fields: Fields, following: bytes | None) -> None:
        """Tell `a.seg.png`, a field of `a`, from `a.1.png`, which may be a sample of its own."""
        roles = defaultdict[str, set[str]](set)
        for role, extension in map(field_parts, fields):
            roles[role].add(extension)
        plain = roles.pop("", set())
        if not roles:
            return
        several = [frozenset(group) for group in (plain, *roles.values()) if len(group) > 1]
        ambiguous = len(set(several)) < len(several) or (not plain and len(roles) == len(several) == 1)
        alike = {role for role, group in roles.items() if not plain or group == plain}
        if alike and not ambiguous:
            # They look like samples of their own. Real roles are words, and come again in other samples.
            upcoming = field_parts(decoded(following or b"").lower())[0]
            recurs = upcoming in roles or bool(alike & self._roles)
            numbered = any(part.isdigit() for role in alike for part in role.split("."))
            ambiguous = numbered or not (recurs or (plain and len(alike) == 1))
        if ambiguous and not (self._watch and self._watch.vouches()):
            raise Misgrouped(
                f"dots in the names leave it open where the key ends: {_listed(key, fields)}",
                sample=key,
                fix=DOTS_FIX,
            )
        if len(self._roles) < _MOST_LAYOUTS:
            self._roles.update(roles)


def _check_distinct(key: str, fields: Fields) -> None:
    taken = {"__key__", "__url__"}
    for field in fields:
        if field in taken:
            raise DataError(
                f"the field {field!r} comes twice in one sample",
                sample=key,
                fix="give each sample its own key",
            )
        taken.add(field)


def _listed(key: str, fields: Fields) -> str:
    names = ", ".join(repr(f"{key}.{field}"[-120:]) for field in fields[:4])
    return f"{names}, ..." if len(fields) > 4 else names


class RecordRun(NamedTuple):
    """Consecutive records. Reading from `offset` in the uncompressed shard gives the first of them again."""

    records: list[Record]
    sizes: list[int]
    offset: int


class _Member(NamedTuple):
    key: bytes
    field: bytes
    entry: TarEntry


class Parser:
    """Iterate it once. With `keep_data=False` records end after their fields, and data is skipped.

    Args:
        file: What `blocks` reads, if the C extension may read that by itself.
        end: Where the part of that file ends which `blocks` gives.
        by_reference: Large members of that file may be left in it, as Extents, and small records be Packed.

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
        by_reference: bool = False,
    ) -> None:
        self.grouping = Grouping(dots, watch)
        self.sound_to = blocks.offset
        self._blocks, self._name = blocks, name
        self._last_dot = dots == "key"
        self._keep_data, self._packs = keep_data, by_reference
        self._key: bytes | None = None
        self._was_ordinary = True
        self._end = None
        self._file = None  # as the C extension takes it
        if file is not None and os.name == "posix":
            size = file.info.size or 0
            state = os.fsencode(file.path), size, int(file.info.version or 0)
            self._end = size if end is None else end
            self._file = state, self._end, end is not None, Extent if by_reference else None

    def __iter__(self) -> Iterator[RecordRun]:
        blocks, more = self._blocks, True
        while more:
            run = RecordRun([], [], blocks.offset)
            full_at = blocks.offset + blocks.capacity // 2
            try:
                while more and blocks.offset < full_at:
                    is_scanned = native_scan is not None and self._scan(native_scan, run, full_at)
                    more = blocks.offset != self._end if is_scanned else self._step(run)
                    self.sound_to = blocks.offset
            except DataError as error:
                if run.records:
                    yield run
                error.file = self._name
                if error.sample is None and self._key is not None:
                    error.sample = decoded(self._key)
                raise
            self.grouping.forget_some()
            blocks.rest()
            yield run

    def _step(self, run: RecordRun) -> bool:
        """Add one sample. False at the end."""
        grouping = self.grouping
        member = self._next_member()
        if member is None:
            grouping.seen.clear()  # archives that were joined may use the same keys
            grouping.unchecked.clear()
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

    def _scan(self, scan: Callable[..., int], run: RecordRun, full_at: int) -> bool:
        """Add what the C extension can take, if it can take any."""
        blocks, grouping = self._blocks, self.grouping
        # After a miss it looks at one sample only, or each of many misses would cost a whole buffer's work.
        goal = full_at - blocks.offset if self._was_ordinary else 1
        source = blocks.held() if self._file is None else (*self._file, blocks.offset)
        state = grouping.layouts, grouping.seen, grouping.unchecked, run.records, run.sizes
        used = scan(source, goal, self._name, self._last_dot, self._keep_data, self._packs, *state)
        if used:
            blocks.leave_behind(used)
        self._was_ordinary = used > 0
        return self._was_ordinary

    def _next_member(self) -> _Member | None:
        """Pass over whatever is not data. None at an end marker."""
        while entry := peek_entry(self._blocks):
            parts = None if entry.kind == OTHER else split_name(entry.name, self._last_dot)
            if parts is None:
                self._use(entry, keep=False)
            elif entry.kind == LINK:
                raise DataError(
                    "a member is a link, and holds no data",
                    sample=shown(entry.name),
                    fix="write the shard with tar --dereference --hard-dereference",
                )
            else:
                return _Member(*parts, entry)
        return None

    def _use(self, entry: TarEntry, keep: bool) -> bytes:
        blocks = self._blocks
        blocks.advance(entry.headers)
        data = blocks.take(entry.size) if keep else b""
        rest = padded(entry.size) - len(data)
        if blocks.skip(rest) < rest:
            raise cut_short(blocks, f"inside {shown(entry.name)!r}")
        return data

    def _skip_zeros(self) -> bool:
        """Pass an end marker and its padding. True if another archive follows."""
        blocks = self._blocks
        while blocks.peek(BLOCK).strip(b"\0") == b"":
            held = bytes(blocks.held()[: 64 << 10])
            if len(held) < BLOCK:
                return False
            blocks.advance((len(held) - len(held.lstrip(b"\0"))) // BLOCK * BLOCK)
        return True
