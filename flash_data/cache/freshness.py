"""Notices that a cache's samples would now come out otherwise: by changed objects or files, or by chance."""

from __future__ import annotations

import hashlib
import json
import marshal
import math
import os
import random
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from flash_data.cache.entries import Decoder, encode
from flash_data.cache.key import GENERATORS, Unkeyable, Walker, sampled, value_digest
from flash_data.cache.storage import is_cache
from flash_data.cache.store import NOT_A_SAMPLE, Store
from flash_data.core.reader import IndexedReader, Reader, leaves, sides_in
from flash_data.errors import DataError
from flash_data.io.urls import is_local
from flash_data.sources.derived.mapped import users_objects
from flash_data.support import locks
from flash_data.support.files import are_unchanged, versions_of
from flash_data.support.optional import comes_from
from flash_data.support.seeding import GLOBAL_GENERATORS, Generator, owned_generators, snapshot

MOST_BYTES = 16 << 20  # of all arrays, or one container. Reading more in each epoch would undo the gain.
_SMALL_BYTES = 16 << 10
_MANY, _MEASURED = 64, 8  # items that make a container large, and those that its size is guessed from
FEW_SAMPLES = 1000
_TIMES_AS_LONG = 50  # the time between two looks at many files, against that of a look
PROBED_SAMPLES = 8
_TRIALS, _TRIAL_SECONDS, _FEWEST_ROUNDS = 4096, 1.0, 4
_FILES = encode({"files": ""}).layout

State = dict[str, bytes]
Step = Literal["read", "load"]
_watches: weakref.WeakSet[ObjectWatch] = weakref.WeakSet()
_watching = locks.Lock()
_setting_profile = locks.Lock(during_forks=True)  # a fork would copy Python's mark that one is being set


def data_files(paths: set[str]) -> list[str]:
    """Without the files of a cache below, which change as it fills."""
    return [path for path in paths if not is_cache(Path(path)) and not is_cache(Path(path).parent)]


def add_files(store: Store, paths: set[str], max_bytes: int | None) -> bool:
    versions = versions_of(data_files(paths))
    if not versions:
        return True
    entry = encode({"files": json.dumps(versions)})
    return store.put(np.frombuffer(entry.digest(), np.uint64) | NOT_A_SAMPLE, [entry], max_bytes)


def files_are_unchanged(store: Store) -> bool:
    found = store.find(store.ids_with(_FILES))
    decoder = Decoder(share=False)
    if not found.present.all():
        return False
    for segment, offset in zip(found.segments.tolist(), found.offsets.tolist(), strict=True):
        note = decoder.one(found.data[segment], offset, _FILES)
        if not are_unchanged(json.loads(note["files"])):
            return False
    return True


class ObjectWatch:
    """Follows users' objects. What loading itself changes, such as a counter or a handle, does not count."""

    def __init__(self, users: Sequence[object]) -> None:
        self._users = users
        self._state = self._now()
        self._changed_by_loading: set[str] = set()
        self._studied: set[Step] = set()
        self._has_loaded = False
        with _watching:
            _watches.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with _watching:
            _watches.add(self)

    def has_changed(self) -> bool:
        """Since this was last asked."""
        before, self._state = self._state, self._now()
        changed = _differences(before, self._state)
        if self._has_loaded:
            changed -= self._changed_by_loading
        self._studied.clear()
        self._has_loaded = False
        return bool(changed)

    @contextmanager
    def loading(self, step: Step) -> Iterator[None]:
        """Learns from the first time that a step succeeds in a pass. Each step runs other code of users."""
        with _watching:  # other threads wait, or what they change would be in `before` already
            before = None if step in self._studied else self._now()
            self._studied.add(step)
        if before is None:
            yield
            return
        try:
            yield
        except BaseException:
            self._studied.discard(step)
            raise
        finally:
            self._learn(_differences(before, self._now()))

    def _learn(self, changed: set[str]) -> None:
        own = set(map(id, self._users))
        with _watching:
            for watch in _watches:  # several caches may share one transform
                if not own.isdisjoint(map(id, watch._users)):
                    watch._has_loaded = True
                    watch._changed_by_loading |= changed

    def _now(self) -> State:
        if not self._users:
            return {}
        walker = _StateWalker()
        walker.add(tuple(self._users))
        walker.add_environment()
        return {name: part.digest() for name, part in walker.parts.items()}


class FileWatch:
    """Follows the local files of built-in sources, and the files that users' code has opened."""

    def __init__(self, source: Reader) -> None:
        self._leaves = [leaf for leaf in leaves(source) if not leaf.traits().user_code]
        self._due = 0.0
        with self._timed():
            self._versions = self._now()

    def has_changed(self, store: Store) -> bool:
        if time.monotonic() < self._due and len(store) > FEW_SAMPLES:
            return False
        with self._timed():
            before, self._versions = self._versions, self._now()
            return before != self._versions or not files_are_unchanged(store)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Looking at many files must stay a small part of the run."""
        start = time.monotonic()
        yield
        self._due = start + _TIMES_AS_LONG * (time.monotonic() - start)

    def _now(self) -> list[bytes]:
        versions = []
        for leaf in self._leaves:
            with suppress(Unkeyable, DataError, OSError):  # loading reports a file that has gone
                if _has_local_files(leaf):
                    versions.append(value_digest(leaf.cache_key()))
        return versions


class SideWatch:
    """Follows the sides of joins. It never puts a look off, since a join follows its side in every pass."""

    def __init__(self, source: Reader) -> None:
        self._sides = sides_in(source)
        self._versions = self._now()

    def has_changed(self) -> bool:
        before, self._versions = self._versions, self._now()
        return before != self._versions or None in before

    def _now(self) -> list[str | None]:
        return [side.version() for side in self._sides]


def _has_local_files(leaf: Any) -> bool:
    if isinstance(leaf, IndexedReader):
        file = leaf.locate(0)[0] if len(leaf) else None
    else:
        file = next((shard.name for shard in leaf.shards()), None)
    return file is not None and is_local(file) and os.path.exists(file)


def _differences(one: State, other: State) -> set[str]:
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


class _StateWalker(Walker):
    """Keeps a digest for each attribute and variable. The states of generators do not count."""

    stateless = (*Walker.stateless, *GENERATORS)

    def __init__(self) -> None:
        super().__init__(lenient=True)
        self.parts: defaultdict[str, Any] = defaultdict(hashlib.sha256)
        self._name = ""
        self.state = self.parts[self._name]
        self._counts = Counter[str]()
        self._bytes_left = MOST_BYTES

    def _named(self, name: str, value: object) -> None:
        outer = self._name
        self._name, self.state = name, self.parts[name]
        try:
            self.add(value)
        finally:
            self._name, self.state = outer, self.parts[outer]

    def _label(self) -> object:
        """One that stays the same when another attribute gains an object."""
        self._counts[self._name] += 1
        return self._name, self._counts[self._name]

    def _source(self, reader: Reader) -> None:
        users = users_objects(reader)
        if any(each is reader.owner() for each in users):
            super()._source(reader)
        else:  # a built-in source's key would look at all its files
            self.add(tuple(users))

    def _may_read(self, size: int) -> bool:
        if size > max(self._bytes_left, _SMALL_BYTES):
            return False
        self._bytes_left -= size
        return True

    def _summary(self, value: Any) -> tuple[object, ...] | None:
        if isinstance(value, np.ndarray | torch.Tensor):
            if self._may_read(math.prod(value.shape) * value.dtype.itemsize):
                return None
            writes = value._version if isinstance(value, torch.Tensor) and not value.is_inference() else None
            return sampled(value, fewest=1), writes
        if comes_from(value, "pyarrow", exactly=True) and hasattr(value, "take"):
            if self._may_read(value.nbytes):
                return None
            rows = range(0, len(value), len(value) // _MANY + 1)
            return value.nbytes, [value.slice(row, 1).to_pylist() for row in rows]
        if type(value) not in (list, tuple, dict) or len(value) < _MANY:
            return None
        with suppress(ValueError):  # it holds objects. Plain values are read many times as fast like this.
            some = list(islice(value.items() if type(value) is dict else value, _MEASURED))
            if len(marshal.dumps(some, 2)) * len(value) <= MOST_BYTES * _MEASURED:
                return (marshal.dumps(value, 2),)
            return sampled(value, fewest=_MANY)
        return sampled(value)


def _set_profile(function: Callable[..., None] | None) -> None:
    with _setting_profile:  # Python 3.11 raises if two threads are at it
        sys.setprofile(function)


class RepeatCheck:
    """One for each cached source and process.

    Args:
        roots: The users' objects that take part in loading.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots = roots
        self._generators: list[Generator] | None = None
        self._tried = self._traced = self._makes_generators = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RepeatCheck, (self._roots,)

    def states(self) -> list[object]:
        """Those of all generators that loading may draw from."""
        if not self._roots:
            return []
        if self._generators is None:
            self._generators = [*GLOBAL_GENERATORS.values(), *owned_generators(*self._roots).values()]
        return list(map(snapshot, self._generators))

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Sees the first load make a generator, as `default_rng()` does, which leaves no state behind."""
        if self._traced or not self._roots or sys.getprofile() is not None:
            yield
            return

        def trace(frame: Any, *_: Any) -> None:
            if frame.f_globals is vars(random):
                self._makes_generators = True

        self._traced = True
        _set_profile(trace)
        try:
            yield
        finally:
            _set_profile(None)

    def has_drawn(self, before: list[object]) -> bool:
        return self._makes_generators or self.states() != before

    def repeats(
        self, load: Callable[[int], list[bytes]], digests: Iterable[bytes], before: list[object], probed: int
    ) -> bool:
        """Whether the samples come out the same again. `load` gives the digests of so many first ones."""
        drew = self.has_drawn(before)
        first = list(islice(digests, None if drew else probed))
        if not first:
            return True
        rounds = max(_FEWEST_ROUNDS, _TRIALS // len(first)) if drew and not self._tried else 1
        deadline = time.monotonic() + _TRIAL_SECONDS
        for done in range(rounds):
            if first != load(len(first)):
                return False
            if done >= _FEWEST_ROUNDS and time.monotonic() > deadline:
                break
        self._tried |= drew
        return True
