"""The Task for policy training."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch.utils.data import default_collate

from flash_data.codecs import images
from flash_data.core.collate import decode_images
from flash_data.core.columns import Columns
from flash_data.core.task import Operations, Task, image_place
from flash_data.episodes.stats import Stats, parsed, pooled
from flash_data.errors import DataError
from flash_data.sources.base import Source
from flash_data.support import buffers
from flash_data.support.counters import timed
from flash_data.support.randomness import hashed, key_of, seed_from, uniforms
from flash_data.vision.geometry import color_factors, color_matrices

if TYPE_CHECKING:
    from PIL.Image import Image

_NEEDS = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantiles": ("q01", "q99")}
_CONSTANT = 1e-8  # a value that varies less is only centred, so that rounding noise is not blown up
_CROP = key_of("crop")


class Policy(Task):
    """Batches for behaviour cloning: a dict of tensors, with text and ragged columns as lists.

    Frames are the uint8 values shaped `[3, H, W]` or `[T, 3, H, W]`. They stay uint8 until `on_device`,
    which makes them floats from 0 to 1 and then normalises. Each camera of each sample draws one crop and
    one colour change for its whole window.

    Args:
        crop: Cut frames to a side or (height, width) in pixels, or to a fraction of each side: at random in
            training, else in the centre.
        size: Then resize them to this side or (height, width).
        color: In training, the most by which brightness, contrast and saturation change, as in 0.2 for
            factors from 0.8 to 1.2. Four numbers give these three and the hue's turn, in circles.
        normalize: Key -> "mean_std", or "min_max" or "quantiles", which map min to max, or q01 to q99,
            onto -1 to 1.
        stats: The statistics to normalise with: a dict like `LeRobot.stats`, or data sets (sources, or what
            `LeRobot` opens), which are pooled. By default, those of the source being loaded. Give them
            where training and evaluation read different data sets.
    """

    def __init__(
        self,
        *,
        crop: int | float | tuple[int, int] | None = None,
        size: int | tuple[int, int] | None = None,
        color: float | tuple[float, float, float, float] = 0.0,
        normalize: dict[str, Literal["mean_std", "min_max", "quantiles"]] | None = None,
        stats: str | Source | list[str | Source] | dict[str, Any] | None = None,
    ) -> None:
        is_fraction = isinstance(crop, float) and 0 < crop <= 1
        self._crop: Any = crop if is_fraction else _pixels("crop", crop)
        self._size = _pixels("size", size)
        self._jitter = (color, color, color, 0.0) if isinstance(color, int | float) else tuple(color)
        if len(self._jitter) != 4 or not all(0 <= amount <= 1 for amount in self._jitter):
            raise ValueError(f"color must be one number or four, each from 0 to 1, not {color!r}.")
        self._modes = dict(normalize or {})
        for key, mode in self._modes.items():
            if mode not in _NEEDS:
                raise ValueError(f"normalize[{key!r}] must be one of {', '.join(_NEEDS)}, not {mode!r}.")
        self._parts: list[tuple[Stats, int]] = []
        self._maps: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # key -> centre and spread
        self._placed: dict[tuple[str, torch.device], tuple[torch.Tensor, torch.Tensor]] = {}
        self._has_own_stats = stats is not None
        if isinstance(stats, Mapping):
            self._add("stats=", parsed(stats, None), 1)
        elif stats is not None:
            for given in stats if isinstance(stats, list | tuple) else [stats]:
                source: Any = given if isinstance(given, Source) else _open_without_cameras(given)
                self._add(f"data set {len(self._parts) + 1} of stats=", source.stats, _rows_in(source))

    def augment(self, sample: Any, rng: np.random.Generator) -> Any:
        return self._render_sample(sample, seed_from(rng))

    def finish(self, sample: Any) -> Any:
        return sample if self.training else self._render_sample(sample, None)

    def collate(self, samples: list[Any]) -> Any:
        if not all(isinstance(sample, Mapping) for sample in samples):
            return default_collate(samples)
        return {name: _joined(name, column) for name, column in _by_column(samples).items()}

    def on_device(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            return batch
        result = {
            name: value.to(torch.float32).div_(255) if _is_frames(value, 1) else value
            for name, value in batch.items()
        }
        for key in self._modes:
            if key not in result:
                raise KeyError(f"normalize names {key!r}, but the batch has only {', '.join(result)}.")
            centre, spread = self._map_on(key, result[key].device)
            result[key] = (result[key] - centre).div_(spread)
        return result

    def unnormalize(self, key: str, values: torch.Tensor) -> torch.Tensor:
        """Undo the normalising of `key`, as for predicted actions. It needs `stats` to be given."""
        if key not in self._modes:
            return values
        centre, spread = self._map_on(key, values.device)
        return values * spread + centre

    def _fused(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        if not isinstance(samples, Columns):
            samples = samples if prepared else [decode_images(sample) for sample in samples]
            if not all(isinstance(sample, Mapping) for sample in samples):
                return default_collate(list(samples))
        batch = {}
        for name, column in _by_column(samples).items():
            if not prepared and isinstance(samples, Columns) and isinstance(column, list) and name != "task":
                column = decode_images(column)
            if self._changes_frames(self.training) and _is_frames(column[0], 0):
                with timed("augment"):
                    column = self._render(name, column, seeds if self.training else None)
            with timed("collate"):
                batch[name] = _joined(name, column)
        return batch

    def _operations(self) -> Operations:
        wanted = {"crop": self._crop, "resize": self._size, "color": any(self._jitter)}
        augment = [(name, image_place()) for name, setting in wanted.items() if setting]
        return super()._operations() | {"augment": augment}

    def _changes_frames(self, random: bool) -> bool:
        return self._crop is not None or self._size is not None or (random and any(self._jitter))

    def _render_sample(self, sample: Any, seeds: np.ndarray | None) -> Any:
        if not isinstance(sample, Mapping) or not self._changes_frames(seeds is not None):
            return sample
        return {
            name: self._render(name, [value], seeds)[0] if _is_frames(value, 0) else value
            for name, value in sample.items()
        }

    def _render(self, name: str, column: Any, seeds: np.ndarray | None) -> np.ndarray:
        """Crop, resize and recolour one camera's windows; without seeds, only centrally."""
        windows = [np.asarray(window) for window in column]
        sizes = np.array([window.shape[:-3:-1] for window in windows])
        extents = sizes
        if isinstance(self._crop, float):
            extents = np.maximum(1, np.rint(sizes * self._crop)).astype(np.int64)
        elif self._crop is not None:
            extents = np.broadcast_to(self._crop[::-1], sizes.shape)
            if (extents > sizes).any():
                smallest = tuple(sizes.min(0)[::-1].tolist())
                raise ValueError(f"crop={self._crop} is larger than the frames of {name!r}, {smallest}.")
        corners, colors = (sizes - extents) // 2, None
        if seeds is not None:
            seeds = hashed(key_of(name), seeds)
            corners = (uniforms(hashed(_CROP, seeds), 2) * (sizes - extents + 1)).astype(np.int64)
            colors = color_matrices(color_factors(seeds, self._jitter)) if any(self._jitter) else None
        outs = extents if self._size is None else np.broadcast_to(self._size[::-1], sizes.shape)
        shapes = {
            (*window.shape[:-2], *out[::-1]) for window, out in zip(windows, outs.tolist(), strict=True)
        }
        if len(shapes) > 1:
            raise _uneven(name, shapes)
        result = buffers.empty((len(windows), *shapes.pop()))
        cut = [
            window.reshape(-1, *window.shape[-3:])[..., top : top + height, left : left + width]
            for window, (left, top), (width, height) in zip(
                windows, corners.tolist(), extents.tolist(), strict=True
            )
        ]
        targets = result.reshape(len(cut), *cut[0].shape[:2], *result.shape[-2:])
        if colors is None and np.array_equal(outs, extents):
            np.stack(cut, out=targets)
            return result
        steps = len(cut[0])
        images.render(
            [frame for window in cut for frame in window.transpose(0, 2, 3, 1)],
            images.whole(extents, outs).repeat(steps, 0),
            targets.reshape(-1, *result.shape[-3:]),
            colors=None if colors is None else colors.repeat(steps, 0),
        )
        return result

    def _learn(self, source: Any, name: str, rows: int) -> None:
        """Take a source's statistics. Each data set of a Mix calls this in turn."""
        if not self._modes or self._has_own_stats:
            return
        before = len(self._parts)
        self._add(name, source.stats, rows)
        if (before, len(self._parts)) == (1, 2):
            logging.getLogger("flash_data").warning(
                "Policy normalises the %s data with the pooled statistics of its data sets. Unless every "
                "stage reads the same ones, name them with Policy(stats=[...]).",
                self.stage,
            )

    def _add(self, name: str, stats: Stats, rows: int) -> None:
        for key, mode in self._modes.items():
            if not set(_NEEDS[mode]) <= stats.get(key, {}).keys():
                there = ", ".join(stats[key]) if key in stats else f"statistics of {', '.join(stats)}"
                raise DataError(
                    f"normalising {key!r} by {mode} needs its {' and '.join(_NEEDS[mode])}, "
                    f"but there are only {there}",
                    file=name,
                    fix="check the key, choose another mode, or pass Policy(stats=...)",
                )
        needed = {key: {stat: stats[key][stat] for stat in _NEEDS[mode]} for key, mode in self._modes.items()}
        if any(_same(needed, part) for part, _ in self._parts):
            return  # other episodes of the same data set
        # Copies of a Task share their attributes, so these are replaced and not changed.
        self._parts = [*self._parts, (needed, rows)]
        merged = pooled(*zip(*self._parts, strict=True))
        self._maps, self._placed = {}, {}
        for key, mode in self._modes.items():
            if key not in merged:
                raise DataError(f"its {key!r} has another shape than in the data sets before", file=name)
            first, second = (merged[key][stat] for stat in _NEEDS[mode])
            centre, spread = (
                (first, second) if mode == "mean_std" else ((first + second) / 2, (second - first) / 2)
            )
            if centre.shape != spread.shape or not np.isfinite([centre, spread]).all():
                cause = f"the statistics of {key!r} are not finite numbers of one shape"
                raise DataError(cause, file=name, fix="correct them, or pass Policy(stats=...)")
            self._maps[key] = torch.tensor(centre), torch.tensor(np.where(spread < _CONSTANT, 1, spread))

    def _map_on(self, key: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        if key not in self._maps:
            raise ValueError(f"This Policy has no statistics for {key!r}. Pass Policy(stats=source.stats).")
        if (key, device) not in self._placed:
            centre, spread = self._maps[key]
            with torch.inference_mode(False):  # validation often runs first, and training reuses these
                self._placed[key, device] = centre.to(device), spread.to(device)
        return self._placed[key, device]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_placed": {}}

    def _draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        from flash_data.episodes.drawing import draw_windows

        if not isinstance(batch, Mapping):
            return None
        return draw_windows(
            {
                name: (self.unnormalize(name, value) if value.is_floating_point() else value).cpu().numpy()
                if isinstance(value, torch.Tensor)
                else value
                for name, value in batch.items()
            }
        )


def _same(first: Stats, second: Stats) -> bool:
    return all(np.array_equal(first[key][stat], second[key][stat]) for key in first for stat in first[key])


def _open_without_cameras(root: Any) -> Source:
    from flash_data.episodes.lerobot import LeRobot

    return LeRobot(root, cameras=[])


def _rows_in(source: Any) -> int:
    while "_inner" in vars(source):
        source = source._inner
    return int(source._starts[-1]) if "_anchor_starts" in vars(source) else len(source)


def _pixels(name: str, value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    sides: list[Any] = [value] * 2 if isinstance(value, Real) else list(value)
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise ValueError(f"{name} must be a number of pixels or (height, width), not {value!r}.")
    return int(sides[0]), int(sides[1])


def _is_frames(value: Any, batch_axes: int) -> bool:
    return (
        isinstance(value, np.ndarray | torch.Tensor)
        and value.dtype == (torch.uint8 if isinstance(value, torch.Tensor) else np.uint8)
        and value.ndim - batch_axes in (3, 4)
        and value.shape[-3] == 3
    )


def _by_column(samples: Sequence[Any]) -> Mapping[str, Any]:
    if isinstance(samples, Columns):
        return samples.columns
    for sample in samples:
        if sample.keys() != samples[0].keys():
            raise DataError(
                f"only some samples of a batch have {', '.join(sorted(sample.keys() ^ samples[0].keys()))}",
                fix="give mixed data sets the same keys, with columns=, cameras= or .map()",
            )
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def _joined(name: str, column: Any) -> Any:
    if isinstance(column, torch.Tensor):
        return column
    if not isinstance(column, np.ndarray):
        if not all(
            isinstance(value, np.ndarray | np.number | np.bool_ | torch.Tensor | Real) for value in column
        ):
            return list(column)
        if all(isinstance(value, int | float) for value in column):
            return torch.tensor(column)
        try:
            column = np.array([np.asarray(value) for value in column])
        except ValueError:
            raise _uneven(name, {tuple(np.shape(value)) for value in column}) from None
    return torch.from_numpy(column) if column.dtype.kind in "biufc" else column.tolist()


def _uneven(name: str, shapes: set[tuple[int, ...]]) -> DataError:
    first, second, *_ = sorted(shapes)
    return DataError(
        f"{name!r} has the shapes {list(first)} and {list(second)} in one batch",
        fix="give mixed data sets the same windows and image_size=, or pad with .map()",
    )
