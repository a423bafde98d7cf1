"""The samples of a tar stream. This is the whole parser; the C extension only speeds up ordinary stretches.

Members are grouped by their names, and what would give merged or half samples is refused.
A record is the flat tuple (shard's name, key, fields, data of the first field, data of the second, ...).
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple, Protocol

from flash_data.codecs.tar import headers
from flash_data.codecs.tar.headers import Blocks
from flash_data.errors import DataError
from flash_data.io.local import LocalFile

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
try:
    from flash_data.codecs import _tar

    native_scan = _tar.scan
except ImportError:
    native_scan = None

MAX_SAMPLE_BYTES = 2_000_000_000
MAX_MEMBERS = 65_536

Record = tuple[Any, ...]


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
    """

    def __init__(self, dots: Dots, watch: KeyWatch | None = None) -> None:
        self.kinds = set(watch.usual if watch else ())
        shared = _plain_layouts.copy().items()
        self.layouts = {spelling: fields for spelling, fields in shared if frozenset(fields) in self.kinds}
        self.seen: dict[str, Fields] = {}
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
        if len(self.seen) > 3 * REMEMBERED_KEYS:
            kept = dict(islice(self.seen.items(), REMEMBERED_KEYS))
            if len(self.kinds) > 1:  # what lacks a member may yet turn out to be a half
                most = max(map(len, self.kinds))
                short = (item for item in reversed(self.seen.items()) if len(item[1]) < most)
                kept.update(islice(short, REMEMBERED_KEYS // 2))
            kept.update(islice(self.seen.items(), len(self.seen) - REMEMBERED_KEYS, None))
            self.seen = kept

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
