"""The two forms of a side: one table for all samples, or one file for each shard."""

from __future__ import annotations

import hashlib
import os
import re
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from flash_data.core.fields import is_named_as, names_of
from flash_data.core.info import KNOWN_MAPS, Info
from flash_data.core.reader import Epoch
from flash_data.errors import DataError, Unskippable
from flash_data.io import remote
from flash_data.io.transfer import Outage, Unavailable
from flash_data.io.urls import basename, identity, is_http, is_local, is_pipe, redact
from flash_data.sources.class_numbers import OWN_LABELS
from flash_data.sources.derived.joined import Finder
from flash_data.sources.join.rows import Rows
from flash_data.sources.join.tars import Tars
from flash_data.sources.shards.records import NoVersion
from flash_data.support.files import version_of
from flash_data.support.locks import Lock
from flash_data.support.randomness import key_of

if TYPE_CHECKING:
    from flash_data.sources.join.tables import Tables

STEM = "{stem}"
KEPT_BYTES = 512 << 20
_DAMAGED_AT_FIRST = 3
_HELD_BY_A_LANE = 8  # one for each source of a Mix with weights
_EXTENSION = re.compile(r"(\.[a-z]\w*?)?(\.(gz|bz2|xz|zstd?|lz4|br|snappy))?$", re.IGNORECASE)
_renewing, _keeping = Lock(), Lock(during_forks=True)
_reading = [Lock() for _ in range(256)]


class OneTable:
    """It is read whole when it is joined, and again before a pass if its files have changed."""

    is_per_shard = False

    def __init__(self, urls: list[str], kind: Tables | Tars, info: Info) -> None:
        self._urls, self._kind, self._info = urls, kind, info
        self.state: Any = None
        self._rows: Rows | None = None
        self._labels: Info | None = None
        self.renew()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "state": None, "_rows": None}

    @property
    def changes_labels(self) -> bool:
        return self._labels is not None

    def renew(self) -> None:
        with _renewing:
            urls = self._held_files()
            if self._rows is not None and self._versions(urls) == self.state:
                return
            state, rows = self._read(urls)
            if rows.example is None:
                raise Unskippable("the side has no rows", file=rows.file, fix="check the path")
            if self.state is not None:
                self._check_labels(rows)
            self._labels, self._names = self._labels_in(rows), rows.names
            self.state, self._rows = state, rows

    def _held_files(self) -> list[str]:
        return self._kind.find(self._urls)

    def _read(self, urls: list[str]) -> tuple[object, Rows]:
        return self._versions(urls), self._kind.read_all(self._urls)

    def _held(self) -> Rows:
        if self._rows is None:  # after pickling
            self.renew()
        assert self._rows is not None
        return self._rows

    def _labels_in(self, rows: Rows) -> Info | None:
        """None if the source's labels and classes still hold."""
        labels = {*names_of("label", self._info.roles), *names_of("box_labels")}
        if any(KNOWN_MAPS in info.facts for info in self._info.each()):
            masks = names_of("mask", self._info.roles)
            labels.update(name for name in rows.names if name in masks or is_named_as("mask", name))
        return None if labels.isdisjoint(rows.names) else rows.labels

    def _check_labels(self, rows: Rows) -> None:
        if self._labels is None and self._labels_in(rows) is not None:
            fix = "give all its files the same fields, and join it again"
            raise Unskippable("it has labels, which the side at first had not", file=rows.file, fix=fix)

    def described(self, info: Info) -> Info:
        if self._labels is None:
            return info
        facts = {name: fact for name, fact in info.facts.items() if name not in (OWN_LABELS, KNOWN_MAPS)}
        return replace(info, classes=self._labels.classes, facts=facts)

    def find(self, keys: Sequence[Any]) -> list[Any]:
        rows = self._held()
        numbers = list(map(rows.number, keys))
        found = iter(rows.take([number for number in numbers if number is not None]))
        return [None if number is None else next(found) for number in numbers]

    def finder(self, epoch: Epoch) -> Finder:
        return lambda shard, key: self._held().number(key)

    def fields(self, rows: Sequence[Any]) -> list[dict[str, Any]]:
        found = iter(self._kind.decode([row for row in rows if row is not None]))
        empty = dict.fromkeys(self._names)
        return [empty.copy() if row is None else empty | next(found) for row in rows]

    def lacks(self, file: str | None, key: Any) -> DataError:
        cause = f"the side ({self._name_for(file)}) has no row with this key"
        fix = 'add the row, or pass missing="none" or missing="drop" to join'
        return DataError(cause, file=file, sample=key if isinstance(key, str) else str(key), fix=fix)

    def _name_for(self, shard: str | None) -> str:
        return self._held().file

    def files_of_shards(self) -> list[str]:
        return []

    def version(self) -> str | None:
        self._held()
        return _digest(self.state)

    def cache_key(self) -> object:
        return self._kind.cache_key(), self.version() or NoVersion()

    def _versions(self, urls: list[str]) -> list[object]:
        if len(urls) < 2 or is_local(urls[0]):
            return list(map(self._version, urls))
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(self._version, urls))

    def _version(self, url: str) -> object:
        """Changes with the file, and holds no secret. What the server does not tell equals nothing."""
        name = key_of(identity(url))
        if is_local(url):
            return name, version_of(url)
        try:
            info = remote.stat(url, options=self._kind.options)
        except Unavailable:  # reading it reports that
            return name, None
        return name, tuple(info) if info.version else NoVersion()


class PerShard(OneTable):
    """A file is read when its shard is, and is kept for the shard's other parts while there is room.

    The first file with rows tells the side's fields.
    """

    is_per_shard = True

    def __init__(self, by_shard: dict[str, str], kind: Tables | Tars, info: Info) -> None:
        self._by_shard = by_shard
        self._kept = OrderedDict[str, tuple[object, Epoch | None, Rows]]()
        self._kept_bytes, self._looked_at = 0, 0
        super().__init__(list(self._by_shard.values()), kind, info)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": OrderedDict(), "_kept_bytes": 0}

    def _held_files(self) -> list[str]:
        return self._urls[: self._looked_at]

    def _read(self, urls: list[str]) -> tuple[object, Rows]:
        with _keeping:
            self._kept, self._kept_bytes = OrderedDict(), 0
        state, errors = [], []
        for url in self._urls:
            state.append(self._version(url))
            self._looked_at = len(state)
            try:
                rows = self._kind.read_first(url)
            except (Unskippable, Outage):
                raise
            except DataError as error:  # it comes again in the shard's turn, where it can be skipped
                errors.append(error)
                if len(errors) == _DAMAGED_AT_FIRST:
                    break
                continue
            if rows.example is not None:
                self._keep(url, state[-1], None, rows)
                return state, rows
        if errors:
            raise errors[0]
        return state, rows

    def finder(self, epoch: Epoch) -> Finder:
        held: dict[str, Rows] = {}

        def find(shard: str, key: Any) -> Any:
            if (rows := held.get(shard)) is None:
                if len(held) == _HELD_BY_A_LANE:
                    del held[next(iter(held))]
                rows = held[shard] = self._rows_of(shard, epoch)
            number = rows.number(key)
            return None if number is None else rows.take([number])[0]

        return find

    def _rows_of(self, shard: str, epoch: Epoch) -> Rows:
        if (url := self._by_shard.get(shard)) is None:
            raise Unskippable("it is not known which shard this is", file=shard, fix="join before the Mix")
        self._held()
        with _reading[hash(url) % len(_reading)]:  # or the lanes of a shard's parts would each read it
            kept_version, kept_epoch, rows = self._kept.get(url, (None, None, None))
            is_known = kept_epoch is epoch and not is_local(url)  # a server is asked once in a pass
            version = kept_version if is_known else self._version(url)
            if rows is None or version != kept_version:
                rows = self._kind.read_one(url)
                self._check_labels(rows)
            self._keep(url, version, epoch, rows)
        return rows

    def _keep(self, url: str, version: object, epoch: Epoch | None, rows: Rows) -> None:
        with _keeping:
            if url in self._kept:
                self._kept_bytes -= self._kept.pop(url)[2].nbytes
            self._kept[url] = version, epoch, rows
            self._kept_bytes += rows.nbytes
            while self._kept_bytes > KEPT_BYTES:
                self._kept_bytes -= self._kept.popitem(last=False)[1][2].nbytes

    def _name_for(self, shard: str | None) -> str:
        return redact(self._by_shard.get(shard or "", "the shard's own file"))

    def files_of_shards(self) -> list[str]:
        return self._urls

    def version(self) -> str | None:
        return _digest(self._versions(self._urls))


def _digest(versions: list[Any]) -> str | None:
    if any(isinstance(version, NoVersion) for _, version in versions):
        return None
    return hashlib.sha256(repr(versions).encode()).hexdigest()


def files_of(pattern: str, shards: list[str]) -> dict[str, str]:
    """By each shard's name, its side's URL."""
    owners: dict[str, str] = {}
    for shard in shards:
        name = shard.rpartition(" ")[2] if is_pipe(shard) else basename(shard.replace(os.sep, "/"))
        stem = _EXTENSION.sub("", name, count=1)
        url = pattern.replace(STEM, quote(stem) if is_http(pattern) else stem)
        if owners.setdefault(url, shard) != shard:
            raise ValueError(
                f"The shards {redact(owners[url])} and {redact(shard)} would share the side {redact(url)}. "
                "Join each folder's shards with their own side, and put the results in an fd.Mix."
            )
    return {shard: url for url, shard in owners.items()}
