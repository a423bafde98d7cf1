"""A sample as a cache entry, and back: a JSON layout, fixed-size slots, then texts. Nothing is pickled.

Samples of one structure share a layout, and so have each slot at the same offset. That is what lets a
batch be gathered by column. docs/internals/formats.md lists the layout's nodes.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import struct
import sys
import types
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from flash_data.codecs.stored import dtype_from_json
from flash_data.core.batch import Batch
from flash_data.core.image import EncodedImage

ALIGNMENT = 16
SPAN = struct.Struct("<QQ")  # where a text is in the entry's tail, and its length
HEAD = struct.Struct("<QQ")  # the lengths of the layout and of the slots
SCALARS = {"int": struct.Struct("<q"), "float": struct.Struct("<d"), "bool": struct.Struct("<?")}
CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
MAPPINGS = {"dict": dict, "ordered": OrderedDict}
# Classes met while writing, for those that cannot be found by name, such as local ones.
CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_NAMES: dict[type, str] = {kind: name for name, kind in (CONTAINERS | MAPPINGS).items()}
_PLAIN = frozenset({str, int, float, bool, type(None)})
_DEEPEST = 64
_SHARED_FROM = 1 << 14
_MOST_LAYOUTS = 4096


class Entry(NamedTuple):
    """`parts` are buffers of `size` bytes in all. `layout` is a hash, equal for equal layouts."""

    parts: list[Any]
    size: int
    layout: int

    def checksum(self) -> int:
        crc = 0
        for part in self.parts:
            crc = zlib.crc32(part, crc)
        return crc

    def digest(self) -> bytes:
        state = blake2b(digest_size=8)
        for part in self.parts:
            state.update(part)
        return state.digest()


class Uncacheable(TypeError):
    """A value that only pickle could store."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what
        self.place = ""

    def __str__(self) -> str:
        return (
            f"Cannot cache sample{self.place}, which is {self.what}. A cache holds arrays, tensors, images, "
            "numbers and text, in dicts, lists, tuples and dataclasses. Convert or drop it before the cache."
        )


def encode(sample: Any) -> Entry:
    """The parts may share memory with `sample`: write them before it can change."""
    writer = _Writer()
    layout = json.dumps(writer.add(sample, 0), separators=(",", ":")).encode()
    writer.align()
    head = HEAD.pack(len(layout), writer.slot_bytes) + layout + bytes(-len(layout) % ALIGNMENT)
    padding = bytes(-writer.tail_bytes % ALIGNMENT)
    return Entry(
        [part for part in (head, *writer.slots, *writer.tail, padding) if len(part)],
        len(head) + writer.slot_bytes + writer.tail_bytes + len(padding),
        int.from_bytes(blake2b(layout, digest_size=8).digest(), "little"),
    )


class _Writer:
    def __init__(self) -> None:
        self.slots: list[Any] = []
        self.tail: list[Any] = []
        self.slot_bytes = 0
        self.tail_bytes = 0

    def add(self, value: Any, depth: int) -> list[Any]:
        kind = type(value)
        if depth > _DEEPEST:
            raise Uncacheable(f"nested more than {_DEEPEST} levels deep")
        if kind is np.ndarray or kind is np.memmap:
            return ["array", *self._array(value)]
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return self._tensor(value)
        if kind is float or kind is bool or (kind is int and -(2**63) <= value < 2**63):
            return [kind.__name__, self._slot(SCALARS[kind.__name__].pack(value))]
        if kind is str:
            return ["str", self._text(value.encode("utf-8", "surrogatepass"))]
        if kind is dict or kind is OrderedDict:
            if _PLAIN.issuperset(map(type, value)):
                return [_NAMES[kind], list(value), self._each(value.items(), depth)]
            return ["pairs", _NAMES[kind], self.add(list(value.items()), depth + 1)]
        if kind is list and _PLAIN.issuperset(map(type, value)):
            return ["json", self._text(json.dumps(value).encode())]  # keeps its length out of the layout
        if kind in _NAMES:
            items = sorted(value, key=repr) if kind is set or kind is frozenset else value
            return [_NAMES[kind], self._each(enumerate(items), depth)]
        if value is None:
            return ["none"]
        return self._rarer(value, depth + 1)

    def _rarer(self, value: Any, depth: int) -> list[Any]:
        kind = type(value)
        if isinstance(value, EncodedImage):
            return ["encoded", self._text(value.data), value.exif and bool(value.exif)]
        if isinstance(value, np.generic):
            return ["scalar", self.add(np.asarray(value), depth)]
        if kind in (bytes, bytearray, memoryview):
            return [kind.__name__, self._text(value)]
        if kind is int:
            return ["json", self._text(str(value).encode())]
        if kind is complex:
            return ["complex", self.add((value.real, value.imag), depth)]
        if isinstance(value, PurePath):
            return ["path", self.add(str(value), depth)]
        if isinstance(value, Image.Image):
            palette = value.palette and value.palette.mode
            colours = palette and value.getpalette(palette)
            parts = value.mode, value.size, value.tobytes(), palette, colours, value.info.get("transparency")
            return ["pil", self.add(parts, depth)]
        if isinstance(value, np.recarray):
            return ["recarray", self.add(value.view(value.dtype.descr, np.ndarray), depth)]
        if isinstance(value, enum.Enum):
            return ["enum", _register(kind), self.add(value.value, depth)]
        if isinstance(value, torch.Tensor):  # such as torchvision's BoundingBoxes
            plain = value.as_subclass(torch.Tensor)
            return ["subtensor", _register(kind), self.add((plain, vars(value)), depth)]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", _register(kind), self.add(tuple(value), depth)]
        if kind is types.SimpleNamespace or (dataclasses.is_dataclass(kind) and not isinstance(value, dict)):
            names = vars(value) if hasattr(value, "__dict__") else [f.name for f in dataclasses.fields(value)]
            fields = {name: getattr(value, name) for name in names}
            return ["object", _register(kind), self.add(fields, depth)]
        raise Uncacheable(f"a {kind.__module__}.{kind.__qualname__}")

    def _each(self, items: Any, depth: int) -> list[Any]:
        nodes = []
        for name, item in items:
            try:
                nodes.append(self.add(item, depth + 1))
            except Uncacheable as error:
                error.place = f"[{name!r}]{error.place}"
                raise
        return nodes

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
            raise Uncacheable("a tensor that is sparse, quantised or not on the CPU")
        tensor = tensor.detach().resolve_conj().resolve_neg()
        try:
            return ["tensor", *self._array(tensor.numpy()), None]
        except TypeError:  # NumPy has no bfloat16 or float8
            bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
            return ["tensor", *self._array(bits.numpy()), str(tensor.dtype).removeprefix("torch.")]

    def _array(self, array: np.ndarray) -> list[Any]:
        if array.dtype.hasobject:
            raise Uncacheable("an array of Python objects")
        axes = None
        if not array.flags.c_contiguous:  # keep the memory order of, say, a CHW view of HWC pixels
            order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
            if order != sorted(order):
                array, axes = array.transpose(order), np.argsort(order).tolist()
            array = np.ascontiguousarray(array)
        if array.dtype.names is None:
            dtype: Any = array.dtype.str
        else:
            dtype = np.lib.format.dtype_to_descr(array.dtype)
            if any(field[0] == "" for field in dtype):  # padding holds garbage, which would look random
                array, padded = np.zeros(array.shape, array.dtype), array
                for name in padded.dtype.names or ():
                    array[name] = padded[name]
        self.align()
        data = array.reshape(-1).view(np.uint8) if array.nbytes else b""
        return [self._slot(data), dtype, array.shape, axes]

    def align(self) -> None:
        if self.slot_bytes % ALIGNMENT:
            self._slot(bytes(-self.slot_bytes % ALIGNMENT))

    def _slot(self, data: Any) -> int:
        self.slots.append(data)
        self.slot_bytes += len(data)
        return self.slot_bytes - len(data)

    def _text(self, data: Any) -> int:
        if type(data) is not bytes:
            data = bytes(data)
        self.tail.append(data)
        self.tail_bytes += len(data)
        return self._slot(SPAN.pack(self.tail_bytes - len(data), len(data)))


def _register(kind: type) -> str:
    name = f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}"
    CLASSES[name] = kind
    return name


class _NodeReader(NamedTuple):
    """Reads one node of a layout. Both take the file's bytes, where the slots start, and their length."""

    one: Callable[[np.ndarray, int, int], Any]
    many: Callable[[np.ndarray, np.ndarray, int], Sequence[Any]]


class Decoder:
    """With `share`, large images are views of the cache, which the caller must not write to."""

    def __init__(self, share: bool) -> None:
        self._share = share
        self._readers: dict[int, tuple[_NodeReader, int, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self._share,)

    def batch(self, data: np.ndarray, offsets: np.ndarray, layouts: np.ndarray) -> Sequence[Any]:
        if len(offsets) < 2 or (layouts != layouts[0]).any():
            return [self.one(data, *row) for row in zip(offsets.tolist(), layouts.tolist(), strict=True)]
        reader, skip, length = self._reader(data, int(offsets[0]), int(layouts[0]))
        samples = reader.many(data, offsets + skip, length)
        return samples if isinstance(samples, Batch | list) else list(samples)

    def one(self, data: np.ndarray, offset: int, layout: int) -> Any:
        reader, skip, length = self._reader(data, offset, layout)
        return reader.one(data, offset + skip, length)

    def _reader(self, data: np.ndarray, offset: int, layout: int) -> tuple[_NodeReader, int, int]:
        found = self._readers.get(layout)
        if found is None:
            if len(self._readers) >= _MOST_LAYOUTS:
                self._readers = {}
            size, length = HEAD.unpack_from(data, offset)  # type: ignore[arg-type]
            node = json.loads(data[offset + HEAD.size : offset + HEAD.size + size].tobytes())
            slots_at = HEAD.size + size + -size % ALIGNMENT
            found = self._readers[layout] = _compile(node, self._share, top=True), slots_at, length
        return found


def gather(data: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """Copies of `size` bytes from each start, as the rows of one array."""
    return np.ndarray((len(data) - size + 1, size), np.uint8, data, 0, (1, 1))[starts]


def _compile(node: list[Any], share: bool, top: bool = False) -> _NodeReader:
    kind, *arguments = node
    if kind in ("array", "tensor"):
        return _array(kind == "tensor", share, *arguments)
    if kind in SCALARS:
        at, scalar = arguments[0], SCALARS[kind]
        return _NodeReader(
            lambda data, start, _: scalar.unpack_from(data, start + at)[0],  # type: ignore[arg-type]
            lambda data, starts, _: gather(data, starts + at, scalar.size).view(scalar.format)[:, 0].tolist(),
        )
    if kind in _TEXTS:
        return _text(arguments[0], _TEXTS[kind])
    if kind == "memoryview":
        return _text(arguments[0], memoryview if share else bytes)
    if kind == "encoded":
        return _text(arguments[0], lambda view: EncodedImage(bytes(view), exif=arguments[1]))
    if kind == "none":
        return _NodeReader(lambda *_: None, lambda _data, starts, _: [None] * len(starts))
    if kind in MAPPINGS:
        readers = [_compile(child, share) for child in arguments[1]]
        return _mapping(MAPPINGS[kind], arguments[0], readers, by_column=top and kind == "dict")
    if kind in CONTAINERS:
        return _joined([_compile(child, share) for child in arguments[0]], CONTAINERS[kind])
    child = _compile(arguments[-1], share)
    convert = _converter(kind, arguments[0])
    return _NodeReader(
        lambda *where: convert(child.one(*where)), lambda *where: list(map(convert, child.many(*where)))
    )


def _mapping(kind: type, names: list[Any], readers: list[_NodeReader], by_column: bool) -> _NodeReader:
    def batch(data: np.ndarray, starts: np.ndarray, length: int) -> Batch:
        columns = [reader.many(data, starts, length) for reader in readers]
        return Batch(dict(zip(names, columns, strict=True)), len(starts))

    joined = _joined(readers, lambda values: kind(zip(names, values, strict=True)))
    return _NodeReader(joined.one, batch) if by_column else joined


def _joined(readers: list[_NodeReader], build: Callable[[Any], Any]) -> _NodeReader:
    def many(data: np.ndarray, starts: np.ndarray, length: int) -> list[Any]:
        columns = [reader.many(data, starts, length) for reader in readers]
        return list(map(build, zip(*columns, strict=True) if readers else [()] * len(starts)))

    return _NodeReader(
        lambda data, start, length: build([reader.one(data, start, length) for reader in readers]), many
    )


def _text(at: int, convert: Callable[[memoryview], Any]) -> _NodeReader:
    def one(data: np.ndarray, start: int, length: int) -> Any:
        first, size = SPAN.unpack_from(data, start + at)  # type: ignore[arg-type]
        return convert(data.data[start + length + first : start + length + first + size])

    def many(data: np.ndarray, starts: np.ndarray, length: int) -> list[Any]:
        spans, view = gather(data, starts + at, SPAN.size).view("<i8"), data.data
        firsts = starts + length + spans[:, 0]
        ends = firsts + spans[:, 1]
        return [convert(view[first:end]) for first, end in zip(firsts.tolist(), ends.tolist(), strict=True)]

    return _NodeReader(one, many)


def _array(
    tensor: bool, share: bool, at: int, descr: Any, shape: list[int], axes: Any, bits_of: str | None = None
) -> _NodeReader:
    dtype = dtype_from_json(descr)
    size = math.prod(shape) * dtype.itemsize
    shared = share and dtype == np.uint8 and len(shape) == 3 and size >= _SHARED_FROM
    batch_axes = axes and [0, *(axis + 1 for axis in axes)]

    def finished(array: np.ndarray, order: Any) -> Any:
        if order:
            array = array.transpose(order)
        if not tensor:
            return array
        return torch.from_numpy(array).view(getattr(torch, bits_of)) if bits_of else torch.from_numpy(array)

    def one(data: np.ndarray, start: int, _: int) -> Any:
        raw = data[start + at : start + at + size]
        return finished(np.ndarray(shape, dtype, raw if shared else raw.copy()), axes)

    def many(data: np.ndarray, starts: np.ndarray, length: int) -> Any:
        if shared or not size or not (shape or tensor):  # a row of a 1-d array is not a 0-d array
            return [one(data, start, length) for start in starts.tolist()]
        return finished(np.ndarray((len(starts), *shape), dtype, gather(data, starts + at, size)), batch_axes)

    return _NodeReader(one, many)


_TEXTS: dict[str, Callable[[memoryview], Any]] = {
    "str": lambda view: str(view, "utf-8", "surrogatepass"),
    "bytes": bytes,
    "bytearray": bytearray,
    "json": lambda view: json.loads(bytes(view)),
}


def _converter(kind: str, argument: Any) -> Callable[[Any], Any]:
    simple: dict[str, Callable[[Any], Any]] = {
        "scalar": lambda array: array[()],
        "complex": lambda parts: complex(*parts),
        "recarray": lambda array: array.view(np.recarray),
        "path": Path,
        "pil": _pil,
    }
    if kind in simple:
        return simple[kind]
    if kind == "pairs":
        return MAPPINGS[argument]
    found = _find_class(argument)
    if kind == "enum" and issubclass(found, enum.Enum):
        return found
    if kind == "namedtuple" and issubclass(found, tuple):
        return lambda values: tuple.__new__(found, values)
    if kind == "subtensor" and issubclass(found, torch.Tensor):
        return lambda parts: _filled(parts[0].as_subclass(found), parts[1])
    if kind == "object" and found is types.SimpleNamespace:
        return lambda fields: _filled(found(), fields)
    if kind == "object" and isinstance(found, type) and dataclasses.is_dataclass(found):
        return lambda fields: _filled(object.__new__(found), fields)
    raise ValueError(f"{argument} is no {kind}")


def _find_class(name: str) -> Any:
    """Never imports: data must not choose what code runs."""
    if name in CLASSES:
        return CLASSES[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules[module]
    for part in path.split("."):
        found = vars(found)[part]
    return found


def _filled(target: Any, fields: dict[str, Any]) -> Any:
    for name, value in fields.items():
        object.__setattr__(target, name, value)
    return target


def _pil(parts: tuple[Any, ...]) -> Image.Image:
    mode, size, pixels, palette, colours, transparency = parts
    if size[0] * size[1] > 8 * len(pixels):
        raise ValueError(f"{len(pixels)} bytes are no image of {size}")
    image = Image.frombytes(mode, size, pixels)
    if palette:
        image.putpalette(colours, palette)
    if transparency is not None:
        image.info["transparency"] = transparency
    return image
