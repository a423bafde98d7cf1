"""The Task for policy training."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch.utils.data import default_collate

from flash_data.core.batch import Batch
from flash_data.core.chain import Explained, OpChain
from flash_data.core.collate import decode_images
from flash_data.core.info import Info, Role, Statistics, Stats
from flash_data.core.op import Op, Reseeded, run_ops
from flash_data.core.pictures import image_place
from flash_data.core.task import Task
from flash_data.episodes.frames import EachCamera, is_frames, uneven
from flash_data.episodes.stats import parsed, pooled
from flash_data.errors import DataError
from flash_data.ops.geometric import Crop, Recolor, Resize
from flash_data.sources.base import Source
from flash_data.support.randomness import hashed, key_of, seed_from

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
        return self.make_chain().placed(sample, seed_from(rng))

    def finish(self, sample: Any) -> Any:
        return sample if self.training else self.make_chain().placed(sample, None)

    def collate(self, samples: list[Any]) -> Any:
        if not all(isinstance(sample, Mapping) for sample in samples):
            return default_collate(samples)
        return {name: _joined(name, column) for name, column in _by_column(samples).items()}

    def on_device(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            return batch
        result = {
            name: value.to(torch.float32).div_(255) if is_frames(value, 1) else value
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

    def receive_info(self, info: Info) -> None:
        if self._modes and not self._has_own_stats:
            for known in filter(None, (each.statistics for each in reversed(info.each()))):
                self._learn(known)

    def make_chain(self) -> _PolicyChain:
        return _PolicyChain(self)

    def _learn(self, known: Statistics) -> None:
        before = len(self._parts)
        self._add(known.name, known.read(), known.rows)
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
                    fix="check the key, choose another mode, or pass Policy(stats=...); "
                    "a .map() that changes a key voids its statistics",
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


class _PolicyChain(OpChain[Policy]):
    def run(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        if not isinstance(samples, Batch):
            samples = samples if prepared else [decode_images(sample) for sample in samples]
            if not all(isinstance(sample, Mapping) for sample in samples):
                return default_collate(list(samples))
            prepared = True
        return super().run(samples, seeds, prepared)

    def gather(self, samples: Sequence[Any], prepared: bool) -> Batch:
        columns = {
            name: column
            if prepared or not isinstance(column, list) or name == "task"
            else decode_images(column)
            for name, column in _by_column(samples).items()
        }
        roles: dict[str, Role] = {
            name: "image" for name, column in columns.items() if is_frames(column[0], 0)
        }
        return Batch(columns, len(samples), roles=roles)

    def late_ops(self, training: bool) -> list[Op]:
        task, ops = self.task, list[Op]()
        if task._crop is not None:
            size = task._crop if isinstance(task._crop, float) else task._crop[::-1]
            ops.append(Reseeded(Crop(size, is_random=training), functools.partial(hashed, _CROP)))
        if task._size is not None:
            ops.append(Resize(task._size[::-1]))
        if training and any(task._jitter):
            ops.append(Recolor(task._jitter))
        return [EachCamera(ops)] if ops else []

    def layout(self, batch: Batch) -> dict[str, Any]:
        return {name: _joined(name, column) for name, column in batch.columns.items()}

    def placed(self, sample: Any, seeds: np.ndarray | None) -> Any:
        ops = self.late_ops(seeds is not None)
        return (
            run_ops(ops, self.gather([sample], True), seeds)[0]
            if ops and isinstance(sample, Mapping)
            else sample
        )

    def explain(self) -> Explained:
        return super().explain() | {"prepare": [("decode", image_place())]}

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        from flash_data.episodes.drawing import draw_windows

        if not isinstance(batch, Mapping):
            return None
        return draw_windows(
            {
                name: (self.task.unnormalize(name, value) if value.is_floating_point() else value)
                .cpu()
                .numpy()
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
    known = source.make_info().statistics
    return len(source) if known is None else known.rows


def _pixels(name: str, value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    sides: list[Any] = [value] * 2 if isinstance(value, Real) else list(value)
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise ValueError(f"{name} must be a number of pixels or (height, width), not {value!r}.")
    return int(sides[0]), int(sides[1])


def _by_column(samples: Sequence[Any]) -> Mapping[str, Any]:
    if isinstance(samples, Batch):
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
            raise uneven(name, {tuple(np.shape(value)) for value in column}) from None
    return torch.from_numpy(column) if column.dtype.kind in "biufc" else column.tolist()
