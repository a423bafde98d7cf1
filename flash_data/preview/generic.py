"""A picture of a batch whose Task draws none: what can be made of its tensors, and a table of its fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.core.fields import names_of
from flash_data.preview import drawing
from flash_data.preview.fields import as_numpy, shape_text, summarize, values_text

_MOST_CURVES = 48
_TABLE_ROWS = 40
_TABLE_WIDTHS = (180, 160, 150, 350)
_DEEPEST = 6
_SMALLEST_IMAGE = 8
_LABEL_NAMES = {*names_of("label"), *names_of("target"), "1"}  # the last is the second of a pair


def draw_batch(batch: object, classes: Sequence[str] | None) -> Image.Image:
    fields = dict(_fields(batch, "", 0))
    rows = {name: _rows(value) for name, value in fields.items()}
    boxes = next((rows.pop(name) for name in fields if name.rpartition(".")[2] in names_of("boxes")), [])
    labels = next((rows[name] for name in rows if name.rpartition(".")[2] in _LABEL_NAMES), [])
    panels = []
    for name, samples in rows.items():
        if panel := _draw_images(samples, boxes, labels, classes) or _draw_series(samples):
            panels += [drawing.draw_text(name, panel.width), panel]
    return drawing.stacked([*panels, _draw_table(fields)])


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Every leaf by its dotted path, as an array with the batch first, a list by sample, or a lone value."""
    value = _by_name(value, is_batch=depth == 0)
    if isinstance(value, Mapping) and depth < _DEEPEST:
        for key, item in value.items():
            yield from _fields(item, f"{name}.{key}" if name else str(key), depth + 1)
    else:
        yield name or "batch", list(value) if isinstance(value, tuple) else value


def _by_name(value: Any, is_batch: bool) -> Any:
    """A container as a dict of its parts, and a list of samples as a dict of their fields."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return value._asdict()
    if not isinstance(value, list | tuple) or not value:
        return value
    first = value[0]
    if all(isinstance(item, Mapping) and item.keys() == first.keys() for item in value):
        return {key: [item[key] for item in value] for key in first}
    if isinstance(value, list) and all(isinstance(item, tuple) and len(item) == len(first) for item in value):
        return dict(enumerate(zip(*value, strict=True)))
    if is_batch and not all(isinstance(item, str | int | float) for item in value):
        return dict(enumerate(value))
    return value


def _rows(samples: Any) -> list[np.ndarray]:
    """The first samples of a field, if they are real numbers or arrays of them."""
    if isinstance(samples, torch.Tensor):
        samples = samples.to_dense()
    if not isinstance(samples, list) and not getattr(samples, "ndim", 0):
        return []
    rows = []
    for row in samples[: drawing.MOST_TILES]:
        if isinstance(row, torch.Tensor):
            row = as_numpy(row)
        elif isinstance(row, Image.Image):
            row = row.convert("RGB")
        elif not isinstance(row, int | float | np.generic | np.ndarray):
            return []
        rows.append(np.asarray(row))
    return rows if all(row.dtype.kind in "biuf" for row in rows) else []


def _as_frames(row: np.ndarray) -> np.ndarray | None:
    """A sample as [frames, height, width, channels], if it can be read as pictures."""
    if row.ndim == 2 and min(row.shape) >= 3 * _SMALLEST_IMAGE:
        return row[None, :, :, None]
    if row.ndim not in (3, 4) or not row.size:
        return None
    frames = row if row.ndim == 4 else row[None]
    if frames.shape[1] <= 4 and min(frames.shape[2:]) >= _SMALLEST_IMAGE:
        return frames.transpose(0, 2, 3, 1)
    if frames.shape[3] <= 4 and min(frames.shape[1:3]) >= _SMALLEST_IMAGE:
        return frames
    return row[..., None] if row.ndim == 3 and min(row.shape[1:]) >= _SMALLEST_IMAGE else None


def _rgb(frames: np.ndarray) -> np.ndarray:
    """uint8 pictures as they are; anything else stretched over its range. Two channels are polarities."""
    if frames.dtype != np.uint8 or frames.max() < 16:
        frames = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
        low, high = min(0.0, frames.min()), max(1.0, frames.max())
        frames = np.rint((frames - low) / (high - low) * 255).astype(np.uint8)
    if frames.shape[3] == 2:
        return np.stack([frames[..., 1], frames.min(3), frames[..., 0]], 3)
    return frames.repeat(3, 3) if frames.shape[3] == 1 else frames[..., :3]


def _draw_images(
    samples: list[np.ndarray],
    boxes: list[np.ndarray],
    labels: list[np.ndarray],
    classes: Sequence[str] | None,
) -> Image.Image | None:
    clips = [frames for row in samples if (frames := _as_frames(row)) is not None]
    if not clips or len(clips) < len(samples):
        return None
    if len(clips[0]) > 1:
        return drawing.stacked([drawing.draw_strip(_rgb(clip)) for clip in clips[: drawing.MOST_STRIPS]])
    # Nothing states the boxes' format, so each caption says how they were read.
    boxes = [row.reshape(-1, 4).astype(np.float64) for row in boxes if row.shape[-1:] == (4,)]
    are_corners = all((row[:, 2:] >= row[:, :2]).all() for row in boxes)
    are_shares = all(row.max(initial=0) <= 1.001 for row in boxes)
    tiles = []
    for index, clip in enumerate(clips):
        pixels = _rgb(clip)[0]
        own = labels[index].ravel() if index < len(labels) else np.zeros(0)
        if index >= len(boxes):
            name = drawing.class_name(own.item(), classes) if len(own) == 1 else None
            tiles.append(drawing.draw_tile(pixels, caption=name))
            continue
        height, width = pixels.shape[:2]
        corners = boxes[index] * ([width, height, width, height] if are_shares else 1)
        if not are_corners:
            corners[:, 2:] += corners[:, :2]
        numbers = np.nan_to_num(own) if len(own) == len(corners) else np.zeros(len(corners))
        real = (corners[:, 2:] > corners[:, :2]).all(1)  # the others are padding
        names = classes if len(own) == len(corners) else None
        caption = f"boxes read as {'xyxy' if are_corners else 'xywh'}"
        tiles.append(drawing.draw_tile(pixels, corners[real], numbers[real], names, caption))
    return drawing.draw_grid(tiles)


def _draw_series(samples: list[np.ndarray]) -> Image.Image | None:
    plots = []
    for index, row in enumerate(samples[: drawing.MOST_STRIPS]):
        if row.dtype.kind != "f" or row.ndim not in (1, 2) or len(row) < 3 or not row.size:
            return None
        series = row.reshape(len(row), -1)
        if series.shape[1] > max(_MOST_CURVES, 4 * len(series)):  # time is the last axis, as in audio
            series = series.T
        plots.append(drawing.draw_curves(series, f"#{index}"))
    return drawing.beside(plots) if plots else None


def _draw_table(fields: dict[str, Any]) -> Image.Image:
    rows = [("field", "type", "shape", "values")]
    for name, value in list(fields.items())[:_TABLE_ROWS]:
        is_listed = isinstance(value, list) and value
        found = summarize(value if is_listed else [value])
        kind = f"list of {len(value)} {found['type']}" if is_listed else found["type"]
        rows.append((name, kind, shape_text(found), values_text(found)))
    if len(fields) > _TABLE_ROWS:
        rows.append((f"and {len(fields) - _TABLE_ROWS} more", "", "", ""))
    lines = [drawing.beside(list(map(drawing.draw_text, row, _TABLE_WIDTHS))) for row in rows]
    return drawing.stacked(lines)
