"""Normalizer: the statistics and data sets that a model was trained with, and the way there and back."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.episodes.description import DataSet, Feature, field_of
from flash_data.episodes.scaling import Scale, fitted, scale_of
from flash_data.episodes.stats import DATASET_INDEX, Stats, parsed
from flash_data.errors import DataError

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
        stats: What the rules need. With `per_source` they go by the same numbers.
        other_keys: Those that there were statistics of, whether or not they are needed.
    """

    rules: Rules
    sets: dict[int, DataSet] = field(default_factory=dict)
    stats: dict[int, Stats] = field(default_factory=dict)
    other_keys: list[str] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    def to_state(self) -> dict[str, Any]:
        stats = [
            [
                number,
                {key: {stat: value.tolist() for stat, value in entry.items()} for key, entry in part.items()},
            ]
            for number, part in self.stats.items()
        ]
        sets = [[number, data.to_state()] for number, data in self.sets.items()]
        return {"rules": self.rules._asdict(), "sets": sets, "stats": stats, "other_keys": self.other_keys}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Normalizer:
        sets = {number: DataSet.from_state(data) for number, data in state["sets"]}
        stats = {number: parsed(part, None) for number, part in state["stats"]}
        return cls(Rules(**state["rules"]), sets, stats, state["other_keys"])

    @cached_property
    def fields(self) -> dict[str, Feature]:
        """As the model gets them."""
        found = {key: field for data in reversed(self.sets.values()) for key, field in data.fields.items()}
        for key in found.keys() & self.rules.pad_to.keys():
            leading = found[key].shape[:-1] if found[key].step_shape else found[key].shape
            found[key] = found[key]._replace(shape=(*leading, self.rules.pad_to[key]))
        return found

    @cached_property
    def is_per_source(self) -> bool:
        return self.rules.per_source and list(self.stats) != [0]

    def scale(self, key: str) -> Scale:
        if not self.stats:
            raise ValueError(
                f"This Policy has no statistics for {key!r}, because it has loaded no data. "
                "Pass stats=, or make it with Policy.from_checkpoint."
            )
        entries = [self.stats.get(number, {}).get(key) for number in range(max(self.stats) + 1)]
        return scale_of(
            key, self.rules.normalize[key], entries, self.rules.pad_to.get(key), self.is_per_source
        )

    def normalize(self, batch: dict[str, Any]) -> None:
        """Replaces the batch's values. Padding is zero before and after."""
        for key in self.rules.normalize:
            if not isinstance(batch.get(key), torch.Tensor):
                raise KeyError(f"normalize names {key!r}, but the batch has only {', '.join(batch)}.")
            centre, spread = self._for_rows(key, batch[key], batch, batch.get(DATASET_INDEX))
            batch[key] = (batch[key] - centre).div_(spread)
            if key in self.rules.pad_to and f"{key}_dim_is_pad" in batch:
                batch[key].masked_fill_(_by_row(batch[f"{key}_dim_is_pad"], batch[key]), 0)

    def unscaled(self, key: str, values: torch.Tensor, index: Any) -> torch.Tensor:
        """The way back from `normalize` alone."""
        if key not in self.rules.normalize:
            return values
        centre, spread = self._for_rows(key, values, None, index)
        return values * spread + centre

    def restored(self, key: str, values: torch.Tensor, batch: Mapping[str, Any], index: Any) -> torch.Tensor:
        """The whole way back: not normalised, relative or padded."""
        self._check_known(key)
        index = batch.get(DATASET_INDEX) if index is None else index
        if index is not None and self.rules.per_source:
            self.check_numbers(np.ravel(torch.as_tensor(index).tolist()).tolist())
        pads = None
        if key in self.rules.pad_to:
            pads = self._pads(key, batch, index).to(values.device)
            real, width = int((~pads).sum(1).max()), pads.shape[1]
            if not values.ndim or values.shape[-1] not in (real, width):
                raise ValueError(f"{key!r} must have {real} or {width} dimensions, not {list(values.shape)}.")
            values = torch.nn.functional.pad(values, (0, width - values.shape[-1]))
        values = self.unscaled(key, values, index)
        if key in self.rules.relative:
            if f"{key}_anchor" not in batch:
                raise ValueError(
                    f"{key!r} is relative to {self.rules.relative[key]!r}, so unnormalize needs batch=: the "
                    "loader's batch, or what prepare_observation made of an observation with that key."
                )
            anchor = batch[f"{key}_anchor"].to(values.device)
            _check_ending(key, values, anchor.shape[1:])
            values = values + _by_row(anchor, values)
        return values if pads is None else values.masked_fill(_by_row(pads, values), 0)[..., :real]

    def check_numbers(self, numbers: list[int]) -> None:
        for number in set(numbers) - (self.sets or self.stats).keys():
            raise ValueError(f"dataset_index must be one of {list(self.sets or self.stats)}, not {number!r}.")

    def _check_known(self, key: str) -> None:
        known = [*self.rules.named(), *self.fields, *self.other_keys]
        if known and key not in known:
            raise KeyError(unknown_key(key, known))

    def _pads(self, key: str, batch: Mapping[str, Any], index: Any) -> torch.Tensor:
        """[rows, width]: which dimensions are padding."""
        if f"{key}_dim_is_pad" in batch:
            return batch[f"{key}_dim_is_pad"]
        width = self.rules.pad_to[key]
        widths = {
            n: next(iter(part[key].values())).shape[-1] for n, part in self.stats.items() if key in part
        }
        if described := {n: data.fields[key] for n, data in self.sets.items() if key in data.fields}:
            widths = {number: (field.step_shape or (1,))[-1] for number, field in described.items()}
        widest = max(widths.values(), default=width)
        numbers = [-1] if index is None else torch.as_tensor(index).reshape(-1).tolist()
        return (
            torch.arange(width) >= torch.tensor([widths.get(number, widest) for number in numbers])[:, None]
        )

    def _for_rows(self, key: str, values: torch.Tensor, batch: Mapping[str, Any] | None, index: Any) -> Scale:
        place = key, values.device, values.shape, batch is None
        if (scale := self._placed.get(place)) is None:
            if len(self._placed) > _MOST_PLACED:
                self._placed.clear()
            centre, spread = self.scale(key)
            sets = centre.shape[: self.is_per_source]
            shape = self._fitted(key, tuple(centre.shape[len(sets) :]), values, batch)
            with torch.inference_mode(False):  # validation often runs first, and training reuses these
                both = torch.stack([centre, spread]).reshape(2, *sets, *shape).to(values.device)
                if batch is not None and not sets and values.numel() <= _SMALL_BATCH:
                    both = torch.stack([part.expand(values.shape) for part in both])
                scale = self._placed[place] = both[0], both[1]
        if not self.is_per_source:
            return scale
        if index is None and len(self.stats) > 1:
            raise ValueError(
                f"With per_source=True, {key!r} needs its dataset_index: from a Mix, or for unnormalize "
                "from batch= or dataset_index=."
            )
        rows = torch.as_tensor(min(self.stats) if index is None else index, device=values.device).reshape(-1)
        return _by_row(scale[0][rows], values), _by_row(scale[1][rows], values)

    def _fitted(
        self, key: str, shape: tuple[int, ...], values: torch.Tensor, batch: Mapping[str, Any] | None
    ) -> tuple[int, ...]:
        """Without a batch, the values may have any leading axes."""
        field = self.fields.get(key)
        if field is None or not (field.is_camera or _ends_with(values, field.step_shape)):
            if batch is not None:
                pads = {name: batch[name][0] for name in batch.keys() & {f"{key}_is_pad"}}
                field = field_of(key, {key: values[0], **pads})
            elif field is None and (shape == (1,) or _ends_with(values, shape)):
                return shape
            else:
                field = Feature(tuple(values.shape[-max(len(shape), 3 * (values.ndim > 3)) :]), "float32")
        shape = fitted(key, shape, field)
        if shape[-2:] != (1, 1):
            _check_ending(key, values, shape)
        return shape

    @cached_property
    def _placed(self) -> dict[tuple[Any, ...], Scale]:
        return {}


def unknown_key(key: Any, known: list[str]) -> str:
    close = difflib.get_close_matches(str(key), known, 1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"The Policy knows no key {key!r}. {hint}It knows {', '.join(dict.fromkeys(known))}."


def _by_row(rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """[B, ...] with the axes between that `values` has. A single row goes with values of any leading axes."""
    if len(rows) == 1:
        return rows[0]
    if values.ndim < rows.ndim or len(values) != len(rows):
        raise ValueError(
            f"Values of the shape {list(values.shape)} do not fit a batch of {len(rows)} samples."
        )
    return rows.reshape(len(rows), *[1] * (values.ndim - rows.ndim), *rows.shape[1:])


def _ends_with(values: torch.Tensor, shape: tuple[int, ...]) -> bool:
    return not shape or values.shape[-len(shape) :] == shape


def _check_ending(key: str, values: torch.Tensor, shape: tuple[int, ...]) -> None:
    if not _ends_with(values, shape):
        raise DataError(f"{key!r} has the shape {list(values.shape)}, which does not end in {list(shape)}")
