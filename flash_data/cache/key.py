"""A digest of whatever decides some samples' values: data, files, code and arguments.

It is the same in every process. When in doubt it covers more, because a needless miss only costs time.
Our own code counts by its files, installed libraries by version and module, and users' own code by its
bytecode and by all that it refers to. A pickle would name a function without its code, and a source file
would neither exist in a notebook nor say which globals matter.
"""

from __future__ import annotations

import copyreg
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import io
import itertools
import logging
import math
import mmap
import os
import random
import stat
import sys
import threading
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import PIL
import torch

from flash_data.cache.storage import is_cache
from flash_data.core.reader import Readable, Reader, leaves
from flash_data.errors import DataError, Unkeyable
from flash_data.io.patterns import entries
from flash_data.support import host
from flash_data.support.files import LIBRARIES, version_of
from flash_data.support.optional import comes_from, is_instance
from flash_data.support.seeding import closure_of, names_in

MOST_FILES = 250_000
MOST_VALUES = 5_000_000
_DEEPEST = 120
_LARGE, _SAMPLED = 4096, 64  # items that make data large, and how many then stand for it
_LONGEST_PATH = 1024
_ATOMS = frozenset({type(None), bool, int, float, complex, range, type(Ellipsis), torch.dtype, torch.device})
_STATELESS_NAMES = frozenset({"Trainer", "Synchronized", "Lock", "RLock", "tqdm", "Run", "Engine"})
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_WRAPPERS = (staticmethod, classmethod, type(functools.cache(abs)))
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@dataclass(frozen=True)
class Preparation:
    """Deterministic work between a reader and its cache. It must pickle, for worker processes.

    Attributes:
        run: From samples to a list of prepared samples.
        key: Gives whatever decides the result, and is asked again before each pass. A bound method in it
            counts by the part of its object that it can reach.
        name: For messages. Loaders of one source share a memory cache only under the same name.
        user_code: It calls users' Python.
        shares_samples: Nothing writes to the prepared samples, so the cache need not copy them.
    """

    run: Callable[[Sequence[Any]], list[Any]]
    key: Callable[[], object]
    name: str
    user_code: bool
    shares_samples: bool


def cache_key(*parts: object, given: str | None = None) -> str:
    """With a `given` key, files are not looked at, large data is sampled, and the opaque counts by type."""
    walker = Walker(lenient=given is not None)
    walker.put(given, *_versions())
    walker.add(parts)
    walker.add_environment()
    if given is None:
        _NamedFiles(walker).add_all()
    return walker.state.hexdigest()[:32]


def lasting_key(value: object) -> str:
    """A key that upgrades leave alone, for what has a format version of its own."""
    walker = Walker()
    walker.add(host.user())
    walker.add(value)
    walker.add_environment()
    _NamedFiles(walker).add_all()
    return walker.state.hexdigest()[:32]


def key_and_paths(source: Readable) -> tuple[str | None, set[str]]:
    """For a writer: a key without environment variables, if there is one, and the paths that it covers."""
    walker = Walker()
    is_whole = False
    files = _NamedFiles(walker)
    walker.put(*_versions())
    with suppress(Unkeyable):
        walker.add(source)
        is_whole = True
    with suppress(Unkeyable):
        files.add_all()
        if is_whole:
            return walker.state.hexdigest()[:32], files.paths
    return None, files.paths


def _versions() -> tuple[object, ...]:
    libraries = np.__version__, PIL.__version__, str(torch.__version__)
    return host.user(), sys.version_info[:2], our_code(), *libraries


@functools.cache
def our_code() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*")):
        if file.suffix in (".py", ".so", ".pyd"):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def value_digest(value: object) -> bytes:
    """Tells plain values and objects apart by their content."""
    walker = Walker()
    walker.add(value)
    return walker.state.digest()[:8]


class Walker:
    """Digests values and code. With `lenient`, what cannot be looked into counts by its type.

    Attributes:
        texts: Those among the values, any of which may name a file or an environment variable.
        constants: Those in users' code that may be a path, or a part of one.
        roots: The folders of users' modules that look at their own `__file__`.
    """

    stateless: tuple[type, ...] = (type(threading.Lock()), logging.Logger, os._Environ)

    def __init__(self, lenient: bool = False) -> None:
        self.state = hashlib.sha256()
        self.texts: dict[str, None] = {}  # dicts, for a fixed order
        self.constants: dict[str, None] = {}
        self.roots: dict[str, None] = {}
        self._lenient = lenient
        self._seen: dict[int, tuple[object, object]] = {}  # holds the object too, so its id is not reused
        self._methods: set[tuple[int, int]] = set()
        self._variables: set[str] = set()  # all texts in users' code
        self._reads_environment = False
        self._values = self._depth = 0

    def add_environment(self) -> None:
        if self._reads_environment:
            for name in sorted(os.environ):
                if name in self.texts or name in self._variables:
                    self._named(f"${name}", os.fsencode(os.environ[name]))

    def _named(self, name: str, value: object) -> None:
        """Adds an attribute or a variable."""
        self.put(name)
        self.add(value)

    def _follows(self, module: str | None) -> bool:
        """Whether a module's code is looked into."""
        return _is_users(module)

    def _label(self) -> object:
        """Stands for an object where it comes again."""
        return len(self._seen)

    def _summary(self, value: Any) -> tuple[object, ...] | None:
        """What stands for large data, or None."""
        return sampled(value) if self._lenient else None

    def put(self, *plain: Any) -> None:
        self.state.update(ascii(plain).encode())

    def add(self, value: Any) -> None:
        reader = None
        if isinstance(value, Readable | Reader):  # a source and its reader count as one
            reader = value.make_reader() if isinstance(value, Readable) else value
            value = reader.owner()
        kind = type(value)
        self._values += 1
        if kind in _ATOMS:
            self.put(value)
        elif kind is str or isinstance(value, PurePath):
            self.put(kind is str, str(value))
            self.texts[str(value)] = None
        elif kind in (bytes, bytearray, memoryview):
            self.put("bytes", len(value))
            self.state.update(bytes(value))
        elif id(value) in self._seen:
            self.put("again", self._seen[id(value)][0])
        else:
            self._enter(value, reader)

    def _enter(self, value: object, reader: Reader | None) -> None:
        kind = type(value)
        if kind is not tuple and kind is not frozenset:  # whether equal ones are shared is an accident
            self._seen[id(value)] = self._label(), value
        self._depth += 1
        try:
            if self._depth > _DEEPEST or (self._values > MOST_VALUES and not self._lenient):
                raise Unkeyable(f"more than {MOST_VALUES:,} values, or {_DEEPEST} levels of them")
            if reader is not None and isinstance(value, Readable | Reader):
                self._source(reader)
            else:
                self._compound(value)
        except Exception as error:  # looking into an object runs its code, which may raise anything
            if self._lenient:
                self.put("opaque", kind.__name__)
            elif isinstance(error, Unkeyable):
                raise
            else:
                raise Unkeyable(f"a {kind.__module__}.{kind.__qualname__}") from error
        finally:
            self._depth -= 1

    def _compound(self, value: Any) -> None:
        kind = type(value)
        if (summary := self._summary(value)) is not None:
            self.put("summary")
            for item in summary:
                self.add(item)
        elif kind is list or kind is tuple:
            self.put(kind.__name__, len(value))
            if _ATOMS.issuperset(map(type, value)):
                self.put(value)
            else:
                for item in value:
                    self.add(item)
        elif kind is dict or kind is types.MappingProxyType:
            self.put("dict", len(value))
            for name, item in list(value.items()):
                if type(name) is str:  # a field's name is no path
                    self.put(name)
                else:
                    self.add(name)
                self.add(item)
        elif kind is set or kind is frozenset:
            self.add(("set", *sorted(value, key=value_digest)))
        elif isinstance(value, np.ndarray | np.generic):
            self._array(value)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            self.put(kind.__name__, value.dtype, tuple(value.shape))
            flat = value.detach().as_subclass(torch.Tensor).cpu().resolve_conj().contiguous().reshape(-1)
            self._array(flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0))
            self.add(vars(value))
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._method(value.__func__, value.__self__)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.ModuleType):
            self._module(value.__name__)
        elif isinstance(value, Preparation):
            self._declared(value.key())
        else:
            self._object(value)

    def _source(self, reader: Reader) -> None:
        owner, key = reader.owner(), reader.cache_key()
        self.add(type(owner))
        if key is owner:
            self._state(owner, set())
            if hasattr(reader, "listed") and _is_users(type(owner).__module__):  # a ShardedSource
                self.add(reader.listed())
            return
        self._declared(key)
        for leaf in leaves(reader):  # a built-in source's key knows nothing of what a user's subclass adds
            kind = type(leaf.owner())
            if own := [base for base in kind.__mro__ if _is_users(base.__module__)]:
                self.add(own)
                attributes = vars(leaf.owner())
                self._attributes(kind, attributes, attributes.keys() - _names_in_classes(own))

    def _state(self, value: object, left_out: set[str]) -> None:
        kind, state = type(value), value.__getstate__() or {}
        if not isinstance(state, dict):
            self.add(state)
            return
        derived = {name for name in state if isinstance(getattr(kind, name, None), functools.cached_property)}
        self._attributes(kind, state, left_out | derived)

    def _attributes(self, kind: type, values: Mapping[Any, Any], left_out: Container[str] = ()) -> None:
        for name, item in list(values.items()):
            if name not in left_out:
                self._named(f"{kind.__name__}.{name}", item)
        self.put("end")

    def _method(self, function: Any, owner: object) -> None:
        """Of a method's object, only what it uses."""
        if not _is_readable(function) or isinstance(owner, Readable | Reader | type):
            self.add((function, owner))
            return
        if (id(function), id(owner)) in self._methods:
            return
        self._methods.add((id(function), id(owner)))
        self.add(function)
        code, classes = function.__code__, type(owner).__mro__
        if "super" in code.co_names:
            for name, base in itertools.product(code.co_names, classes):
                if name in vars(base):
                    self._method(vars(base)[name], owner)
        for chain in _attributes_used(code, code.co_varnames[0]):
            if chain:
                self._follow(owner, chain)
            elif _is_ours(function.__module__):  # wherever we pass it, we read nothing that a subclass adds
                ours = [base for base in classes if _is_ours(base.__module__)]
                self._state(owner, _names_in_classes(set(classes) - set(ours)) - _names_in_classes(ours))
            else:
                self.add(owner)

    def _variable(self, code: types.CodeType, name: str, value: Any) -> None:
        """Of a model, a DataModule or a Trainer, only what the code uses."""
        chains = _attributes_used(code, name) if _is_part_of_training(value) else []
        if chains and all(chains):
            for chain in chains:
                self._follow(value, chain)
        else:
            self._named(name, value)

    def _follow(self, owner: object, chain: tuple[str, ...]) -> None:
        """The attribute that the chain begins with, or what it leads to through models and Trainers."""
        name, rest = chain[0], chain[1:]
        member = inspect.getattr_static(type(owner), name, None)
        getter = _getter(member)
        if getter is not member and _is_readable(getter) and _is_users(getter.__module__):
            self._method(getter, owner)  # to call it might load data
            return
        value = None
        with suppress(AttributeError, RuntimeError):  # such as the Trainer of a model that has none yet
            value = getattr(owner, name)
        if rest and _is_part_of_training(value):
            self._follow(value, rest)
        else:
            self._named(f"{type(owner).__name__}.{name}", value)

    def _declared(self, key: Any) -> None:
        """A `cache_key` accounts for the files that it names, so they are not looked at again."""
        if type(key) is tuple:
            self.put("declared", len(key))
            for item in key:
                self._declared(item)
        elif type(key) is str:
            self.put(key)
        else:
            self.add(key)

    def _object(self, value: Any) -> None:
        kind = type(value)
        has_stateless_name = kind.__name__ in _STATELESS_NAMES and not _is_users(kind.__module__)
        if has_stateless_name or isinstance(value, self.stateless):
            self.put(kind.__name__)
        elif comes_from(value, "albumentations"):  # it seeds its generators anew in every run
            generators = {name for name, item in vars(value).items() if isinstance(item, GENERATORS)}
            self.add(kind)
            self._attributes(kind, vars(value), generators)
        elif (essence := _essence(value)) is not None:
            self.add(essence)
        else:
            self._reduced(value)

    def _reduced(self, value: Any) -> None:
        """By what pickle would save. Nothing is ever loaded from it."""
        kind = type(value)
        reducer: Any = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(2)
        if isinstance(reduced, str):
            self.put(reduced)
            self._module(getattr(value, "__module__", None) or kind.__module__)
            return
        self.add(kind)
        for place, part in enumerate(reduced):
            if place == 2 and (part is None or type(part) is dict):
                self._attributes(kind, part or {})
            else:
                self.add(list(part) if isinstance(part, Iterator) else part)

    def _array(self, array: Any) -> None:
        self.put(type(array).__name__, array.dtype.descr, array.shape)
        mapping = getattr(array, "_mmap", None)
        if isinstance(mapping, mmap.mmap) and array.filename and array.mode != "c":
            start = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
            self.add((os.fspath(array.filename), array.offset, start, array.strides))
        elif array.dtype.hasobject:
            self.add(array.tolist())
        elif array.nbytes:
            self.state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))  # type: ignore[arg-type]
            if array.dtype.kind == "U":
                self.add(array.tolist())
            if isinstance(array, np.ma.MaskedArray):
                self.add(np.ma.getmaskarray(array))

    def _function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__", "")  # `__module__` is the wrapped function's
        code = function.__code__
        cells = closure_of(function)
        if self._follows(module):
            self._globals(code, function.__globals__, self._code(code, module), {module})
            self.add((function.__defaults__, function.__kwdefaults__))
            self._attributes(type(function), vars(function))
            for name, value in cells.items():
                self._variable(code, name, value)
            return
        self.put(function.__qualname__, code.co_code)
        self._module(module)
        if "<locals>" in function.__qualname__ or self._follows(function.__module__):
            self.add((function.__defaults__, function.__kwdefaults__, *cells.values()))

    def _code(self, code: types.CodeType, module: str) -> dict[str, bool]:
        """Digests all but the file name and line numbers. Returns the names used: is each a global?"""
        self.put(code.co_code, code.co_names, code.co_varnames, code.co_argcount, code.co_exceptiontable)
        names = dict.fromkeys(code.co_names, False)
        instructions = _instructions(code)
        for at, instruction in enumerate(instructions):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names[instruction.argval] = True
            elif instruction.opname == "IMPORT_NAME":
                level, members = (earlier.argval for earlier in instructions[at - 2 : at])
                self._imported(instruction.argval, level, members, module)
        self._reads_environment |= "environ" in names or "getenv" in names
        not_subscripts = {  # in sample["data"] it is a field's name, even if a folder has it too
            instruction.argval
            for instruction, following in itertools.pairwise(instructions)
            if type(instruction.argval) is str and not following.opname.endswith("_SUBSCR")
        }
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                for name, is_global in self._code(constant, module).items():
                    names[name] = names.get(name, False) or is_global
            elif isinstance(constant, str):
                self.put(constant)
                self._variables.add(constant)
                if constant in not_subscripts and constant.strip("./\\~"):  # not the "." of `name.split(".")`
                    self.constants[constant] = None
            else:
                self.add(constant)
        return names

    def _globals(
        self, code: types.CodeType, scope: Mapping[str, Any], names: dict[str, bool], modules: set[str]
    ) -> None:
        for name, is_global in names.items():
            if not is_global or name not in scope or name == "__name__":
                continue
            if name == "__file__":
                self.roots[os.path.dirname(scope[name]) or "."] = None
                continue
            value = scope[name]
            if not isinstance(value, types.ModuleType) or not _is_users(value.__name__):
                self._variable(code, name, value)
            elif value.__name__ not in modules:  # any name may be one of its attributes
                self._globals(code, vars(value), dict.fromkeys(names, True), {*modules, value.__name__})

    def _imported(self, name: str, level: Any, members: Any, module: str) -> None:
        with suppress(ImportError, ValueError, TypeError):
            package = getattr(sys.modules.get(module), "__package__", None)
            name = importlib.util.resolve_name("." * level + name, package)
            top = importlib.util.find_spec(name.partition(".")[0])
            if top is not None and _is_users_place(top.origin, top.submodule_search_locations):
                for each in (name, *(f"{name}.{member}" for member in members or ())):
                    self._source_file(each)

    def _source_file(self, module: str) -> None:
        with suppress(ImportError, ValueError, OSError):
            spec = importlib.util.find_spec(module)
            if spec is not None and spec.origin and not _is_ours(module):
                self.state.update(Path(spec.origin).read_bytes())

    def _class(self, kind: type) -> None:
        self.put("class", kind.__name__)
        if not self._follows(kind.__module__):
            self._module(kind.__module__)
            return
        members = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith(("__", "_abc_")) or isinstance(member, types.FunctionType)
        }
        if issubclass(kind, enum.Enum):
            members = {member.name: member.value for member in kind}
        self.add(kind.__bases__)
        self._attributes(kind, members)

    def _module(self, name: str) -> None:
        if _is_users(name):
            self._source_file(name)
        elif _is_ours(name):
            self.put(name)
        else:
            self.put(name, _library_version(name))


class _NamedFiles:
    """Adds the files and folders that a walker's texts name. Those that C code opens show in no other way."""

    def __init__(self, walker: Walker) -> None:
        self._walker = walker
        self._count = 0
        self.paths: set[str] = set()

    def add_all(self) -> None:
        texts, constants = self._walker.texts, self._walker.constants
        roots = list(self._walker.roots)
        for text in itertools.chain(texts, constants):
            if text.strip("./\\~"):
                self._path(text)
            elif text.startswith("."):  # such a folder holds other things too
                roots.append(text)
        for root, text in itertools.product([".", *roots], constants):  # as in f"{root}/labels/of_{n}.txt"
            part = text.lstrip("/")
            if not os.path.exists(os.path.join(root, part)):
                part = os.path.dirname(part)
            if part.strip("./") and ".." not in part:
                self._path(os.path.join(root, part))
        suffixes = {os.path.splitext(f"_{text}")[1] for text in constants} - {""}
        for root in roots:
            with suppress(OSError):
                for name in sorted(os.listdir(root)):
                    if os.path.splitext(name)[1] in suffixes:
                        self._path(os.path.join(root, name))

    def _path(self, text: str) -> None:
        if len(text) > _LONGEST_PATH or text in self.paths:
            return
        try:
            path = os.path.expanduser(text)
            mode = os.stat(path).st_mode
        except (OSError, ValueError):
            return
        self.paths.add(text)
        if stat.S_ISREG(mode):
            self._file(os.path.abspath(path))
        elif stat.S_ISDIR(mode):
            self._folder(os.path.abspath(path), set())

    def _folder(self, path: str, visited: set[str]) -> None:
        if os.path.realpath(path) in visited or is_cache(Path(path)):
            return
        visited.add(os.path.realpath(path))
        with suppress(DataError):
            files, folders = entries(path)
            for name in files:
                self._file(os.path.join(path, name))
            for name in folders:
                if name != "__pycache__":
                    self._folder(os.path.join(path, name), visited)

    def _file(self, path: str) -> None:
        self._count += 1
        if self._count > MOST_FILES:
            raise Unkeyable(f"more than {MOST_FILES:,} files, such as {path}")
        self._walker.put(path, version_of(path))


def _essence(value: Any) -> object:
    """What stands for an object that pickle would refuse, or save with its passing state. Otherwise None."""
    if isinstance(value, enum.Enum):
        return type(value), value.name, value.value
    if isinstance(value, property | functools.cached_property):
        return (_getter(value),)
    if isinstance(value, _WRAPPERS) or is_instance(value, "numba.core.dispatcher", "Dispatcher"):
        return value.__wrapped__
    if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
        return value.__name__.encode()
    if isinstance(value, io.IOBase) and isinstance(name := getattr(value, "name", None), str):
        return b"file", name
    if is_instance(value, "PIL.Image", "Image") and getattr(value, "tile", None) and value.filename:
        return b"image", os.fspath(value.filename), value.size, value.tell()  # without decoding it
    if comes_from(value, "h5py", exactly=True) and hasattr(value, "file"):
        return b"hdf5", value.file.filename, value.name
    if comes_from(value, "datasets", exactly=True) and getattr(value, "_fingerprint", None):
        return value._fingerprint, value.format
    return None


@functools.lru_cache(1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _attributes_used(code: types.CodeType, variable: str) -> list[tuple[str, ...]]:
    """Each chain of names, as ("hparams", "size"). An empty one means that the whole object is used."""
    chains: list[tuple[str, ...]] = []
    instructions = _instructions(code)
    for at, instruction in enumerate(instructions):
        if not any(load in instruction.opname for load in _LOADS):
            continue
        *earlier, last = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        if variable in earlier:  # since Python 3.13, one instruction may load two variables
            chains.append(())
        if last == variable and instructions[at + 1].opname not in ("STORE_ATTR", "LOAD_SUPER_ATTR"):
            loads = itertools.takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, instructions[at + 1 :])
            chains.append(tuple(each.argval for each in loads))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            chains += _attributes_used(inner, variable)
    return list(dict.fromkeys(chains))


def _names_in_classes(classes: Iterable[type]) -> set[str]:
    members = (_getter(member) for kind in classes for member in vars(kind).values())
    return {name for member in members if inspect.isfunction(member) for name in names_in(member.__code__)}


def _getter(member: Any) -> Any:
    """A property's function. Anything else stays as it is."""
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else member


def _is_readable(function: object) -> bool:
    """Whether its bytecode shows what it uses of its first argument."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return False
    is_known = _is_ours(function.__module__) or _is_users(function.__module__)
    return is_known and function.__code__.co_argcount > 0


def _is_part_of_training(value: object) -> bool:
    """Most of such an object changes with every step, and has no bearing on the samples."""
    return any(
        is_instance(value, package, name)
        for package in ("pytorch_lightning", "lightning.pytorch")
        for name in ("LightningModule", "LightningDataModule", "Trainer")
    )


def sampled(value: Any, fewest: int = _LARGE) -> tuple[Any, ...] | None:
    """The size of large data, and some evenly spaced items. None for anything else."""
    if isinstance(value, np.ndarray | torch.Tensor) and (size := math.prod(value.shape)) > 256 * fewest:
        places = np.unravel_index(np.arange(0, size, size // _SAMPLED | 1), tuple(value.shape))
        return tuple(value.shape), value[places]
    if type(value) in (list, tuple, dict) and len(value) > fewest:
        items = value.items() if type(value) is dict else value
        some = itertools.islice(items, 0, None, len(value) // _SAMPLED)
        return len(value), *itertools.islice(some, _SAMPLED)
    return None


@functools.cache
def _library_version(module: str) -> tuple[Any, ...]:
    """Users install their own packages too, and seldom give each change a version."""
    version = vars(sys.modules.get(module.partition(".")[0], sys)).get("__version__")
    file = vars(sys.modules[module]).get("__file__") or ""
    if module.partition(".")[0] in sys.stdlib_module_names or not os.path.isfile(file):
        return (str(version),)
    code = hashlib.sha256(Path(file).read_bytes()).hexdigest() if file.endswith(".py") else None
    return code, str(version or os.stat(file).st_mtime_ns)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "flash_data"


def _is_users(module: str | None) -> bool:
    """Whether a module can change without a new version number."""
    if module in ("__main__", "__mp_main__") or module not in sys.modules:
        return True
    found = vars(sys.modules[module])
    return not _is_ours(module) and _is_users_place(found.get("__file__"), found.get("__path__"))


def _is_users_place(file: str | None, folders: Iterable[str] | None) -> bool:
    """A namespace package has only folders."""
    path = file or next(iter(folders or ()), "")
    return os.path.isabs(path) and not path.startswith(LIBRARIES) and "-packages" + os.sep not in path
