"""Tells that a user has changed nothing since workers were forked, or since batches were made ahead.

It never guesses. What is too large to read whole, or cannot be looked into, counts as changed.
"""

from __future__ import annotations

import functools
import io
import logging
import marshal
import math
import mmap
import os
import re
import sys
import types
from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import filterfalse, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from flash_data.cache.key import GENERATORS, Walker
from flash_data.core.reader import Reader, readers_in
from flash_data.errors import Unkeyable
from flash_data.support.files import version_of
from flash_data.support.optional import comes_from, is_instance, is_ours
from flash_data.support.seeding import is_library

log = logging.getLogger("flash_data")
# Beyond these, looking would take longer than starting workers does.
MOST_BYTES = 32 << 20
MOST_OBJECTS = 20_000
_MANY, _MEASURED = 64, 8  # items that make a container long, and those that its size is guessed from
_LEAD_EVERYWHERE = frozenset({"Trainer", "Run", "Engine"})
_LOOK_UP_BY_TEXT = frozenset({"globals", "eval", "exec", "__import__"})
# The kernel counts a worker's reads, but not a file that is mapped, or only looked for.
_FILE_FUNCTION = re.compile(
    r"(^|_|im)(read|load|open)(_|$)|exists|is_?(file|dir)|^l?stat$|get(size|[mc]time)|^access$|"
    r"mmap|memory_map|from_file|decode_image"
)
_CACHED_FUNCTION = type(functools.cache(abs))


class UsersState(NamedTuple):
    """
    Attributes:
        objects: A digest of all that users' code can reach.
        looks_outside: It holds shared memory or a mapped file, or names a function that looks at files.
    """

    objects: bytes
    looks_outside: bool


def state_of(*roots: object) -> UsersState | None:
    """None where it cannot be known."""
    walker = _StrictWalker()
    try:
        walker.add(roots)
    except Unkeyable as error:
        log.debug("Changes between epochs cannot be told, because your objects hold %s.", error)
        return None
    return UsersState(walker.state.digest(), walker.looks_outside)


def surroundings() -> object:
    """Settings of the whole process, which a forked one would not follow. It holds no secret."""
    variables = getattr(os.environ, "_data", os.environ)  # which need not be decoded
    with suppress(OSError):  # the working folder may be gone
        return hash(frozenset(variables.items())), os.getcwd(), torch.get_default_dtype()
    return None


class _StrictWalker(Walker):
    """Also covers what a cache's key leaves out, because another run would have it anew."""

    stateless = (*Walker.stateless, *GENERATORS)  # generators are seeded for each sample

    def __init__(self) -> None:
        super().__init__()
        self.looks_outside = False
        self._bytes = 0

    def add(self, value: Any) -> None:
        if type(value) in (str, bytes, bytearray, memoryview):
            self._spend(len(value))
        if self._values > MOST_OBJECTS:
            raise Unkeyable("too many objects")
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType) and not is_ours(value):
            self.looks_outside |= bool(_FILE_FUNCTION.search(value.__name__))
        super().add(value)

    def _spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MOST_BYTES:
            raise Unkeyable("too much data")

    def _follows(self, module: str | None) -> bool:
        return super()._follows(module) or not is_library(module)  # a user's package may be named `datasets`

    def _summary(self, value: Any) -> tuple[object, ...] | None:
        if isinstance(value, np.memmap) and value.mode != "c":
            self.looks_outside = True
            self.put(version_of(str(value.filename)))
        elif isinstance(value, np.ndarray | torch.Tensor):
            self._spend(math.prod(value.shape) * value.dtype.itemsize)
            if isinstance(value, torch.Tensor) and not value.is_cpu:
                raise Unkeyable("a tensor on a device")
            self.looks_outside |= _is_shared(value)
        elif type(value) in (list, tuple, dict, set) and len(value) >= _MANY:
            return self._long(value)
        return None

    def _long(self, container: Any) -> tuple[object, ...] | None:
        """Plain values are read many times as fast by marshal."""
        is_large = _plain_size(container) > MOST_BYTES
        if is_large and len(container) > MOST_OBJECTS:
            raise Unkeyable("too much data")
        with suppress(ValueError):  # it holds objects
            return None if is_large else (marshal.dumps(container, 2),)
        return None

    def _source(self, reader: Reader) -> None:
        """Of our own sources only what users may set. A cache's key would look at all their files."""
        for layer in readers_in(reader):
            self.add(getattr(layer, "function", None))
            owner = layer.owner()
            if not isinstance(owner, Reader):
                self.add(type(owner))
                self._attributes(type(owner), _settable(owner))

    def _object(self, value: Any) -> None:
        kind = type(value)
        leads_everywhere = kind.__name__ in _LEAD_EVERYWHERE and not self._follows(kind.__module__)
        if leads_everywhere or _is_handle(value):
            raise Unkeyable(f"a {kind.__name__}")
        if is_instance(value, "multiprocessing.sharedctypes", "SynchronizedBase"):
            self.looks_outside = True
            self.add(bytes(value.get_obj()))
            return
        if kind is _CACHED_FUNCTION:
            self.put(value.cache_info().currsize)
        if self._follows(kind.__module__) and not is_ours(kind.__getstate__):
            self.add(object.__getstate__(value))  # a fork also copies what its pickle leaves out
        super()._object(value)

    def _attributes(self, kind: type, values: Mapping[Any, Any], left_out: Container[str] = ()) -> None:
        is_transform = kind.__module__.startswith("albumentations.")  # which notes each call's draws
        kept = {name: value for name, value in values.items() if not (is_transform and name == "params")}
        super()._attributes(kind, kept, left_out)

    def _globals(
        self, code: types.CodeType, scope: Mapping[str, Any], names: dict[str, bool], modules: set[str]
    ) -> None:
        self.looks_outside |= any(map(_FILE_FUNCTION.search, names))
        if "import_module" in names or names.keys() >= {"sys", "modules"}:
            raise Unkeyable("a module that is found by its name")
        for name in (name for name, is_global in names.items() if is_global):
            if name in scope:
                self._variable(code, name, scope[name])
            elif name in _LOOK_UP_BY_TEXT:
                raise Unkeyable(f"a call of {name}")

    def _imported(self, name: str, level: Any, members: Any, module: str) -> None:
        package = module.rsplit(".", level)[0] if level else ""
        name = ".".join(filter(None, (package, name)))
        if self._follows(name) or name == "linecache":
            self.add(sys.modules.get(name))

    def _module(self, name: str) -> None:
        if name == "linecache":
            raise Unkeyable("a cache of files")
        self.put(name)
        if self._follows(name) and name in sys.modules:
            scope = vars(sys.modules[name])
            self.add({name: value for name, value in scope.items() if not name.startswith("__")})


def _plain_size(value: Any, depth: int = 4) -> int:
    """About how much marshal would copy of it. Long containers count by their first items."""
    if type(value) in (list, tuple, dict, set) and value and depth:
        some = list(islice(value.values() if type(value) is dict else value, _MEASURED))
        return sum(_plain_size(item, depth - 1) for item in some) * len(value) // len(some)
    if type(value) in (str, bytes):
        return len(value)
    return value.nbytes if issubclass(type(value), np.ndarray) else 8


def _is_shared(array: Any) -> bool:
    """Whether workers would see a change at once, even one that is undone before the next epoch."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array.is_shared() if isinstance(array, torch.Tensor) else isinstance(array, memoryview | mmap.mmap)


def _is_handle(value: Any) -> bool:
    """Whether it keeps a part of something outside, which pickles by its name alone."""
    is_lazy_image = isinstance(value, Image.Image) and getattr(value, "fp", None) is not None
    is_library_handle = comes_from(value, "h5py", "multiprocessing.shared_memory")
    return isinstance(value, io.IOBase) or is_lazy_image or is_library_handle


def _settable(source: object) -> dict[str, Any]:
    """A source's attributes, without those in which our classes keep what they have found out."""
    state: Any = object.__getstate__(source) or {}
    attributes = {**(state[0] or {}), **state[1]} if type(state) is tuple else state  # with slots
    bases = type(source).__mro__
    ours = _names_in(tuple(filter(is_ours, bases))) - _names_in(tuple(filterfalse(is_ours, bases)))
    return {
        name: value
        for name, value in attributes.items()
        if not name.startswith("_") or not (is_ours(type(source)) or name in ours)
    }


def _names_in(classes: tuple[type, ...]) -> set[str]:
    members = [member for kind in classes for member in vars(kind).items()]
    codes = [member.__code__ for _, member in members if isinstance(member, types.FunctionType)]
    return {name for name, _ in members} | {name for code in codes for name in code.co_names}
