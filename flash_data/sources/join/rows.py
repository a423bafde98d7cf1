"""A side's rows by key, and the refusal of keys that could never match."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from flash_data.core.info import Info
from flash_data.errors import DataError, Unskippable

_NUMBER = re.compile(r"-?[0-9]{1,20}")
_INDEX_BYTES = 24  # a digest and a row's number
_FILE_BYTES = 16 << 10
_SPELL_ALIKE = "name the right column with on=, or spell the samples' '__key__' alike with .map()"


class Rows:
    """Holds digests of the keys in one array. A dict would be larger, and be copied into each worker.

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
        take: Callable[[np.ndarray], list[Any]],
        names: Sequence[str],
        nbytes: int,
        labels: Info,
    ) -> None:
        self.file, self.names, self.labels, self._take = file, names, labels, take
        self.example: str | int | None = None
        self._forms: set[object] = set()
        self._has_matched = False
        self._index(keys)
        self.nbytes = nbytes + _INDEX_BYTES * len(self._numbers) + _FILE_BYTES

    def _index(self, keys: Iterable[Any]) -> None:
        digests, is_named = bytearray(), bytearray()
        for key in keys:
            is_named.append(key is not None)
            if key is not None:
                self.example = key = self._plain(key, "one of its keys")
                digests += _digest(key)
                self._forms.update(_forms(str(key)))
        if is_named and self.example is None:
            raise Unskippable("all its keys are null", file=self.file, fix="name the right column with on=")
        found = np.frombuffer(digests, "S16")
        order = found.argsort()
        self._digests, self._numbers = found[order], np.flatnonzero(is_named)[order]
        twice = np.flatnonzero(self._digests[1:] == self._digests[:-1])
        if len(twice):
            number = self._numbers[twice[0]]
            raise duplicate(self.file, next(key for at, key in enumerate(keys) if at == number))

    def find(self, keys: Sequence[Any]) -> list[Any]:
        """Each key's row, or None."""
        if self.example is None:
            return [None] * len(keys)
        spelt = list(map(self._spelt, keys))
        places, is_found = self._places(spelt)
        self._has_matched |= bool(is_found.any())
        if isinstance(self.example, str) and not is_found.all():
            self._check_spelling([key for key, found in zip(spelt, is_found, strict=True) if not found])
        rows = iter(self._take(self._numbers[places[is_found]]))
        return [next(rows) if found else None for found in is_found.tolist()]

    def _places(self, keys: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        digests = np.frombuffer(b"".join(map(_digest, keys)), "S16")
        places = self._digests.searchsorted(digests).clip(max=len(self._digests) - 1)
        return places, self._digests[places] == digests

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

    def _check_spelling(self, missed: list[Any]) -> None:
        """Keys that are spelt in another way would all pass for missing."""
        numbers = [key for key in missed if key.isdigit()]
        for width in (1, len(str(self.example))):
            others = [key.lstrip("0").zfill(width) for key in numbers]
            for at in np.flatnonzero(self._places(others)[1]):
                raise self._unlike(numbers[at], others[at])
        if not self._has_matched and all(self._forms.isdisjoint(_forms(key)) for key in missed):
            raise self._unlike(missed[0], self.example)

    def _unlike(self, key: str | int, own: str | int | None) -> DataError:
        cause = f"its keys, such as {own!r:.80}, are not spelt as the samples' are"
        return Unskippable(cause, file=self.file, sample=key, fix=_SPELL_ALIKE)


def duplicate(file: str | None, key: Any) -> DataError:
    key = key.item() if isinstance(key, np.generic) else key
    return Unskippable("the side has this key twice", file=file, sample=key, fix="keep one row for each key")


def _digest(key: str | int) -> bytes:
    """So long that no two keys share one."""
    return hashlib.blake2b(str(key).encode(errors="surrogatepass"), digest_size=16).digest()


def _forms(key: str) -> tuple[object, object]:
    """Keys of one kind agree in having a folder and an extension, and in length or in being numbers."""
    marks = "/" in key, "." in key
    return (marks, len(key)), (marks, "number" if key.isdigit() else "text")
