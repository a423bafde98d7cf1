"""Which store a cached source uses."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import uuid
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.cache.entries import Entry
from flash_data.cache.freshness import (
    PROBED_SAMPLES,
    FileWatch,
    ObjectWatch,
    SideWatch,
    Step,
    add_files,
    files_are_unchanged,
)
from flash_data.cache.key import Preparation, Unkeyable, cache_key, our_code
from flash_data.cache.storage import open_folder, open_memory
from flash_data.cache.store import NOT_A_SAMPLE, Found, Store
from flash_data.core.reader import Reader
from flash_data.errors import DataError
from flash_data.io.local import HAS_MEMORY_FILES
from flash_data.sources.derived.mapped import Filtered, Mapped, users_objects
from flash_data.sources.derived.wrapper import layers
from flash_data.support.randomness import key_of

logger = logging.getLogger("flash_data")


class _LastStore(NamedTuple):
    key: str
    name: str
    store: Store


# By a living source's id, then by the preparation's name. Sources need not be hashable.
_last_stores: dict[int, dict[str, _LastStore]] = {}


class Section:
    """The ids of one cached source, whose copies share this object, in a store that may hold others' too.

    Attributes:
        full: There is no point in storing more.
        reading_probed: Its records have been seen to repeat.
    """

    def __init__(self, place: Place, max_bytes: int | None, number: int | None = None) -> None:
        self.place = place
        self._max_bytes = max_bytes
        self._alone = number is None
        self.full = self.reading_probed = False
        self._salt = np.uint64(0 if number is None else key_of("section", number)) & ~NOT_A_SAMPLE
        self._stored = 0
        self._renewals = place.renewals

    def successor(self, source: Reader, preparation: Preparation | None, key: str | None) -> Section:
        """For one that other code has pickled, as in a checkpoint. Its files need not be on this machine."""
        old = vars(self.place)
        folder = old.get("folder", old.get("_folder"))
        try:
            place = Place(source, preparation, folder and folder.parent, key)
        except (OSError, ValueError, DataError):
            place = Place(source, preparation, None, key)
        return Section(place, self._max_bytes)

    def follow_place(self) -> bool:
        """True, once, if the place has moved to another store."""
        if self._renewals == self.place.renewals:
            return False
        self._renewals = self.place.renewals
        self.full = self.reading_probed = False
        self._stored = 0
        return True

    def stored(self) -> int:
        """How many samples it is known to hold."""
        if self._alone and self._stored < PROBED_SAMPLES:  # more is never asked, and looking is a system call
            self._stored = len(self.place.store)
        return self._stored

    def find(self, ids: np.ndarray) -> Found:
        return self.place.store.find(ids ^ self._salt)

    def has(self, ids: np.ndarray) -> np.ndarray:
        return self.place.store.has(ids ^ self._salt)

    def put(self, ids: np.ndarray, entries: Sequence[Entry]) -> bool:
        self._stored += int((ids < NOT_A_SAMPLE).sum())
        return self.place.store.put(ids ^ self._salt, entries, self._max_bytes)

    def note_files(self, paths: set[str]) -> bool:
        """Call before storing the samples that were made from these files. False if there is no room."""
        return not self.place.watches_files or add_files(self.place.store, paths, self._max_bytes)


class SharedMemory(str):
    """Stands for "memory" where the sources of a Mix are cached, to give them one store."""

    def __new__(cls, *_: Any) -> SharedMemory:
        return super().__new__(cls, "memory")

    def __init__(
        self, mix: Reader, preparation: Preparation | None, key: str | None, max_bytes: int | None
    ) -> None:
        self._place = functools.cache(lambda: Place(mix, preparation, None, key))
        self._max_bytes = max_bytes
        self._numbers = itertools.count()

    def section(self) -> Section:
        return Section(self._place(), self._max_bytes, next(self._numbers))


class Place:
    """Finds a source's store, and opens it again after pickling."""

    is_outdated = False
    renewals = 0

    def __init__(
        self, source: Reader, preparation: Preparation | None, folder: Path | None, key: str | None
    ) -> None:
        self._source, self._preparation = source, preparation
        self._given_key = key
        self._root = folder
        self._description = describe(source, preparation)
        self.users = users_objects(source)
        if preparation is not None and preparation.user_code:
            self.users.append(preparation)
        self.watches_files = bool(self.users) and key is None
        self._process = os.getpid()
        self._objects = ObjectWatch(self.users)
        self._files = FileWatch(source) if key is None else None
        self._sides = SideWatch(source)
        self._find_store()
        self._pass_on_memory(take_over=True)

    def _find_store(self) -> None:
        self._name = uuid.uuid4().hex  # nothing outside this source and its workers can know it
        # A temporary folder may outlive a killed job, so it must not get a name that the next works out too.
        self._settled = self._root is not None or not HAS_MEMORY_FILES
        self.folder: Path | None = None
        if self._root is None:
            self.store = self._open()
            self.meet_ranks()
            return
        key = self._disk_key()
        while True:  # other jobs may be using a stale cache, so its successor gets another name
            self.folder = self._root / key
            self.store = self._open()
            if files_are_unchanged(self.store):
                return
            key = cache_key(given=key)

    def renew(self, below_moved: bool) -> bool:
        """Before a pass: move to another store if the dataset, a transform or a file has changed."""
        files_changed = self._files is not None and self._files.has_changed(self.store)
        files_changed |= self._sides.has_changed()
        if not (self._objects.has_changed() or files_changed or below_moved):
            return False
        old = self.store
        self.renewals += 1
        self._find_store()
        self._pass_on_memory(take_over=False)
        if len(old) and not len(self.store):
            logger.warning("The cache of %s is filled again, as its data or code changed.", self._description)
        return True

    def loading(self, step: Step) -> AbstractContextManager[None]:
        """Surrounds users' code. What that changes in a worker's copy is never seen."""
        return self._objects.loading(step) if self._process == os.getpid() else nullcontext()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "store": None, "code": our_code()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.is_outdated = state.get("code") != our_code()
        if not self.is_outdated:
            self.store = self._open()

    def meet_ranks(self) -> None:
        """Move an empty memory cache to a name that the job's other ranks work out too."""
        if self._settled:
            return
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not distributed and os.environ.get("WORLD_SIZE", "1") == "1":
            return  # Lightning may yet start ranks
        self._settled = True
        if len(self.store) or torch.utils.data.get_worker_info() is not None:
            return
        try:
            name = self._key()
        except Unkeyable as error:
            logger.warning(
                "Each rank keeps its own memory cache, because the data or a transform holds %s. "
                "To share one, name it with cache_key= (in Source.cache: key=).",
                error,
            )
            return
        job = key_of(os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", ""), self.renewals)
        self._name = f"{job:x}-{name}"
        self.store = self._open()

    def _pass_on_memory(self, take_over: bool) -> None:
        """A DataModule makes new loaders for each call. They take over the last ones' memory."""
        if self._root is not None or self._preparation is None:
            return
        try:
            key = self._key()
        except Unkeyable:
            key = self._key(or_else="")
        owner = _unmapped(self._source).owner()
        if id(owner) not in _last_stores:
            weakref.finalize(owner, _last_stores.pop, id(owner), None)
        stores = _last_stores.setdefault(id(owner), {})
        last = stores.get(self._preparation.name)
        if take_over and last is not None and last.key == key and files_are_unchanged(last.store):
            self._name, self.store = last.name, last.store
        stores[self._preparation.name] = _LastStore(key, self._name, self.store)

    def _key(self, or_else: str | None = None) -> str:
        given = or_else if self._given_key is None else self._given_key
        if given is not None:
            given = f"{given} {self._source.fingerprint()}"
        return cache_key(self._source, self._preparation, given=given)

    def _disk_key(self) -> str:
        try:
            return self._key()
        except Unkeyable as error:
            raise ValueError(
                f"Cannot tell when the cache of {self._description} goes stale, because the data or a "
                f'transform holds {error}. Pass a name, such as cache_key="v1" (in Source.cache: key="v1"), '
                "and change it whenever the data changes."
            ) from error

    def _open(self) -> Store:
        return open_memory(self._name) if self.folder is None else open_folder(self.folder, self._description)


def _unmapped(reader: Reader) -> Reader:
    """A DataModule applies its `transform` anew for each loader."""
    return _unmapped(reader.inner) if isinstance(reader, Mapped) else reader


def describe(reader: Reader, preparation: Preparation | None) -> str:
    functions = [layer.function for layer in layers(reader) if isinstance(layer, Mapped | Filtered)]
    steps = [getattr(function, "__name__", type(function).__name__) for function in functions]
    owner = layers(reader)[-1].owner()
    steps.append(type(vars(owner).get("dataset", owner)).__name__)
    steps.reverse()
    if preparation is not None:
        steps.append(preparation.name)
    return " > ".join(steps)
