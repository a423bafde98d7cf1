"""The error for every fault in the data, and what messages may show."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

LFS_POINTER = b"version https://git-lfs"
# Control codes but tab and newline, the marks that reorder text, and the bytes of a name that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A URL that was made into a Path has a single slash.
_LOGIN = re.compile(r"(?<=\w\w:/)(/?)[^\s/:@]*:(?!:)[^\s/]*@")
_QUERY = re.compile(r"(?<=\w\w:/)([^\s?]{1,2048})\?[\w.-]+=[^\s'\"]*?(?=[:,.]?(?:[\s'\"]|$))")


def printable(text: str) -> str:
    """`text` without the logins and queries of its URLs, and with what a terminal would obey spelled out."""
    text = _QUERY.sub(r"\1", _LOGIN.sub(r"\1", text))
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logging.getLogger("flash_data").addFilter(_make_printable)


class Unkeyable(ValueError):
    """Something that may decide the samples, and that a cache cannot look into."""


class DataError(Exception):
    """A fault in the data, naming the file, the sample, the cause and the fix.

    Raise it from your own dataset or Task for a sample that `on_error="skip"` may leave out.
    The loader fills in `file` and `sample` where you leave them out.
    """

    # For subclasses whose own `__init__` does not call this one.
    cause = "bad data"
    file: str | None = None
    sample: str | int | None = None
    fix: str | None = None

    def __init__(
        self, cause: str, *, file: str | None = None, sample: str | int | None = None, fix: str | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.sample = sample
        self.fix = fix

    def __str__(self) -> str:
        place = [] if self.file is None else [str(self.file).replace("\n", r"\n")]
        if self.sample is not None:
            place.append(f"sample {self.sample!r}")
        text = f"{', '.join(place)}: {self.cause}" if place else self.cause
        return printable(f"{text.rstrip('.')}. Fix: {self.fix}" if self.fix else text)

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors travel between workers and ranks, and a subclass may be local or take other arguments.
        kind = next(kind for kind in type(self).__mro__ if "<locals>" not in kind.__qualname__)
        return _restored, (kind, self.args), vars(self)


class LostShard(DataError):
    """Stands among a source's records for the rest of a shard, which held `share` of the epoch."""

    share = 0.0

    @classmethod
    def of(cls, error: DataError, share: float) -> DataError:
        if isinstance(error, Unskippable):
            return error
        lost = cls(error.cause, file=error.file, sample=error.sample, fix=error.fix)
        lost.share = share
        return lost


class Misfits(DataError):
    """Sound samples whose fields differ from their batch's. `places` are theirs among its `size`."""

    places: Sequence[int] = ()
    size = 0

    @classmethod
    def among(cls, kinds: Sequence[Hashable], cause: str, fix: str) -> Misfits:
        """Blames the samples whose kind is not the commonest in their batch. None fits any."""
        usual = Counter(kind for kind in kinds if kind is not None).most_common(1)[0][0]
        error = cls(cause, fix=fix)
        error.places = [place for place, kind in enumerate(kinds) if kind not in (None, usual)]
        error.size = len(kinds)
        return error


class Unskippable(DataError):
    """Skipping would lose sound data, or hand out wrong samples."""


class Throttled(Unskippable):
    """The storage keeps asking us to slow down."""


def refuse_lfs_pointer(head: Any, file: str | None = None) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if bytes(head[: len(LFS_POINTER)]) == LFS_POINTER:
        fix = "run `git lfs pull` in the data set's folder"
        raise DataError("it is a Git LFS pointer, not the file itself", file=file, fix=fix)


def _restored(kind: type[DataError], args: tuple[Any, ...]) -> DataError:
    return kind.__new__(kind, *args)
