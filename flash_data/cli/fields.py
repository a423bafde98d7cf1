"""What samples hold: their fields, types and shapes, and the built-in Task that fits them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from flash_data.core.fields import is_named_as, names_of
from flash_data.core.image import EncodedImage
from flash_data.core.records import approximate_size

_DEEPEST = 3
_WIDEST = 32  # a mapping with more keys is data, not structure


@dataclass
class FieldSummary:
    """One field, over all the samples that have it."""

    types: set[str] = field(default_factory=set)
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    numbers: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    example: str | None = None

    def add(self, value: Any) -> None:
        kind, shape, numbers = _look(value)
        self.types.add(kind)
        self.sizes.append(approximate_size(value))
        if shape is not None:
            self.shapes.add(shape)
        if numbers is not None and (finite := numbers[np.isfinite(numbers)]).size:
            self.numbers += [finite.min().item(), finite.max().item()]
        if self.example is None and isinstance(value, str):
            self.example = value[:200]

    def summary(self) -> dict[str, Any]:
        """In plain values. An axis is a length, or its least and greatest."""
        ranks = {len(shape) for shape in self.shapes} or {0}
        axes = zip(*(shape for shape in self.shapes if len(shape) == max(ranks)), strict=True)
        return {
            "type": " or ".join(sorted(self.types)),
            "shape": [axis[0] if len(set(axis)) == 1 else [min(axis), max(axis)] for axis in axes],
            "range": [min(self.numbers), max(self.numbers)] if self.numbers else None,
            "example": self.example,
            "mean_bytes": round(sum(self.sizes) / len(self.sizes)),
            "present": len(self.sizes),
        }


def leaves(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple) and depth == 0:
        value = dict(enumerate(value))
    if isinstance(value, np.ndarray) and value.dtype.names and name:
        value = {column: value[column] for column in value.dtype.names}
    if isinstance(value, Mapping) and value and depth < _DEEPEST and (depth == 0 or len(value) <= _WIDEST):
        for key, item in value.items():
            yield from leaves(item, f"{name}.{key}" if name else str(key), depth + 1)
    else:
        yield name or "sample", value


def _look(value: Any) -> tuple[str, tuple[int, ...] | None, np.ndarray | None]:
    """A value's type, shape and numbers."""
    if isinstance(value, EncodedImage | Image.Image):
        kind = "encoded image" if isinstance(value, EncodedImage) else "PIL image"
        return kind, (value.height, value.width), None
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes", (len(value),), None
    if hasattr(value, "detach"):
        numbers = value.detach().cpu()
        numbers = numbers.double() if numbers.is_floating_point() else numbers
        return f"{str(value.dtype).removeprefix('torch.')} tensor", tuple(value.shape), numbers.numpy()
    kind = type(value).__name__
    if not isinstance(value, int | float | list | tuple | np.ndarray | np.generic):
        return kind, None, None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # ragged
        return kind, (len(value),), None  # type: ignore[arg-type]
    if isinstance(value, np.ndarray):
        kind = f"{array.dtype} array"
    return kind, array.shape, array if array.dtype.kind in "biuf" else None


def fitting_task(fields: dict[str, dict[str, Any]], source: Any) -> dict[str, Any] | None:
    """A built-in Task that reads samples with these fields, as a config would name it."""
    last = {name.rpartition(".")[2] for name in fields}
    if {"episode_index", "timestamp"} <= last:
        return {"class_path": "flash_data.episodes.Policy"}
    if {"events.x", "events.y"} <= fields.keys():
        options: dict[str, Any] = {"n_time_bins": 3}
        if getattr(source, "sensor_size", None) is None:
            seen = [(fields[name]["range"] or [0, 0])[1] + 1 for name in ("events.x", "events.y")]
            options["sensor_size"] = [*seen, 2]
        frames = {"class_path": "flash_data.events.ToFrame", "init_args": options}
        kind = "Detection" if "boxes" in fields else "Classification"
        return {"class_path": f"flash_data.events.{kind}", "init_args": {"representation": frames}}
    images = [name for name, found in fields.items() if _is_image(found)]
    maps = [name for name in images if is_named_as("mask", name) or is_named_as("target", name)]
    if len(images) == 2 and (len(maps) == 1 or set(images) == {"jpg", "png"}):
        return {"class_path": "flash_data.vision.Segmentation"}
    if len(images) != 1:
        return None
    if last.intersection(names_of("boxes")) and last.intersection(names_of("box_labels")):
        return {"class_path": "flash_data.vision.Detection"}
    has_label = last.intersection(names_of("label")) or "1" in last  # the second of a pair
    return {"class_path": "flash_data.vision.Classification"} if has_label else None


def _is_image(found: dict[str, Any]) -> bool:
    pixels = found["type"] == "uint8 array" and len(found["shape"]) == 3 and found["shape"][2] == 3
    return pixels or " image" in found["type"]


def describe(samples: Sequence[Any]) -> dict[str, dict[str, Any]]:
    fields: dict[str, FieldSummary] = {}
    for sample in samples:
        for name, value in leaves(sample):
            fields.setdefault(name, FieldSummary()).add(value)
    return {name: found.summary() for name, found in fields.items()}
