"""Settles, before the first batch, which data sets a Policy will see and which statistics it goes by."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flash_data.core.reader import Reader
from flash_data.episodes import sampling
from flash_data.episodes.aligning import Lineup, anchor_step, width_of
from flash_data.episodes.description import DataSet, describe
from flash_data.episodes.normalizer import Normalizer, Rules
from flash_data.episodes.scaling import MEASURE, NEEDS, by_channel, fitted, needed
from flash_data.episodes.sources.lerobot import LeRobot
from flash_data.episodes.statistics import measure as measuring
from flash_data.episodes.stats import Stats, parsed
from flash_data.errors import DataError
from flash_data.sources.base import Source

_COMPARED_SAMPLES = 512


@dataclass(frozen=True)
class Knowledge:
    """All that a Policy knows of numbers.

    Attributes:
        given: From `stats=`.
        trained: What a loader has settled on, or else what training's has.
        latest: Shared by all copies, so that the user's own Policy can undo what its loaders did.
    """

    rules: Rules
    given: Normalizer | None = None
    trained: Normalizer | None = None
    lineup: Lineup = field(default_factory=Lineup)
    latest: list[Normalizer] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "latest": []}  # or two Policies with the same arguments would differ

    @property
    def normalizer(self) -> Normalizer:
        return self.trained or (self.latest[0] if self.latest else self.given) or Normalizer(self.rules)


def from_argument(stats: Any, rules: Rules) -> Normalizer:
    """What `stats=` stands for."""
    sets, parts, keys = dict[int, DataSet](), dict[int, Stats](), list[str]()
    for entry in stats if isinstance(stats, list | tuple) else [stats]:
        first, name = max(parts, default=-1) + 1, f"entry {len(parts) + 1} of stats="
        is_path = not isinstance(entry, Source | Mapping)
        if is_path and rules.relative.keys() & rules.normalize.keys():
            raise ValueError("Relative values depend on their window, so give stats= sources, not paths.")
        source = LeRobot(entry, cameras=[]) if is_path else entry
        if isinstance(source, Mapping):
            found = parsed(source, None)
            sets[first], parts[first] = (
                DataSet(),
                _present(found, rules, "stats=", 1 if entry is stats else None),
            )
            keys += found
            continue
        for number, reader in sampling.each_data_set(source.make_reader()).items():
            data = _described(reader, None, is_needed=True)
            parts[first + number] = _statistics(reader, data, rules, name)
            sets[first + number] = DataSet(data.origin) if is_path else data
            keys += [*data.fields, *(source.features if is_path else ())]
    _refuse_absent(parts, rules, keys, "stats=")
    return Normalizer(rules, sets, parts, list(dict.fromkeys(keys)))


def studied(
    known: Knowledge, reader: Reader, training: bool, steps: Callable[[Any], Any] | None
) -> Knowledge:
    """With what a loader of this reader needs. `steps` is a subclass's own work on each sample."""
    if not training and known.trained is None and known.latest:  # this Policy has a training loader
        known = replace(known, trained=known.latest[0])
    rules, readers, source = known.rules, sampling.each_data_set(reader), known.given or known.trained
    is_needed = bool(rules.normalize) and source is None
    if is_needed and not training:
        raise ValueError(
            "Policy must normalise evaluation data with training's statistics, and they are not at hand. "
            "Give the DataModule its training data or a ckpt_path, use Policy.from_checkpoint or the Policy "
            "of the training loader, or pass Policy(stats=...)."
        )
    looks = bool(rules.named()) or len(readers) > 1
    loaded = {
        number: _described(part, steps, is_needed) if looks or sampling.windows_in(part) else DataSet()
        for number, part in readers.items()
    }
    readers = {n: part if steps is None else sampling.through(part, steps) for n, part in readers.items()}
    trained = loaded if training or known.trained is None else known.trained.sets
    lineup = Lineup.of(trained, loaded)
    if source is None:
        stats = {
            n: _statistics(readers[n], data, rules, measuring.name_of(readers[n]))
            for n, data in loaded.items()
        }
        _refuse_absent(
            stats,
            rules,
            [key for data in loaded.values() for key in data.fields],
            measuring.name_of(readers[min(readers)]),
        )
    else:
        stats = _adopted(source, rules, trained)
    normalizer = Normalizer(rules, trained, _by_channel(stats, lineup), source.other_keys if source else [])
    for number, data in loaded.items():
        _check_fit(normalizer, lineup, number, measuring.name_of(readers[number]))
        if known.given is not None and training:
            _refuse_stale(normalizer, number, readers[number], data)
    for key in rules.normalize:
        normalizer.scale(key)
    if training or known.trained is not None:
        known.latest[:] = [normalizer]
    return replace(known, trained=normalizer, lineup=lineup)


def _described(reader: Reader, steps: Callable[[Any], Any] | None, is_needed: bool) -> DataSet:
    if not sampling.can_look_at(reader):
        return DataSet()
    try:
        data = describe(reader)
        if steps is None:
            return data
        after = describe(sampling.through(reader, steps))
        return replace(data, fields=after.fields, observed=data.fields, stepped=after.mapped)
    except Exception:
        if is_needed:
            raise
        return DataSet()  # the loader will meet the fault itself, and name or skip the sample


def _statistics(reader: Reader, data: DataSet, rules: Rules, name: str) -> Stats:
    modes = {key: mode for key, mode in rules.normalize.items() if key in data.fields}
    for key in modes:
        if data.fields[key].dtype == "object":
            raise DataError(f"normalize names {key!r}, which holds no numbers", file=name)
    found = measuring.statistics_of(
        reader, data, {k: NEEDS[mode] for k, mode in modes.items()}, rules.relative
    )
    stats = needed(found, modes, name)
    if absent := rules.normalize.keys() - modes.keys() - rules.relative.keys():
        # Such as a camera that was left out of a source which is only there for its statistics.
        stored = {} if sampling.is_mapped(reader) else measuring.stored_stats(reader)
        stats |= _present(
            {key: stored[key] for key in absent & stored.keys()}, rules, name, measuring.rows_in(reader)
        )
    return stats


def _present(stats: Stats, rules: Rules, name: str, rows: int | None) -> Stats:
    return needed(stats, {key: mode for key, mode in rules.normalize.items() if key in stats}, name, rows)


def _refuse_absent(parts: Mapping[int, Stats], rules: Rules, keys: list[str], name: str) -> None:
    for key, mode in rules.normalize.items():
        if not any(key in stats for stats in parts.values()):
            needed({other: {} for other in keys if other != key}, {key: mode}, name)


def _adopted(source: Normalizer, rules: Rules, trained: dict[int, DataSet]) -> dict[int, Stats]:
    """The statistics of `stats=` or of training, by the numbers of these data sets."""
    name = "the training data"
    for key in rules.normalize:
        if source.rules.relative.get(key) != rules.relative.get(key):
            raise ValueError(f"Training and evaluation must agree on relative[{key!r}], or be given stats=.")
    stats = {number: _present(part, rules, name, None) for number, part in source.stats.items()}
    _refuse_absent(stats, rules, list(source.rules.normalize), name)
    if not rules.per_source or not rules.normalize or source.sets is trained:
        return stats
    numbers = Lineup.of(source.sets, trained).numbers
    if numbers.keys() != trained.keys() or not stats.keys() >= set(numbers.values()):
        raise DataError(
            f"per_source=True cannot match {len(stats)} statistics to {len(trained)} data sets",
            fix="give stats= a list with an entry for each source of the Mix, in its order",
        )
    return {own: stats[other] for own, other in numbers.items()}


def _by_channel(stats: dict[int, Stats], lineup: Lineup) -> dict[int, Stats]:
    result = {number: dict(part) for number, part in stats.items()}
    for part in result.values():
        for key, entry in part.items():
            if key in lineup.fields and lineup.fields[key].is_camera:
                fitted(key, next(iter(entry.values())).shape, lineup.fields[key])
                if max(value.max() for stat, value in entry.items() if stat != "count") > 2:
                    cause = (
                        f"the statistics of the camera {key!r} are not on its scale, which goes from 0 to 1"
                    )
                    raise DataError(cause, fix=f"divide them by 255, or {MEASURE}")
                part[key] = by_channel(entry) or entry
    return result


def _check_fit(normalizer: Normalizer, lineup: Lineup, number: int, name: str) -> None:
    rules, data, parts = normalizer.rules, lineup.loaded[number], list(normalizer.stats.values())
    if normalizer.is_per_source and rules.normalize and data.fields:
        parts = [normalizer.stats[_trained_number(lineup, number, name)]]
    for key in rules.relative.keys() & data.fields.keys():
        anchor_step(key, rules.relative[key], data.fields)
    for key in rules.pad_to.keys() & data.fields.keys():
        width_of(key, data.fields[key], rules.pad_to[key])
    for key in rules.normalize.keys() & data.fields.keys():
        shapes, own = (
            [next(iter(part[key].values())).shape for part in parts if key in part],
            data.fields[key],
        )
        if not shapes:
            raise DataError(f"there are no statistics of its {key!r}", file=name, fix="add them to stats=")
        shape = max(shapes)
        if key in rules.pad_to and (not rules.per_source or shape[-1] == rules.pad_to[key]):
            shape = *shape[:-1], min(shape[-1], width_of(key, own, rules.pad_to[key]))  # others may be wider
        if len(set(shapes)) == 1 or key in rules.pad_to:  # else `scale` says what is wrong
            fitted(key, shape, own, name)


def _trained_number(lineup: Lineup, number: int, name: str) -> int:
    index = lineup.loaded[number].index
    if lineup.is_numbered or (index is None and len(lineup.loaded) == 1):
        index = lineup.numbers.get(number)
    elif lineup.trained is lineup.loaded:
        index = None
    if index not in lineup.trained:
        raise DataError(
            "per_source=True cannot tell which of training's data sets this is",
            file=name,
            fix="mix every stage's sets in one order, or add training's dataset_index with .map()",
        )
    return index


def _refuse_stale(normalizer: Normalizer, number: int, reader: Reader, data: DataSet) -> None:
    """Given statistics are the user's word, unless they are clearly those from before a change."""
    rules, part = normalizer.rules, normalizer.stats.get(number if normalizer.is_per_source else 0, {})
    changed = [
        key for key in part if key in (*rules.relative, *data.mapped, *data.stepped) and key in data.fields
    ]
    changed = [key for key in changed if not data.fields[key].is_camera]
    if not changed:
        return
    before = measuring.stored_stats(reader)
    after = measuring.measure(reader, data, changed, rules.relative, _COMPARED_SAMPLES)
    for key in before.keys() & after.keys():
        given = {stat: value for stat, value in part[key].items() if stat != "count"}
        if all(
            stat in found and found[stat].shape == given[stat].shape
            for stat in given
            for found in (before[key], after[key])
        ):
            old, new = (
                sum(np.abs(given[s] - found[s]).sum() for s in given) for found in (before[key], after[key])
            )
            if 4 * old < new and _has_moved(before[key], after[key]):
                raise ValueError(
                    f"The given statistics of {key!r} describe it as it is stored, but relative= or a map "
                    "changes it. Leave stats= out, or pass measure_stats(source, relative=...)."
                )


def _has_moved(before: Mapping[str, np.ndarray], after: Mapping[str, np.ndarray]) -> bool:
    """Whether most dimensions have another centre or spread, and not just some noise."""
    if "mean" not in before or "std" not in before:
        return True
    change = np.abs(after["mean"] - before["mean"]) + np.abs(after["std"] - before["std"])
    return bool((3 * change > np.maximum(before["std"], after["std"]) + 1e-6).mean() >= 0.5)
