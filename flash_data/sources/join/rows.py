"""A side's rows by key, and the refusal of keys that could never match."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from flash_data.core.fields import FILE
from flash_data.core.info import Info
from flash_data.errors import DataError, Unskippable
from flash_data.io.urls import redact
from flash_data.sources.derived.joined import UNIQUE_KEYS

_NUMBER = re.compile(r"-?[0-9]{1,20}")
_INDEX_BYTES, _FILE_BYTES = 24, 4 << 10
_SPELL_ALIKE = "name the right column with on=, or spell the samples' '__key__' alike with .map()"


class Rows:
    """Knows a key by 128 bits of hash. A dict would be larger, and each worker would copy it.

    The hashes differ from one interpreter to the next, so it is never pickled.

    Args:
        keys: Each row's, as text or an integer. A row whose key is None belongs to no sample.
        take: Gives the rows with these numbers.
        names: Their fields.
        nbytes: The memory that they take.
        labels: What they say of classes.

    Attributes:
        example: One of the keys, or None if there are no rows.
    """

    def __init__(
        self,
        file: str,
        keys: Iterable[Any],
        take: Callable[[list[int]], list[Any]],
        names: Sequence[str],
        nbytes: int,
        labels: Info,
    ) -> None:
        self.file, self.names, self.labels, self.take, self._keys = file, names, labels, take, keys
        self.example: str | int | None = None
        self._has_matched = False
        self._index()
        self.nbytes = nbytes + _INDEX_BYTES * len(self._numbers) + _FILE_BYTES

    def _index(self) -> None:
        entries, number = array("q"), -1
        for number, key in enumerate(self._keys):
            if key is not None:
                self.example = key = key if type(key) is str else self._plain(key, "one of its keys")
                entries.extend((hash(f"{key}"), hash(f"{key} "), number))
        if number >= 0 and self.example is None:
            raise Unskippable("all its keys are null", file=self.file, fix="name the right column with on=")
        columns = np.frombuffer(entries, np.int64).reshape(-1, 3).T
        order = np.lexsort((columns[1], columns[0]))
        first, second, numbers = (column[order] for column in columns)
        for number in numbers[1:][(first[1:] == first[:-1]) & (second[1:] == second[:-1])]:
            error = duplicate(self.file, self._plain(next(islice(self._keys, number, None)), "a key"))
            error.fix = UNIQUE_KEYS if FILE in self.names else error.fix
            raise error
        # Photos are looked up one at a time, where each NumPy call would hand over the GIL.
        self._first, self._second, self._numbers = first.data, second.data, numbers.data

    def number(self, key: Any) -> int | None:
        """That of the key's row, if it has one."""
        if self.example is None:
            return None
        if type(key) is not type(self.example):
            key = self._spelt(key)
        number = self._number_of(key)
        if number is not None:
            self._has_matched = True
        elif isinstance(key, str):
            self._check_spelling(key)
        return number

    def _number_of(self, key: str | int) -> int | None:
        first, second = hash(f"{key}"), hash(f"{key} ")
        at = bisect_left(self._first, first)
        while at < len(self._first) and self._first[at] == first:
            if self._second[at] == second:
                return self._numbers[at]
            at += 1
        return None

    def _plain(self, key: Any, whose: str) -> str | int:
        if isinstance(key, str):
            return key
        if isinstance(key, bytes):
            return key.decode(errors="surrogateescape")
        if isinstance(key, int | np.integer) and not isinstance(key, bool):
            return int(key)
        cause = f"{whose} is {key!r:.40}, which is neither text nor an integer"
        raise Unskippable(cause, file=self.file, fix="store the keys as text")

    def _spelt(self, key: Any) -> str | int:
        """An integer column has lost the zeros of keys such as "000123", so it is compared by value."""
        key = self._plain(key, "a sample's key")
        if isinstance(key, str) == isinstance(self.example, str):
            return key
        if isinstance(key, str) and _NUMBER.fullmatch(key):
            return int(key)
        raise self._unlike(key, self.example)

    def _check_spelling(self, key: str) -> None:
        """Keys that are spelt in another way would all pass for missing."""
        for width in (1, len(str(self.example))) if key.isdigit() else ():
            if self._number_of(other := key.lstrip("0").zfill(width)) is not None:
                raise self._unlike(key, other)
        forms = _forms(key)
        is_usual = self._has_matched or forms & _forms(str(self.example))
        if not is_usual and not forms & self._all_forms:
            raise self._unlike(key, self.example)

    @cached_property
    def _all_forms(self) -> set[object]:
        keys = (str(self._plain(key, "a key")) for key in self._keys if key is not None)
        return {form for key in keys for form in _forms(key)}

    def _unlike(self, key: str | int, own: str | int | None) -> DataError:
        cause = f"its keys, such as {own!r:.80}, are not spelt as the samples' are"
        return Unskippable(cause, file=self.file, sample=key, fix=_SPELL_ALIKE)


def name_of(urls: Sequence[str]) -> str:
    return redact(urls[0]) + (f" and {len(urls) - 1} more" if len(urls) > 1 else "")


def duplicate(file: str | None, key: Any) -> DataError:
    return Unskippable("the side has this key twice", file=file, sample=key, fix="keep one row for each key")


def _forms(key: str) -> set[object]:
    """Keys of one kind agree in having a folder and an extension, and in length or in being numbers."""
    marks = "/" in key, "." in key
    return {(marks, len(key)), (marks, "number" if key.isdigit() else "text")}
