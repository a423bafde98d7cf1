"""A sample as a cache entry: a JSON layout, fixed-size slots, then texts. Nothing is pickled.

Samples of one structure share a layout, and so have each slot at the same offset. That is what lets
`decoding` gather a batch by column. docs/internals/formats.md lists the layout's nodes.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import struct
import types
import weakref
import zlib
from collections import OrderedDict
from hashlib import blake2b
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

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
            return ["bytearray" if kind is bytearray else "bytes", self._text(value)]
        if kind is int:
            return ["json", self._text(str(value).encode())]
        if kind is complex:
            return ["complex", self.add((value.real, value.imag), depth)]
        if isinstance(value, PurePath):
            return ["path", self.add(str(value), depth)]
        if isinstance(value, Image.Image):
            palette = value.palette and value.palette.mode
            colours = palette and value.getpalette(palette)
            parts = (
                value.mode,
                value.size,
                value.tobytes(),
                palette,
                colours,
                value.info.get("transparency"),
            )
            return ["pil", self.add(parts, depth)]
        if isinstance(value, np.recarray):
            return ["recarray", self.add(value.view(value.dtype.descr, np.ndarray), depth)]
        if isinstance(value, enum.Enum):
            return ["enum", _register(kind), self.add(value.value, depth)]
        if isinstance(value, torch.Tensor):  # such as torchvision's BoundingBoxes
            return [
                "subtensor",
                _register(kind),
                self.add((value.as_subclass(torch.Tensor), vars(value)), depth),
            ]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", _register(kind), self.add(tuple(value), depth)]
        if kind is types.SimpleNamespace or (dataclasses.is_dataclass(kind) and not isinstance(value, dict)):
            names = vars(value) if hasattr(value, "__dict__") else [f.name for f in dataclasses.fields(value)]
            return [
                "object",
                _register(kind),
                self.add({name: getattr(value, name) for name in names}, depth),
            ]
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
