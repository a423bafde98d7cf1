"""From members' names to keys and fields, refusing what would give merged or half samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Literal, Protocol

from flash_data.errors import DataError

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
