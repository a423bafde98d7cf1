"""A picture of a batch: the Task's own drawing, or else what can be made of any tensors."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

if TYPE_CHECKING:
    from flash_data.core.chain import Chain

_SAMPLES = 16
_SEQUENCES = 4
_FRAMES = 8
_CURVES = 12
_TABLE_ROWS = 40
_DEEPEST = 6
_SMALLEST_IMAGE = 8
_TILE = 224
_WIDTH = 4 * _TILE + 40
_GAP = 8
_LINE = 18
_INK, _FAINT, _PAPER = (30, 30, 30), (190, 190, 190), (255, 255, 255)
_COLOURS = ("#e6194b", "#1e9c3a", "#4363d8", "#e8710a", "#911eb4", "#00919c", "#c71fa8", "#8a6d00")
_LABEL_NAME = re.compile(r"(^|[._])(labels?|cls|class(es)?|targets?|y|1)$")


def picture(chain: Chain[Any], batch: Any, classes: Sequence[str] | None) -> Image.Image:
    """Draw a batch as the Task's `on_device` returned it."""
    drawn = chain.draw(batch, classes)
    if drawn is not None:
        return drawn
    fields = dict(_fields(batch, "", 0))
    panels = []
    for name, samples in fields.items():
        tiles = _image_tiles(name, samples, fields, classes) or _curve_tiles(name, samples)
        if tiles:
            panels += [_text(name), _flow(tiles)]
    return _stack([*panels, _table(fields)])


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Every leaf by its dotted path, as an array with the batch first, a list by sample, or a lone value."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, list | tuple) and value:
        if all(isinstance(item, Mapping) and item.keys() == value[0].keys() for item in value):
            value = {key: [item[key] for item in value] for key in value[0]}
        elif all(isinstance(item, tuple) and len(item) == len(value[0]) for item in value) and (
            isinstance(value, list)
        ):
            value = {index: list(column) for index, column in enumerate(zip(*value, strict=True))}
        elif depth == 0 and not all(isinstance(item, str | int | float) for item in value):
            value = dict(enumerate(value))
    if isinstance(value, Mapping) and depth < _DEEPEST:
        for key, item in value.items():
            yield from _fields(item, f"{name}.{key}" if name else str(key), depth + 1)
    else:
        leaf = [_array(item) for item in value] if isinstance(value, list | tuple) else _array(value)
        yield name or "batch", leaf


def _array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        return (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value.convert("RGB")) if isinstance(value, Image.Image) else value


def _rows(samples: Any) -> list[np.ndarray]:
    """The first samples of a field, if they are arrays of real numbers."""
    if not isinstance(samples, list) and np.ndim(samples) == 0:
        return []
    rows = [
        np.asarray(row) if isinstance(row, int | float | np.generic) else row for row in samples[:_SAMPLES]
    ]
    return rows if all(isinstance(row, np.ndarray) and row.dtype.kind in "biuf" for row in rows) else []


def _channels_last(row: np.ndarray) -> np.ndarray | None:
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


def _image_tiles(
    name: str, samples: Any, fields: dict[str, Any], classes: Sequence[str] | None
) -> list[Image.Image]:
    clips = [_channels_last(row) for row in _rows(samples)]
    if not clips or any(clip is None for clip in clips):
        return []
    boxes = next((_rows(v) for k, v in fields.items() if "box" in k.lower() and k != name), [])
    boxes = [row.reshape(-1, 4) for row in boxes if row.shape[-1:] == (4,)]
    labels = next((_rows(v) for k, v in fields.items() if _LABEL_NAME.search(k) and k != name), [])
    xyxy = all((row[:, 2:] >= row[:, :2]).all() for row in boxes)
    normalised = all(row.max(initial=0) <= 1.001 for row in boxes)
    tiles = []
    for index, clip in enumerate(clips):
        assert clip is not None
        if len(clip) > 1 and index == _SEQUENCES:
            break
        names = [_class_name(x, classes) for x in labels[index].ravel()[:1000]] if index < len(labels) else []
        shown = np.unique(np.linspace(0, len(clip) - 1, _FRAMES).round().astype(int))
        side = _TILE if len(shown) <= 4 else _TILE // 2
        frames = [_fitted(frame, side) for frame in _rgb(clip[shown])]
        caption = f"#{index}"
        if index < len(boxes):
            scale = np.tile(frames[0].size, 2) / (1 if normalised else np.tile(clip.shape[2:0:-1], 2))
            _draw_boxes(frames[0], boxes[index] * scale, names, xyxy)
            caption += f": boxes read as {'xyxy' if xyxy else 'xywh'}"
        elif len(names) == 1:
            caption += f": {names[0]}"
        strip = _flow(frames, gap=2)
        tiles.append(_stack([strip, _text(caption, strip.width)], gap=0))
    return tiles


def _class_name(label: np.generic, classes: Sequence[str] | None) -> str:
    if label.dtype.kind == "f":
        return f"{label:.3g}"
    number = int(label.item())
    return str(classes[number]) if classes is not None and 0 <= number < len(classes) else str(number)


def _fitted(frame: np.ndarray, side: int) -> Image.Image:
    scale = side / max(frame.shape[:2])
    size = max(1, round(frame.shape[1] * scale)), max(1, round(frame.shape[0] * scale))
    method = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR
    return Image.fromarray(np.ascontiguousarray(frame)).resize(size, method)


def _draw_boxes(image: Image.Image, boxes: np.ndarray, names: list[str], xyxy: bool) -> None:
    draw = ImageDraw.Draw(image)
    for number, (left, top, right, bottom) in enumerate(boxes.tolist()):
        if not xyxy:
            right, bottom = left + right, top + bottom
        if not (right > left and bottom > top):
            continue  # padding
        name = names[number] if number < len(names) else ""
        colour = _COLOURS[sum(map(ord, name)) % len(_COLOURS)]
        draw.rectangle((left, top, right, bottom), outline=colour, width=2)
        if name:
            draw.rectangle(draw.textbbox((left + 2, top), name, font=_font(11)), fill=colour)
            draw.text((left + 2, top), name, fill=_PAPER, font=_font(11))


def _curve_tiles(name: str, samples: Any) -> list[Image.Image]:
    rows = _rows(samples)[: 2 * _SEQUENCES]
    if "box" in name.lower() or not all(row.dtype.kind == "f" and row.ndim in (1, 2) for row in rows):
        return []
    if not rows or min(len(row) for row in rows) < 3 or not all(row.size for row in rows):
        return []
    return [_plot(row.reshape(len(row), -1), f"#{index}") for index, row in enumerate(rows)]


def _plot(series: np.ndarray, caption: str) -> Image.Image:
    """One curve per column, along the longer axis if the other has too many."""
    if series.shape[1] > max(_CURVES, len(series)) * 4:
        series = series.T
    series = np.nan_to_num(series[:: max(1, len(series) // (4 * _TILE)), :_CURVES], posinf=0, neginf=0)
    low, high = float(series.min()), float(series.max())
    image = Image.new("RGB", (_TILE, _TILE // 2), _PAPER)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, image.width - 1, image.height - 1), outline=_FAINT)
    xs = np.linspace(4, image.width - 5, len(series))
    for number, column in enumerate(series.T.astype(np.float64)):
        ys = 4 + (image.height - 9) * (high - column) / ((high - low) or 1)
        draw.line(list(zip(xs.tolist(), ys.tolist(), strict=True)), fill=_COLOURS[number % len(_COLOURS)])
    return _stack([image, _text(f"{caption}: {low:.3g} to {high:.3g}", _TILE)], gap=0)


def _table(fields: dict[str, Any]) -> Image.Image:
    rows = [("field", "type", "shape", "values")]
    rows += [(name, *_summary(value)) for name, value in list(fields.items())[:_TABLE_ROWS]]
    if len(fields) > _TABLE_ROWS:
        rows.append((f"and {len(fields) - _TABLE_ROWS} more", "", "", ""))
    widths = (200, 130, 190, _WIDTH - 560)
    lines = [_flow([_text(cell, width) for cell, width in zip(row, widths, strict=True)]) for row in rows]
    ImageDraw.Draw(lines[0]).line((0, _LINE - 1, _WIDTH, _LINE - 1), fill=_FAINT)
    return _stack(lines, gap=0)


def _summary(value: Any) -> tuple[str, str, str]:
    if isinstance(value, list) and value and all(isinstance(item, np.ndarray) for item in value):
        shapes = {item.shape for item in value}
        shape = f"{len(value)} x {list(value[0].shape)}{', varying' if len(shapes) > 1 else ''}"
        return f"list of {value[0].dtype}", shape, _values(np.concatenate([item.ravel() for item in value]))
    if isinstance(value, np.ndarray):
        return str(value.dtype), str(list(value.shape)), _values(value.ravel())
    if isinstance(value, list):
        return "list", f"[{len(value)}]", ", ".join(repr(item)[:80] for item in value[:8])
    return type(value).__name__, "", repr(value)[:200]


def _values(flat: np.ndarray) -> str:
    if flat.dtype.kind not in "biuf":
        return ", ".join(map(str, flat[:8]))
    if len(flat) <= 8:
        return ", ".join(f"{number:.4g}" for number in flat.tolist())
    finite = flat[np.isfinite(flat)].astype(np.float64)
    text = f"{finite.min():.4g} to {finite.max():.4g}, mean {finite.mean():.4g}" if len(finite) else ""
    return text if len(finite) == len(flat) else f"{len(flat) - len(finite)} NOT FINITE; {text}"


def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _text(text: str, width: int = _WIDTH - 2 * _GAP) -> Image.Image:
    image = Image.new("RGB", (width, _LINE), _PAPER)
    text, font = " ".join(text[:200].split()), _font(13)
    while len(text) > 3 and font.getlength(text) > width:
        text = f"{text[: min(len(text) - 4, int(len(text) * width / font.getlength(text)))]}..."
    ImageDraw.Draw(image).text((0, 1), text, fill=_INK, font=font)
    return image


def _flow(tiles: list[Image.Image], gap: int = _GAP) -> Image.Image:
    """Left to right, wrapping at the page's width."""
    places, x, y, row_height = [], 0, 0, 0
    for tile in tiles:
        if x and x + tile.width > _WIDTH:
            x, y, row_height = 0, y + row_height + gap, 0
        places.append((x, y))
        x, row_height = x + tile.width + gap, max(row_height, tile.height)
    return _pasted(tiles, places, 0)


def _stack(parts: list[Image.Image], gap: int = _GAP) -> Image.Image:
    tops = np.cumsum([gap, *(part.height + gap for part in parts[:-1])]).tolist()
    return _pasted(parts, [(gap, top) for top in tops], gap)


def _pasted(parts: list[Image.Image], places: list[tuple[int, int]], margin: int) -> Image.Image:
    ends = [(x + part.width, y + part.height) for part, (x, y) in zip(parts, places, strict=True)]
    page = Image.new("RGB", (max(x for x, _ in ends) + margin, max(y for _, y in ends) + margin), _PAPER)
    for part, place in zip(parts, places, strict=True):
        page.paste(part, place)
    return page
