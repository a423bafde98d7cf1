"""Normalizer: the statistics and data sets that a model was trained with, and the way there and back."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.episodes.schema import DATASET_INDEX, DataSet, Feature
from flash_data.episodes.statistics import Entry, Stats, parsed, pooled_entry
from flash_data.errors import DataError

NEEDS = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantiles": ("q01", "q99")}
MEASURE = "pass Policy(stats=fd.episodes.measure_stats(source))"
Scale = tuple[torch.Tensor, torch.Tensor]  # centre and spread
Index = torch.Tensor | int | None  # each row's `dataset_index`, or that of all
_CONSTANT = 1e-8  # a value that varies less is only centred, so that rounding noise is not blown up
_SMALL_BATCH = 1 << 16  # numbers; up to here scales get the batch's shape, since broadcasting is slower
_MOST_PLACED = 256


class Rules(NamedTuple):
    """The arguments of a Policy that concern numbers."""

    normalize: dict[str, Any]
    relative: dict[str, str]
    pad_to: dict[str, int]
    per_source: bool

    def named(self) -> list[str]:
        return list(dict.fromkeys([*self.normalize, *self.relative, *self.relative.values(), *self.pad_to]))


@dataclass
class Normalizer:
    """
    Attributes:
        sets: By `dataset_index`.
        stats: What the rules need, and a "count" for pooling. With `per_source` they go by the same numbers.
        other_keys: Those that there were statistics of, whether or not they are needed.
    """

    rules: Rules
    sets: dict[int, DataSet] = field(default_factory=dict)
    stats: dict[int, Stats] = field(default_factory=dict)
    other_keys: list[str] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    def to_state(self) -> dict[str, Any]:
        return {
            "rules": self.rules._asdict(),
            "sets": [[number, data.to_state()] for number, data in self.sets.items()],
            "stats": [[number, _as_lists(part)] for number, part in self.stats.items()],
            "other_keys": self.other_keys,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Normalizer:
        sets = {number: DataSet.from_state(data) for number, data in state["sets"]}
        stats = {number: parsed(part, None) for number, part in state["stats"]}
        return cls(Rules(**state["rules"]), sets, stats, state["other_keys"])

    @cached_property
    def fields(self) -> dict[str, Feature]:
        """As the model gets them."""
        found = {key: value for data in reversed(self.sets.values()) for key, value in data.fields.items()}
        for key in found.keys() & self.rules.pad_to.keys():
            leading = found[key].shape[:-1] if found[key].step_shape else found[key].shape
            found[key] = found[key]._replace(shape=(*leading, self.rules.pad_to[key]))
        return found

    @cached_property
    def is_per_source(self) -> bool:
        return self.rules.per_source and list(self.stats) != [0]

    def normalize(self, batch: dict[str, Any]) -> None:
        """Replaces the batch's values. Padding is zero before and after."""
        for key in self.rules.normalize:
            if not isinstance(batch.get(key), torch.Tensor):
                raise KeyError(f"normalize names {key!r}, but the batch has only {', '.join(batch)}.")
            centre, spread = self._for_rows(key, batch[key], batch, batch.get(DATASET_INDEX))
            batch[key] = (batch[key] - centre).div_(spread)
            if key in self.rules.pad_to and f"{key}_dim_is_pad" in batch:
                batch[key].masked_fill_(_by_row(batch[f"{key}_dim_is_pad"], batch[key]), 0)

    def unscaled(self, key: str, values: torch.Tensor, index: Index) -> torch.Tensor:
        """The way back from `normalize` alone."""
        if key not in self.rules.normalize:
            return values
        centre, spread = self._for_rows(key, values, None, index)
        return values * spread + centre

    def restored(
        self, key: str, values: torch.Tensor, batch: Mapping[str, Any], index: Index
    ) -> torch.Tensor:
        """The whole way back: not normalised, relative or padded."""
        known = [*self.rules.named(), *self.fields, *self.other_keys]
        if known and key not in known:
            raise unknown_key(key, known)
        index = batch.get(DATASET_INDEX) if index is None else index
        if index is not None and self.rules.per_source:
            self.check_numbers(_listed(index))
        if key not in self.rules.pad_to:
            return self._absolute(key, self.unscaled(key, values, index), batch)
        pads = self._pads(key, batch, index).to(values.device)
        real = int((~pads).sum(1).max())
        width = pads.shape[1]
        if not values.ndim or values.shape[-1] not in (real, width):
            raise ValueError(f"{key!r} must have {real} or {width} dimensions, not {list(values.shape)}.")
        values = torch.nn.functional.pad(values, (0, width - values.shape[-1]))
        values = self._absolute(key, self.unscaled(key, values, index), batch)
        return values.masked_fill(_by_row(pads, values), 0)[..., :real]

    def check_numbers(self, numbers: list[int]) -> None:
        known = list(self.sets or self.stats)
        for number in numbers:
            if number not in known:
                raise ValueError(f"dataset_index must be one of {known}, not {number!r}.")

    def scale(self, key: str) -> Scale:
        """For all data sets together, or along a first axis for each. Padding is left as it is."""
        if not self.stats:
            raise ValueError(
                f"This Policy has no statistics for {key!r}, because it has loaded no data. "
                "Pass stats=, or make it with Policy.from_checkpoint."
            )
        mode = self.rules.normalize[key]
        entries = {number: part[key] for number, part in self.stats.items() if key in part}
        shape = _common_shape(key, set(map(shape_of, entries.values())), self.rules.pad_to.get(key))
        if not self.is_per_source:
            entries = {0: _pooled([entries[number] for number in sorted(entries)], mode)}
        centre = np.zeros((max(self.stats) + 1, *shape), np.float32)
        spread = np.ones_like(centre)
        for number, entry in entries.items():
            first, second = (entry[stat] for stat in NEEDS[mode])
            if mode != "mean_std":
                first, second = (first + second) / 2, (second - first) / 2
            centre[number, ..., : first.shape[-1]] = first
            spread[number, ..., : first.shape[-1]] = second
        spread[spread < _CONSTANT] = 1
        rows = slice(None) if self.is_per_source else 0
        return torch.tensor(centre[rows]), torch.tensor(spread[rows])

    def _absolute(self, key: str, values: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
        if key not in self.rules.relative:
            return values
        if f"{key}_anchor" not in batch:
            raise ValueError(
                f"{key!r} is relative to {self.rules.relative[key]!r}, so unnormalize needs batch=: the "
                "loader's batch, or what prepare_observation made of an observation with that key."
            )
        anchor = batch[f"{key}_anchor"].to(values.device)
        _check_ending(key, values, anchor.shape[1:])
        return values + _by_row(anchor, values)

    def _pads(self, key: str, batch: Mapping[str, Any], index: Index) -> torch.Tensor:
        """[rows, width]: which dimensions are padding."""
        if f"{key}_dim_is_pad" in batch:
            return batch[f"{key}_dim_is_pad"]
        shapes = {n: data.fields[key].step_shape for n, data in self.sets.items() if key in data.fields}
        shapes = shapes or {n: shape_of(part[key]) for n, part in self.stats.items() if key in part}
        widths = {number: shape[-1] if shape else 1 for number, shape in shapes.items()}
        widest = max(widths.values(), default=self.rules.pad_to[key])
        own = [widest] if index is None else [widths.get(number, widest) for number in _listed(index)]
        return torch.arange(self.rules.pad_to[key]) >= torch.tensor(own)[:, None]

    def _for_rows(
        self, key: str, values: torch.Tensor, batch: Mapping[str, Any] | None, index: Index
    ) -> Scale:
        """The scale in a shape that goes with the values. Without a batch, they may have any leading axes."""
        place = key, values.device, values.shape, batch is None
        if (scale := self._placed.get(place)) is None:
            if len(self._placed) > _MOST_PLACED:
                self._placed.clear()
            scale = self._placed[place] = self._beside(key, values, batch)
        if not self.is_per_source:
            return scale
        if index is None and len(self.stats) > 1:
            raise ValueError(
                f"With per_source=True, {key!r} needs its dataset_index: from a Mix, or for unnormalize "
                "from batch= or dataset_index=."
            )
        rows = torch.as_tensor(min(self.stats) if index is None else index, device=values.device).reshape(-1)
        return _by_row(scale[0][rows], values), _by_row(scale[1][rows], values)

    def _beside(self, key: str, values: torch.Tensor, batch: Mapping[str, Any] | None) -> Scale:
        centre, spread = self.scale(key)
        sets = centre.shape[:1] if self.is_per_source else ()
        shape = self._fitted(key, tuple(centre.shape[len(sets) :]), values, batch)
        with torch.inference_mode(False):  # validation often runs first, and training reuses these
            both = torch.stack([centre, spread]).reshape(2, *sets, *shape).to(values.device)
            if batch is not None and not sets and values.numel() <= _SMALL_BATCH:
                both = torch.stack([part.expand(values.shape) for part in both])
            return both[0], both[1]

    def _fitted(
        self, key: str, shape: tuple[int, ...], values: torch.Tensor, batch: Mapping[str, Any] | None
    ) -> tuple[int, ...]:
        feature = self.fields.get(key)
        if feature is None or not (feature.is_camera or _ends_with(values, feature.step_shape)):
            if batch is not None:
                pads = batch.get(f"{key}_is_pad")
                feature = Feature.of(values[0], None if pads is None else pads[0])
            elif feature is None and (shape == (1,) or _ends_with(values, shape)):
                return shape
            else:
                axes = max(len(shape), 3 if values.ndim > 3 else 0)  # they may be frames
                feature = Feature(tuple(values.shape[-axes:]), "float32")
        shape = fitted(key, shape, feature)
        if shape[-2:] != (1, 1):
            _check_ending(key, values, shape)
        return shape

    @cached_property
    def _placed(self) -> dict[tuple[Any, ...], Scale]:
        return {}


def shape_of(entry: Entry) -> tuple[int, ...]:
    return next(value.shape for stat, value in entry.items() if stat != "count")


def fitted(key: str, shape: tuple[int, ...], feature: Feature, name: str | None = None) -> tuple[int, ...]:
    """The shape in which statistics of this shape apply to a sample's feature, from its last axis on."""
    step = feature.step_shape
    is_picture = len(step) >= 3 and step[-3] == 3 and (feature.is_camera or shape[-1] != step[-1])
    if is_picture and math.prod(shape) in (1, 3):
        return math.prod(shape), 1, 1
    if shape == (1,) and not step:
        return ()
    is_by_channel = len(step) >= 3 and shape == (step[-3], 1, 1)
    is_in_unmarked_window = feature.steps is None and shape == step[1:]
    if shape in (step, feature.shape) or is_by_channel or is_in_unmarked_window:
        return shape
    raise DataError(
        f"{key!r} has the shape {list(step)}, but its statistics have the shape {list(shape)}",
        file=name,
        fix=f"correct them, or {MEASURE}",
    )


def unknown_key(key: object, known: list[str]) -> KeyError:
    close = difflib.get_close_matches(str(key), known, 1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return KeyError(f"The Policy knows no key {key!r}. {hint}It knows {', '.join(dict.fromkeys(known))}.")


def _common_shape(key: str, shapes: set[tuple[int, ...]], width: int | None) -> tuple[int, ...]:
    """Of several data sets' statistics, once they are padded to `width`."""
    if not shapes:
        raise DataError(f"there are no statistics of {key!r}", fix=f"check the key, or {MEASURE}")
    if width is not None and max(shape[-1] for shape in shapes) > width:
        cause = f"the statistics of {key!r} have more dimensions than pad_to[{key!r}], which is {width}"
        raise DataError(cause)
    padded = shapes if width is None else {(*shape[:-1], width) for shape in shapes}
    if len(padded) > 1:
        first, second, *_ = sorted(shapes)
        raise DataError(
            f"{key!r} has the shape {list(first)} in one data set and {list(second)} in another",
            fix=f"pad it with Policy(pad_to={{{key!r}: ...}})",
        )
    return min(padded)


def _pooled(entries: Sequence[Entry], mode: str) -> Entry:
    """Each dimension over the data sets that have it. One that is there twice counts once."""
    stats = NEEDS[mode]
    distinct = {b"".join(entry[stat].tobytes() for stat in stats): entry for entry in entries}.values()
    widths = sorted({shape_of(entry)[-1] for entry in distinct})
    pieces = []
    for start, end in pairwise([0, *widths]):
        having = [entry for entry in distinct if shape_of(entry)[-1] >= end]
        cut = [{stat: entry[stat][..., start:end] for stat in stats} for entry in having]
        pieces.append(pooled_entry(cut, [entry["count"][0] for entry in having]))
    return {stat: np.concatenate([piece[stat] for piece in pieces], -1) for stat in stats}


def _as_lists(stats: Stats) -> dict[str, dict[str, Any]]:
    return {key: {stat: value.tolist() for stat, value in entry.items()} for key, entry in stats.items()}


def _listed(index: torch.Tensor | int) -> list[int]:
    return torch.as_tensor(index).reshape(-1).tolist()


def _by_row(rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """[B, ...] with the axes between that `values` has. A single row goes with values of any leading axes."""
    if len(rows) == 1:
        return rows[0]
    if values.ndim < rows.ndim or len(values) != len(rows):
        shape = list(values.shape)
        raise ValueError(f"Values of the shape {shape} do not fit a batch of {len(rows)} samples.")
    return rows.reshape(len(rows), *[1] * (values.ndim - rows.ndim), *rows.shape[1:])


def _ends_with(values: torch.Tensor, shape: tuple[int, ...]) -> bool:
    return not shape or values.shape[-len(shape) :] == shape


def _check_ending(key: str, values: torch.Tensor, shape: tuple[int, ...]) -> None:
    if not _ends_with(values, shape):
        raise DataError(f"{key!r} has the shape {list(values.shape)}, which does not end in {list(shape)}")
