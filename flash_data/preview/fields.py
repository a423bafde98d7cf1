"""What samples or batches hold: each field's type, shape and values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from PIL import Image

from flash_data.augment.images import is_picture
from flash_data.core.fields import as_fields
from flash_data.core.image import EncodedImage
from flash_data.core.records import approximate_size

_DEEPEST = 3
_WIDEST = 32  # a mapping with more keys is data, not structure


class Summary(TypedDict):
    """Some values of one field. An axis of `shape` is a length, or its least and greatest."""

    type: str
    shape: list[int | list[int]]
    range: list[float] | None
    not_finite: int
    example: str | None
    mean_bytes: int
    present: int


def describe(samples: Sequence[Any]) -> dict[str, Summary]:
    fields: dict[str, list[Any]] = {}
    for sample in samples:
        for name, value in leaves(by_name(sample)):
            fields.setdefault(name, []).append(value)
    return {name: summarize(values) for name, values in fields.items()}


def by_name(sample: Any) -> Mapping[Any, Any]:
    """An `(image, target)` pair has the fields that the image tasks give it. Other tuples are numbered."""
    if isinstance(sample, tuple | list) and len(sample) == 2 and is_picture(sample[0]):
        return as_fields(sample)
    if isinstance(sample, tuple):
        return dict(enumerate(sample))
    return sample if isinstance(sample, Mapping) else {"sample": sample}


def leaves(fields: Mapping[Any, Any], above: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """Each value with its dotted path."""
    for name, value in fields.items():
        if isinstance(value, np.ndarray) and value.dtype.names:
            value = {column: value[column] for column in value.dtype.names}
        if isinstance(value, Mapping) and 0 < len(value) <= _WIDEST and depth < _DEEPEST:
            yield from leaves(value, f"{above}{name}.", depth + 1)
        else:
            yield f"{above}{name}", value


def summarize(values: Sequence[Any]) -> Summary:
    types, shapes, ends, not_finite = set(), set(), [], 0
    for value in values:
        kind, shape, numbers = _look(value)
        types.add(kind)
        shapes.add(shape)
        if numbers is not None and numbers.dtype.kind in "biuf":
            finite = numbers[np.isfinite(numbers)]
            not_finite += numbers.size - finite.size
            ends += [finite.min().item(), finite.max().item()] if finite.size else []
    rank = max(map(len, shapes))
    axes = zip(*(shape for shape in shapes if len(shape) == rank), strict=True)
    return Summary(
        type=" or ".join(sorted(types)),
        shape=[axis[0] if len(set(axis)) == 1 else [min(axis), max(axis)] for axis in axes],
        range=[min(ends), max(ends)] if ends else None,
        not_finite=not_finite,
        example=next((value[:200] for value in values if isinstance(value, str)), None),
        mean_bytes=round(sum(map(approximate_size, values)) / len(values)),
        present=len(values),
    )


def shape_text(field: Summary) -> str:
    return " x ".join(
        f"{axis[0]}..{axis[1]}" if isinstance(axis, list) else str(axis) for axis in field["shape"]
    )


def values_text(field: Summary) -> str:
    text = "" if field["example"] is None else f"such as {field['example'][:60]!r}"
    if field["range"]:
        ends = [f"{end:.4g}" if isinstance(end, float) else str(end) for end in field["range"]]
        text = " to ".join(dict.fromkeys(ends))
    return f"{field['not_finite']:,} NOT FINITE; {text}" if field["not_finite"] else text


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks some of those
    return (tensor.float() if is_narrow else tensor).numpy()


def _look(value: Any) -> tuple[str, tuple[int, ...], np.ndarray | None]:
    """A value's type, shape and numbers."""
    if isinstance(value, EncodedImage | Image.Image):
        kind = "encoded image" if isinstance(value, EncodedImage) else "PIL image"
        return kind, (value.height, value.width), None
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes", (len(value),), None
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} tensor", tuple(value.shape), as_numpy(value)
    kind = f"{value.dtype} array" if isinstance(value, np.ndarray) else type(value).__name__
    if not isinstance(value, int | float | list | tuple | np.ndarray | np.generic):
        return kind, (), None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # ragged
        return kind, (len(value),), None  # type: ignore[arg-type]
    return kind, array.shape, array
