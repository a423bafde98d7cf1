"""Brings the columns of different robots to one form: relative, padded, and with every camera."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from flash_data.episodes.description import DataSet, Feature, field_of
from flash_data.episodes.frames import uneven
from flash_data.episodes.stats import DATASET_INDEX
from flash_data.errors import DataError

if TYPE_CHECKING:
    Rows = np.ndarray | slice


@dataclass(frozen=True)
class Lineup:
    """The data sets that a Policy knows, by `dataset_index`.

    Attributes:
        trained: Those of training, by whose numbers the model and the statistics go.
        loaded: Those that this loader reads.
        numbers: For each of the latter, its number among the former, where it has one.
        single_frames: Cameras have no time axis, as in an observation of one step.
    """

    trained: dict[int, DataSet] = field(default_factory=dict)
    loaded: dict[int, DataSet] = field(default_factory=dict)
    numbers: dict[int, int] = field(default_factory=dict)
    single_frames: bool = False

    @classmethod
    def of(cls, trained: dict[int, DataSet], loaded: dict[int, DataSet]) -> Lineup:
        """Data sets are matched by where they are stored, or else by their place in the Mix."""
        numbers = {}
        for number, data in loaded.items():
            same = [other for other, known in trained.items() if data.origin and known.origin == data.origin]
            if len(same) > 1:  # it is in the Mix twice, perhaps with other maps
                same = [
                    other
                    for other in same
                    if trained[other].mapped == data.mapped and trained[other].renamed == data.renamed
                ]
            if len(same) == 1:
                numbers[number] = same[0]
            elif len(loaded) == 1 and data.index in trained:
                numbers[number] = data.index
        if trained.keys() == loaded.keys() and all(own == other for own, other in numbers.items()):
            numbers = {number: number for number in loaded}
        return cls(trained, loaded, numbers)

    @cached_property
    def fields(self) -> dict[str, Feature]:
        """Every key that some data set has, as the first of them has it."""
        sets = [*self.loaded.values(), *self.trained.values()]
        return {key: field for data in reversed(sets) for key, field in data.fields.items()}

    @cached_property
    def optional_cameras(self) -> list[str]:
        """Those that some data sets of a Mix have and others lack."""
        return [
            key
            for key, field in self.fields.items()
            if field.is_camera
            and any(
                len({key in data.fields for data in sets.values() if data.fields}) > 1
                for sets in (self.trained, self.loaded)
            )
        ]

    @cached_property
    def is_numbered(self) -> bool:
        """Whether the samples' `dataset_index` is their data set's number, and not the user's own or gone."""
        return all(data.index == number for number, data in self.loaded.items() if data.fields)

    def renumbered(self, columns: Mapping[str, Any], count: int) -> dict[str, np.ndarray]:
        """The column `dataset_index` by training's numbers, if the samples' own is not that already."""
        if not self.loaded or self.numbers.keys() != self.loaded.keys() or self.trained is self.loaded:
            return {}
        if DATASET_INDEX not in columns:
            is_due = len(self.loaded) == 1 and any(data.index == n for n, data in self.trained.items())
            return {DATASET_INDEX: np.full(count, min(self.numbers.values()))} if is_due else {}
        if not self.is_numbered or all(own == other for own, other in self.numbers.items()):
            return {}
        return {DATASET_INDEX: np.array([self.numbers[int(own)] for own in columns[DATASET_INDEX]])}


def relative_to(
    key: str, origin: str, columns: Mapping[str, np.ndarray], fields: Mapping[str, Feature]
) -> tuple[np.ndarray, np.ndarray]:
    """The column `key` less the column `origin` at the anchor step, and the latter."""
    step, anchor = anchor_step(key, origin, fields), columns[origin]
    anchor = np.array(anchor if step is None else anchor[:, step], np.result_type(anchor, np.float32))
    values = columns[key]
    if values.ndim == anchor.ndim:
        return values - anchor, anchor
    # Repeated, because broadcasting along so short an axis is several times slower.
    moved = anchor[:, None].repeat(values.shape[1], 1).astype(np.result_type(values, anchor), copy=False)
    return np.subtract(values, moved, out=moved), anchor


def anchor_step(key: str, origin: str, fields: Mapping[str, Feature]) -> int | None:
    """Where the anchor is in the window of `origin`, if it has one, once `key` is known to fit it."""
    for name in (key, origin):
        if name not in fields or fields[name].dtype == "object" or fields[name].is_camera:
            raise DataError(f"relative names {name!r}, but the samples have no numbers of that name")
    moved, fixed = fields[key], fields[origin]
    has_unmarked_window = moved.steps is None and fixed.step_shape and moved.shape[1:] == fixed.step_shape
    if moved.step_shape != fixed.step_shape and not has_unmarked_window:
        raise DataError(
            f"{key!r} cannot be relative to {origin!r}: a step of the one has the shape "
            f"{list(moved.step_shape)}, and of the other {list(fixed.step_shape)}",
            fix="add a key that fits with .map(), with zeros for what is to stay absolute",
        )
    if fixed.steps is not None and 0 not in fixed.steps:
        raise DataError(
            f"{key!r} cannot be relative to {origin!r}, whose window is not known to hold the anchor step",
            fix="add the offset 0 to its window, or add that step as a key of its own with .map()",
        )
    return None if fixed.steps is None else fixed.steps.index(0)


def aligned(
    columns: Mapping[str, Any],
    count: int,
    lineup: Lineup,
    relative: Mapping[str, str],
    pad_to: Mapping[str, int],
) -> dict[str, np.ndarray]:
    """The columns that `relative` and `pad_to` change or add."""
    keys = list(dict.fromkeys([*relative, *relative.values(), *pad_to]))
    for key in keys:
        if key not in columns:
            raise KeyError(f"relative or pad_to names {key!r}, but the batch has only {', '.join(columns)}.")
    result: dict[str, np.ndarray] = {}
    for rows, fields in _alike(columns, keys, lineup) if keys else ():
        given = {key: _taken(key, columns[key], rows) for key in keys}
        made = {key: given[key] for key in pad_to}
        for key, origin in relative.items():
            made[key], made[f"{key}_anchor"] = relative_to(key, origin, given, fields)
        for key, width in pad_to.items():
            own = width_of(key, fields[key], width)
            for name in made.keys() & {key, f"{key}_anchor"}:
                made[name] = _padded(made[name] if fields[key].step_shape else made[name][..., None], width)
            made[f"{key}_dim_is_pad"] = np.tile(np.arange(width) >= own, (len(made[key]), 1))
        if isinstance(rows, slice):
            return made
        for name, values in made.items():
            whole = result[name] if name in result else np.empty((count, *values.shape[1:]), values.dtype)
            if whole.shape[1:] != values.shape[1:]:
                raise uneven(name, {whole.shape[1:], values.shape[1:]})
            result[name] = whole.astype(np.result_type(whole, values), copy=False)
            result[name][rows] = values
    return result


def with_every_camera(
    columns: Mapping[str, Any], count: int, lineup: Lineup, placed: Callable[[dict[str, Any]], Any]
) -> dict[str, Any]:
    """The columns of cameras that some data sets lack, in which None becomes zeros. `placed` moves frames."""
    result: dict[str, Any] = {}
    for key in lineup.optional_cameras:
        windows, field = columns.get(key, [None] * count), lineup.fields[key]
        result[f"{key}_is_missing"] = missing = np.array([window is None for window in windows])
        if not missing.any():
            continue
        shape = field.step_shape if lineup.single_frames else field.shape
        model = placed({key: np.zeros(shape, np.uint8)})[key] if missing.all() else windows[missing.argmin()]
        stand_ins = {key: np.zeros_like(np.asarray(model))}
        if (pads := lineup.fields.get(f"{key}_is_pad")) is not None and not lineup.single_frames:
            stand_ins[f"{key}_is_pad"] = np.ones(pads.shape, bool)
        for name, stand_in in stand_ins.items():
            result[name] = [
                stand_in if value is None else value for value in columns.get(name, [None] * count)
            ]
    return result


def width_of(key: str, field: Feature, most: int) -> int:
    """The length of its last axis, which `pad_to` brings to `most`. A single number counts as one."""
    width = field.step_shape[-1] if field.step_shape else 1
    if field.dtype == "object" or field.is_camera:
        raise DataError(f"pad_to names {key!r}, but the samples have no numbers of that name")
    if width > most:
        raise DataError(f"{key!r} has {width} dimensions, more than {most}", fix=f"raise pad_to[{key!r}]")
    return width


def _alike(
    columns: Mapping[str, Any], keys: Sequence[str], lineup: Lineup
) -> Iterator[tuple[Rows, Mapping[str, Feature]]]:
    """The rows of each data set in a batch, and its fields."""
    sets = {number: data.fields for number, data in lineup.loaded.items() if data.fields}
    if len(sets) == 1 == len(lineup.loaded):
        yield slice(None), next(iter(sets.values()))
    elif sets and len(sets) == len(lineup.loaded) and lineup.is_numbered:
        owners = np.asarray(columns[DATASET_INDEX])
        for number in np.unique(owners).tolist():
            yield np.flatnonzero(owners == number), sets[number]
    else:
        by_shapes: dict[tuple[Any, ...], list[int]] = {}
        for row in range(len(columns[keys[0]])):
            by_shapes.setdefault(tuple(tuple(np.shape(columns[key][row])) for key in keys), []).append(row)
        for shapes, rows in by_shapes.items():
            fitting = (f for f in sets.values() if shapes == tuple(key in f and f[key].shape for key in keys))
            sample = {name: column[rows[0]] for name, column in columns.items()}
            yield np.array(rows), next(fitting, {key: field_of(key, sample) for key in keys})


def _taken(key: str, column: Any, rows: Rows) -> np.ndarray:
    if not isinstance(column, list):
        return np.asarray(column)[rows]
    values = column if isinstance(rows, slice) else [column[row] for row in rows.tolist()]
    try:
        return np.array(
            [np.asarray(value) for value in values], np.float32 if type(values[0]) is float else None
        )
    except ValueError:
        raise uneven(key, {tuple(np.shape(value)) for value in values}) from None


def _padded(values: np.ndarray, width: int) -> np.ndarray:
    padded = np.zeros((*values.shape[:-1], width), values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded
