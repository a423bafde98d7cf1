"""Finds and seeds the global generators and users' own, so that users' random code is reproducible."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from flash_data.support.randomness import key_of

Generator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator

_LOOKED_AT = 64  # items of a long container, which is mostly data
_DEEPEST = 32
_SPREAD = 0x9E3779B97F4A7C15F39CC0605CEDC835  # odd, so that no two seeds give one state
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, np.ndarray, torch.Tensor})
_SEQUENCES = (list, tuple, deque)
# The code of these packages draws from the global generators, or from those that its instances hold.
_LIBRARIES = sys.stdlib_module_names | {
    *("albumentations", "cv2", "datasets", "flash_data", "fsspec", "h5py", "lightning", "numba", "numpy"),
    *("pandas", "PIL", "pyarrow", "pytorch_lightning", "scipy", "skimage", "sklearn", "timm", "torch"),
    *("torchvision", "transformers"),
    "_pytest",  # in a test's module each `assert` names it, and it leads to all the other tests
}
# A closure often holds the model. Its Trainer leads to everything else, but takes no part in loading.
_NOT_ENTERED = (
    "pytorch_lightning.trainer",
    "lightning.pytorch.trainer",
    "flash_data.lightning.run",
    *("concurrent.", "logging", "multiprocessing.", "pathlib", "socket", "threading", "urllib3."),
)
T = TypeVar("T")
_MOST_FOR_EACH_SAMPLE = 64
_SEARCHED_AFTER = (1, 32, 1024)  # batches, since some generators are made on first use
GLOBAL_GENERATORS: dict[str, Generator] = {
    "python": random.random.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.random.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}
_DEAR_TO_SEED = frozenset({"python", "numpy"})


def owned_generators(*roots: object) -> dict[str, Generator]:
    """The generators that the roots' code can reach, each by a path that is the same in every process."""
    shared = {id(generator) for generator in GLOBAL_GENERATORS.values()}
    shared.add(id(np.random.get_bit_generator()))  # type: ignore[attr-defined]
    found = reachable(roots, _is_generator)
    return {path: generator for path, generator in found.items() if id(generator) not in shared}


def _state_of(generator: Generator) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def snapshot(generator: Generator) -> object:
    """Its state, in a form that `==` compares."""
    return _comparable(_state_of(generator))


def _comparable(state: Any) -> object:
    if isinstance(state, dict):
        return list(map(_comparable, state.values()))
    return np.asarray(state).tobytes() if isinstance(state, np.ndarray | torch.Tensor) else state


@contextmanager
def restoring_generators(generators: Iterable[Generator] = GLOBAL_GENERATORS.values()) -> Iterator[None]:
    """Keeps the model's own random numbers the same whether or not batches are made in its process."""
    states = [(generator, _state_of(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            _set_state(generator, state)


def reseed(generator: Generator, seed: int) -> None:
    """In place, since other objects may hold it too. The seed has up to 64 bits."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(seed >> 32)
        except TypeError:  # it was made around another algorithm than its usual one
            bits = generator._bit_generator
            reseed(bits, seed)
            generator.set_state(dict(bits.state))  # drops the normal draw that it may have kept
    elif type(generator) is np.random.PCG64:  # the usual one, for which this is ten times as fast
        state: Any = {"state": seed * _SPREAD % (1 << 128), "inc": _SPREAD}
        generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        generator.manual_seed(seed)


def _is_generator(value: object) -> bool:
    if isinstance(value, torch.Generator):
        return value.device.type == "cpu"
    return isinstance(value, Generator) and not isinstance(value, random.SystemRandom)


def reachable(roots: tuple[object, ...], is_wanted: Callable[[object], bool]) -> dict[str, Any]:
    """The wanted objects in attributes, containers, closures, and the globals that users' code names."""
    found: dict[str, Any] = {}
    seen: dict[int, object] = {}  # holds each, so that its id is not used again

    def visit(value: Any, path: str, depth: int) -> None:
        if depth > _DEEPEST:
            return
        seen[id(value)] = value
        if type(value) in weakref.ProxyTypes:  # a dead one raises at any look
            return
        if is_wanted(value):
            found[path] = value
            return
        visit_all(_parts(value), path, depth)
        if isinstance(value, (dict, *_SEQUENCES)):
            before = len(found)
            visit_all(_some_items(value), path, depth)
            if len(found) > before and len(value) > _LOOKED_AT:
                visit_all(_items(value), path, depth)

    def visit_all(parts: Iterable[tuple[object, object]], path: str, depth: int) -> None:
        for name, part in parts:
            is_empty = type(part) in (dict, OrderedDict, list, set) and not part  # a module has many
            if not is_empty and type(part) not in _PLAIN and id(part) not in seen:
                visit(part, f"{path}.{name}", depth + 1)

    visit_all(enumerate(roots), "", 0)
    return found


def _items(container: Any) -> Iterator[tuple[object, object]]:
    """Read through the built-in class, as a subclass may load its items."""
    if isinstance(container, dict):
        for place, (key, item) in enumerate(list(dict.items(container))):
            yield key if isinstance(key, str) else place, item
    else:
        kind: Any = next(kind for kind in _SEQUENCES if isinstance(container, kind))
        yield from enumerate(list(kind.__iter__(container)))


def _some_items(container: Any) -> list[tuple[object, object]]:
    if len(container) <= _LOOKED_AT:
        return list(_items(container))
    if isinstance(container, dict):
        some = list(_items(dict(islice(dict.items(container), _LOOKED_AT))))
    elif type(container) in (list, tuple):
        step = len(container) // _LOOKED_AT
        some = [(place, container[place]) for place in range(0, len(container), step)]
    else:
        return []
    # Of many dicts or lists, the first shows what they hold.
    return some[:1] + [(name, item) for name, item in some if type(item) not in (dict, list, tuple)]


def _parts(value: Any) -> list[tuple[str, object]]:
    kind = type(value)
    if kind in (dict, list, tuple, ModuleType) or str(kind.__module__).startswith(_NOT_ENTERED):
        return []
    if isinstance(value, np.random.Generator):
        return [("bits", value.bit_generator)]
    if kind is FunctionType:
        return _used_by(value)
    if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property, functools.partial):
        names = ("__self__", "__func__", "fget", "func", "args", "keywords")
        return [(name, getattr(value, name, None)) for name in names]
    if isinstance(value, type):
        owners = [base for base in value.__mro__ if not is_library(base.__module__)]
        return [item for base in owners for item in list(vars(base).items())]
    return [*_attributes(value), ("class", kind)]


def _attributes(value: object) -> list[tuple[str, object]]:
    """Read without the object's own `__getattr__`, which may load data."""
    found = []
    with contextlib.suppress(AttributeError):
        found += object.__getattribute__(value, "__dict__").items()
    for base in type(value).__mro__:
        slots = vars(base).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            with contextlib.suppress(AttributeError):
                found.append((name, object.__getattribute__(value, name)))
    return found


def _used_by(function: FunctionType) -> list[tuple[str, object]]:
    used: list[tuple[str, object]] = [
        ("defaults", function.__defaults__),
        ("keywords", function.__kwdefaults__),
    ]
    used += vars(function).items()
    used += closure_of(function).items()
    home = function.__globals__.get("__name__")
    if is_library(home):
        return used
    # An installed package's code is followed only inside it, or the search would cover all that it imports.
    package = _package(home) if "-packages" in function.__code__.co_filename else None
    names = dict.fromkeys(names_in(function.__code__))
    scopes, entered = [("", function.__globals__)], set()
    for prefix, scope in scopes:
        for name in filter(scope.__contains__, names):
            value = scope[name]
            kind = type(value)
            if not issubclass(kind, ModuleType | type | FunctionType):
                used.append((prefix + name, value))
                continue
            origin = value.__name__ if issubclass(kind, ModuleType) else value.__module__
            if is_library(origin) or package not in (None, _package(origin)) or id(value) in entered:
                continue
            entered.add(id(value))
            if kind is FunctionType:
                used.append((prefix + name, value))
            else:  # as in `settings.rng.random()`
                scopes.append((f"{prefix}{name}.", vars(value)))
    return used


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that it may use."""
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in names_in(part)]
    return [*code.co_names, *inner]


def is_library(module: object) -> bool:
    return _package(module) in _LIBRARIES


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def seed_globals(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch on the CPU, with up to 64 bits."""
    for generator in GLOBAL_GENERATORS.values():
        reseed(generator, seed)


class GlobalGenerators:
    """Python's and NumPy's generators are dear to seed, so only those that the code draws from are.

    The first batch shows which those are. If a later batch draws from another, it is made again with that
    one seeded too. Either way the result is as if all were always seeded.
    """

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._seeded: dict[str, object] | None = {}  # states after seeding, during the first batch

    def seed(self, seed: int) -> None:
        if self._seeded is None:
            torch.default_generator.manual_seed(seed)
            for name in self._used:
                reseed(GLOBAL_GENERATORS[name], seed)
            return
        self._used |= _changed(self._seeded)
        seed_globals(seed)
        self._seeded = _snapshots(_DEAR_TO_SEED)

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which calls `seed` before anything that may draw."""
        if self._seeded is not None:
            self._seeded = {}
            result = work()
            self._used |= _changed(self._seeded)
            self._seeded = None
            return result
        while True:
            idle = _snapshots(_DEAR_TO_SEED - self._used)
            result = work()
            drawn = _changed(idle)
            if not drawn:
                return result
            self._used |= drawn


def _snapshots(names: Iterable[str]) -> dict[str, object]:
    return {name: snapshot(GLOBAL_GENERATORS[name]) for name in names}


def _changed(before: dict[str, object]) -> set[str]:
    return {name for name, now in _snapshots(before).items() if now != before[name]}


class OwnedGenerators:
    """Those that users' objects own. Unless they are seeded, each forked worker repeats the same draws.

    Args:
        roots: The objects whose code makes batches.
        readers: Gives those whose code runs on reading threads of this process, and keeps its generators.
        restores: Put their states back after each batch, since the model may draw from them too.
    """

    def __init__(
        self, roots: tuple[object, ...], readers: Callable[[], tuple[object, ...]], restores: bool
    ) -> None:
        self._roots = roots
        self._readers = readers
        self._restores = restores
        self._found: dict[str, tuple[Generator, int]] = {}
        self._batches = 0

    def seeder(self, seed_others: Callable[[int], None]) -> Callable[[int], None]:
        """What seeds a sample. Mostly there are no generators here, and then they cost nothing."""
        if not 0 < len(self._found) <= _MOST_FOR_EACH_SAMPLE:
            return seed_others

        def seed_both(seed: int) -> None:
            seed_others(seed)
            self._seed_all(seed)

        return seed_both

    def run(self, work: Callable[[], T], seed: int) -> T:
        """Call `work`, which seeds each sample by `seeder`. Very many are seeded only once, here."""
        if not self._batches:
            self._search()
        self._batches += 1
        may_have_more = self._batches in _SEARCHED_AFTER
        result = self._run(work, seed)
        if may_have_more and self._search():
            return self._run(work, seed)
        return result

    def _run(self, work: Callable[[], T], seed: int) -> T:
        if not self._found:
            return work()
        with restoring_generators(generator for generator, _ in self._found.values() if self._restores):
            if len(self._found) > _MOST_FOR_EACH_SAMPLE:
                self._seed_all(seed)
            return work()

    def _seed_all(self, seed: int) -> None:
        for generator, salt in self._found.values():
            reseed(generator, seed ^ salt)

    def _search(self) -> bool:
        """Whether there are new ones."""
        found = owned_generators(*self._roots)
        in_use = owned_generators(*self._readers()).values() if found else ()
        busy = set(map(id, in_use))
        known = self._found.keys()
        self._found = {path: (each, key_of(path)) for path, each in found.items() if id(each) not in busy}
        return not self._found.keys() <= known
