"""Cache entries back into samples: by column where a batch shares one layout."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from flash_data.cache.encoding import ALIGNMENT, CLASSES, CONTAINERS, HEAD, MAPPINGS, SCALARS, SPAN
from flash_data.codecs.stored import dtype_from_json
from flash_data.core.batch import Batch
from flash_data.core.image import EncodedImage

_SHARED_FROM = 1 << 14
_MOST_PLANS = 4096


class Plan(NamedTuple):
    """Reads one node of a layout. Both take the file's bytes, where the slots start, and their length."""

    one: Callable[[np.ndarray, int, int], Any]
    many: Callable[[np.ndarray, np.ndarray, int], Sequence[Any]]


class Decoder:
    """With `share`, large images are views of the cache, which the caller must not write to."""

    def __init__(self, share: bool) -> None:
        self._share = share
        self._plans: dict[int, tuple[Plan, int, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self._share,)

    def batch(self, data: np.ndarray, offsets: np.ndarray, layouts: np.ndarray) -> Sequence[Any]:
        if len(offsets) < 2 or (layouts != layouts[0]).any():
            return [self.one(data, *row) for row in zip(offsets.tolist(), layouts.tolist(), strict=True)]
        plan, skip, length = self._plan(data, int(offsets[0]), int(layouts[0]))
        samples = plan.many(data, offsets + skip, length)
        return samples if isinstance(samples, Batch | list) else list(samples)

    def one(self, data: np.ndarray, offset: int, layout: int) -> Any:
        plan, skip, length = self._plan(data, offset, layout)
        return plan.one(data, offset + skip, length)

    def _plan(self, data: np.ndarray, offset: int, layout: int) -> tuple[Plan, int, int]:
        found = self._plans.get(layout)
        if found is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            size, length = HEAD.unpack_from(data, offset)  # type: ignore[arg-type]
            node = json.loads(data[offset + HEAD.size : offset + HEAD.size + size].tobytes())
            plan = _compile(node, self._share, top=True)
            found = self._plans[layout] = plan, HEAD.size + size + -size % ALIGNMENT, length
        return found


def gather(data: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """Copies of `size` bytes from each start, as the rows of one array."""
    return np.ndarray((len(data) - size + 1, size), np.uint8, data, 0, (1, 1))[starts]


def _compile(node: list[Any], share: bool, top: bool = False) -> Plan:
    kind, *arguments = node
    if kind in ("array", "tensor"):
        return _array(kind == "tensor", share, *arguments)
    if kind in SCALARS:
        at, scalar = arguments[0], SCALARS[kind]
        return Plan(
            lambda data, start, _: scalar.unpack_from(data, start + at)[0],  # type: ignore[arg-type]
            lambda data, starts, _: gather(data, starts + at, scalar.size).view(scalar.format)[:, 0].tolist(),
        )
    if kind in _TEXTS:
        return _text(arguments[0], _TEXTS[kind])
    if kind == "encoded":
        return _text(arguments[0], lambda view: EncodedImage(bytes(view), exif=arguments[1]))
    if kind == "none":
        return Plan(lambda *_: None, lambda _data, starts, _: [None] * len(starts))
    if kind in MAPPINGS:
        names, mapping = arguments[0], MAPPINGS[kind]
        plans = [_compile(child, share) for child in arguments[1]]
        joined = _joined(plans, lambda values: mapping(zip(names, values, strict=True)))
        if not top or kind != "dict":
            return joined
        return Plan(
            joined.one,
            lambda data, starts, length: Batch(
                {name: plan.many(data, starts, length) for name, plan in zip(names, plans, strict=True)},
                len(starts),
            ),
        )
    if kind in CONTAINERS:
        return _joined([_compile(child, share) for child in arguments[0]], CONTAINERS[kind])
    child, convert = _compile(arguments[-1], share), _converter(kind, arguments[0])
    return Plan(
        lambda *where: convert(child.one(*where)), lambda *where: list(map(convert, child.many(*where)))
    )


def _joined(plans: list[Plan], build: Callable[[Any], Any]) -> Plan:
    def many(data: np.ndarray, starts: np.ndarray, length: int) -> list[Any]:
        columns = [plan.many(data, starts, length) for plan in plans]
        return list(map(build, zip(*columns, strict=True) if plans else [()] * len(starts)))

    return Plan(lambda data, start, length: build([plan.one(data, start, length) for plan in plans]), many)


def _text(at: int, convert: Callable[[memoryview], Any]) -> Plan:
    def one(data: np.ndarray, start: int, length: int) -> Any:
        first, size = SPAN.unpack_from(data, start + at)  # type: ignore[arg-type]
        return convert(data.data[start + length + first : start + length + first + size])

    def many(data: np.ndarray, starts: np.ndarray, length: int) -> list[Any]:
        spans, view = gather(data, starts + at, SPAN.size).view("<i8"), data.data
        firsts = starts + length + spans[:, 0]
        return [
            convert(view[a:b]) for a, b in zip(firsts.tolist(), (firsts + spans[:, 1]).tolist(), strict=True)
        ]

    return Plan(one, many)


def _array(
    tensor: bool, share: bool, at: int, descr: Any, shape: list[int], axes: Any, bits_of: str | None = None
) -> Plan:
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

    return Plan(one, many)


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
