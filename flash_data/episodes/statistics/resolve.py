"""Settles, before the first batch, which data sets a Policy will see and which statistics it goes by."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flash_data.core.reader import Reader
from flash_data.episodes.schema import DataSet, SourceSchemas, anchor_step, width_of
from flash_data.episodes.statistics import Entry, Stats, by_channel, parsed
from flash_data.episodes.statistics.measure import Part, measured, parts_of, statistics_of
from flash_data.episodes.statistics.normalize import MEASURE, NEEDS, Normalizer, Rules, fitted, shape_of
from flash_data.errors import DataError
from flash_data.sources.base import Source

_COMPARED_SAMPLES = 512


@dataclass(frozen=True)
class PolicyState:
    """All that a Policy knows of numbers.

    Attributes:
        given: From `stats=` or `from_checkpoint`.
        trained: What a loader has settled on, or else what training's has.
        pickled: What `latest` held when the Policy was pickled, as in a checkpoint's hyperparameters.
        latest: Shared by all copies, so that the user's own Policy can undo what its loaders did.
    """

    rules: Rules
    given: Normalizer | None = None
    trained: Normalizer | None = None
    pickled: Normalizer | None = None
    schemas: SourceSchemas = field(default_factory=SourceSchemas)
    latest: list[Normalizer] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "latest": []}  # or two Policies with the same arguments would differ

    @property
    def of_training(self) -> Normalizer | None:
        return self.trained or (self.latest[0] if self.latest else self.pickled)

    @property
    def normalizer(self) -> Normalizer:
        return self.of_training or self.given or Normalizer(self.rules)


def from_argument(given: Any, rules: Rules) -> Normalizer:
    """What `stats=` stands for."""
    sets: dict[int, DataSet] = {}
    stats: dict[int, Stats] = {}
    keys: list[str] = []
    for entry in given if isinstance(given, list | tuple) else [given]:
        first = max(stats, default=-1) + 1
        if isinstance(entry, Mapping):
            found = parsed(entry, None)
            sets[first] = DataSet()
            stats[first] = _needed(found, rules, "stats=")
            keys += found
        elif isinstance(entry, Source):
            for number, part in parts_of(entry.make_reader(), to_measure=True).items():
                sets[first + number], stats[first + number] = _of_given_part(part, rules)
                keys += sets[first + number].fields
        elif rules.relative.keys() & rules.normalize.keys():
            raise ValueError("Relative values depend on their window, so give stats= sources, not paths.")
        else:
            from flash_data.episodes.sources.lerobot import LeRobot  # which needs the extra

            source = LeRobot(entry, cameras=[])
            data, stats[first] = _of_given_part(Part(source.make_reader()), rules)
            sets[first] = DataSet(data.origin)  # a path says nothing of the windows
            keys += [*data.fields, *source.features]
    _refuse_absent(stats, rules, keys, "stats=")
    return Normalizer(rules, sets, stats, list(dict.fromkeys(keys)))


def _of_given_part(part: Part, rules: Rules) -> tuple[DataSet, Stats]:
    data = _schema(part, is_needed=True)
    found = _statistics(part, data, rules, rules.normalize)
    # Such as the cameras of a source that is only there for its statistics.
    left_out = rules.normalize.keys() - found.keys() - rules.relative.keys()
    if left_out and part.windows is not None and not part.is_mapped:
        stored = part.windows.stored_stats()
        count = np.array([len(part.windows)])
        others = {key: stored[key] | {"count": count} for key in left_out & stored.keys()}
        found |= _needed(others, rules, part.name)
    return data, found


def resolved(
    state: PolicyState, reader: Reader, training: bool, steps: Sequence[Callable[[Any], Any]]
) -> PolicyState:
    """With what a loader of this reader needs. `steps` are a subclass's own work on each sample."""
    rules = state.rules
    earlier = state.trained if training else state.of_training
    source = state.given or earlier
    must_measure = bool(rules.normalize) and source is None
    if must_measure and not training:
        raise ValueError(
            "Policy must normalise evaluation data with training's statistics, and they are not at hand. "
            "Give the DataModule its training data or a ckpt_path, use Policy.from_checkpoint or the Policy "
            "of the training loader, or pass Policy(stats=...)."
        )
    parts = parts_of(reader, to_measure=must_measure)
    loaded = {}
    for number, part in list(parts.items()):
        loaded[number] = data = _schema(part, must_measure)
        if steps and data.fields:
            parts[number] = part.through(steps)
            after = _schema(parts[number], must_measure)
            loaded[number] = replace(data, fields=after.fields, observed=data.fields, stepped=after.mapped)
    trained = loaded if training or earlier is None else earlier.sets
    schemas = SourceSchemas.matched(trained, loaded)
    if source is not None and (state.given is not None or not training):
        stats = _adopted(source, rules, trained)
    else:
        stats = _of_training(parts, loaded, rules, earlier)
    other_keys = source.other_keys if source else []
    normalizer = Normalizer(rules, trained, _with_levels(stats, schemas), other_keys)
    for number, part in parts.items():
        _check_fit(normalizer, schemas, number, part.name)
        if state.given is not None and training:
            _refuse_stale(normalizer, number, part)
    for key in rules.normalize:
        normalizer.scale(key)
    if training or earlier is not None:
        state.latest[:] = [normalizer]
    return replace(state, trained=normalizer, schemas=schemas)


def _schema(part: Part, is_needed: bool) -> DataSet:
    traits = part.reader.traits()
    if traits.split != "shards" or traits.batched or traits.one_reader:
        return DataSet()  # reading a stream would use it up, or give each rank other samples
    try:
        return part.schema
    except Exception:
        if is_needed:
            raise
        return DataSet()  # the loader will meet the fault itself, and name or skip the sample


def _of_training(
    parts: Mapping[int, Part], loaded: dict[int, DataSet], rules: Rules, earlier: Normalizer | None
) -> dict[int, Stats]:
    """Those that the run began with stay. Only what it has none of is taken from the data."""
    stats: dict[int, Stats] = {}
    if earlier is not None:
        unchanged = {
            key
            for key, mode in rules.normalize.items()
            if earlier.rules.normalize.get(key) == mode
            and earlier.rules.relative.get(key) == rules.relative.get(key)
        }
        for number, found in earlier.stats.items():
            stats[number] = {key: entry for key, entry in found.items() if key in unchanged}
        if rules.per_source:
            numbers = SourceSchemas.matched(earlier.sets, loaded).numbers
            stats = {own: stats.get(other, {}) for own, other in numbers.items()}
    in_any = {key for found in stats.values() for key in found}
    for number, part in parts.items():
        kept = stats.get(number, {})
        covered = kept.keys() if rules.per_source else in_any
        missing = [key for key in rules.normalize if key not in covered]
        stats[number] = kept | _statistics(part, loaded[number], rules, missing)
    keys = [key for data in loaded.values() for key in data.fields]
    _refuse_absent(stats, rules, keys, parts[min(parts)].name)
    return stats


def _statistics(part: Part, data: DataSet, rules: Rules, keys: Iterable[str]) -> Stats:
    """Of those keys that the data set has."""
    needs = {key: NEEDS[rules.normalize[key]] for key in keys if key in data.fields}
    for key in needs:
        if data.fields[key].dtype == "object":
            raise DataError(f"normalize names {key!r}, which holds no numbers", file=part.name)
    return _needed(statistics_of(part, needs, rules.relative), rules, part.name) if needs else {}


def _needed(stats: Stats, rules: Rules, name: str) -> Stats:
    """Of the keys that are there, just what their modes use, checked, and a "count" for pooling."""
    result = {}
    for key, mode in rules.normalize.items():
        if key not in stats:
            continue
        if not stats[key].keys() >= set(NEEDS[mode]):
            raise _lacking(key, mode, ", ".join(stats[key]), name)
        entry = {stat: stats[key][stat] for stat in NEEDS[mode]}
        first, second = entry.values()
        if first.shape != second.shape or not np.isfinite([first, second]).all():
            cause = f"the statistics of {key!r} are not finite numbers of one shape"
            raise DataError(cause, file=name, fix=f"correct them, or {MEASURE}")
        count = np.max(stats[key].get("count", 1), initial=1)
        result[key] = entry | {"count": np.array([count], np.float32)}
    return result


def _refuse_absent(stats: Mapping[int, Stats], rules: Rules, keys: list[str], name: str) -> None:
    for key, mode in rules.normalize.items():
        if not any(key in found for found in stats.values()):
            others = ", ".join(other for other in dict.fromkeys(keys) if other != key)
            raise _lacking(key, mode, f"statistics of {others or 'nothing'}", name)


def _lacking(key: str, mode: str, there: str, name: str) -> DataError:
    return DataError(
        f"normalising {key!r} by {mode} needs its {' and '.join(NEEDS[mode])}, but there are only {there}",
        file=name,
        fix=f"check the key, choose another mode, or {MEASURE}",
    )


def _adopted(source: Normalizer, rules: Rules, trained: dict[int, DataSet]) -> dict[int, Stats]:
    """The statistics of `stats=` or of training, by the numbers of these data sets."""
    name = "the training data"
    for key in rules.normalize:
        if source.rules.relative.get(key) != rules.relative.get(key):
            raise ValueError(f"Training and evaluation must agree on relative[{key!r}], or be given stats=.")
    stats = {number: _needed(found, rules, name) for number, found in source.stats.items()}
    _refuse_absent(stats, rules, list(source.rules.normalize), name)
    if not rules.per_source or not rules.normalize or source.sets is trained:
        return stats
    numbers = SourceSchemas.matched(source.sets, trained).numbers
    if numbers.keys() != trained.keys() or not stats.keys() >= set(numbers.values()):
        raise DataError(
            f"per_source=True cannot match {len(stats)} statistics to {len(trained)} data sets",
            fix="give stats= a list with an entry for each source of the Mix, in its order",
        )
    return {own: stats[other] for own, other in numbers.items()}


def _with_levels(stats: dict[int, Stats], schemas: SourceSchemas) -> dict[int, Stats]:
    """With the cameras' statistics by channel."""
    result = {number: dict(found) for number, found in stats.items()}
    for found in result.values():
        for key, entry in found.items():
            if key not in schemas.fields or not schemas.fields[key].is_camera:
                continue
            levels = by_channel(entry)
            if levels is None:
                cause = f"the statistics of the camera {key!r} are not one number or three, from 0 to 1"
                raise DataError(cause, fix=f"divide them by 255 if they go up to that, or {MEASURE}")
            found[key] = levels
    return result


def _check_fit(normalizer: Normalizer, schemas: SourceSchemas, number: int, name: str) -> None:
    rules = normalizer.rules
    fields = schemas.loaded[number].fields
    stats = list(normalizer.stats.values())
    if normalizer.is_per_source and rules.normalize and fields:
        stats = [normalizer.stats[_trained_number(schemas, number, name)]]
    for key in rules.relative.keys() & fields.keys():
        anchor_step(key, rules.relative[key], fields)
    widths = {key: width_of(key, fields[key], most) for key, most in rules.pad_to.items() if key in fields}
    for key in rules.normalize.keys() & fields.keys():
        shapes = {shape_of(found[key]) for found in stats if key in found}
        if not shapes:
            raise DataError(f"there are no statistics of its {key!r}", file=name, fix="add them to stats=")
        shape = max(shapes)
        if key in widths and (not rules.per_source or shape[-1] == rules.pad_to[key]):
            shape = *shape[:-1], min(shape[-1], widths[key])  # other data sets may be wider
        if len(shapes) == 1 or key in widths:  # else `scale` says what is wrong
            fitted(key, shape, fields[key], name)


def _trained_number(schemas: SourceSchemas, number: int, name: str) -> int:
    index = schemas.loaded[number].index
    if schemas.is_numbered or (index is None and len(schemas.loaded) == 1):
        index = schemas.numbers.get(number)
    elif schemas.trained is schemas.loaded:
        index = None
    if index is None or index not in schemas.trained:
        raise DataError(
            "per_source=True cannot tell which of training's data sets this is",
            file=name,
            fix="mix every stage's sets in one order, or add training's dataset_index with .map()",
        )
    return index


def _refuse_stale(normalizer: Normalizer, number: int, part: Part) -> None:
    """Given statistics are the user's word, unless they are clearly those from before a change."""
    rules = normalizer.rules
    data = normalizer.sets[number]
    given = normalizer.stats.get(number if normalizer.is_per_source else 0, {})
    changed = given.keys() & data.fields.keys() & {*rules.relative, *data.mapped, *data.stepped}
    keys = sorted(key for key in changed if not data.fields[key].is_camera)
    if not keys or part.windows is None:
        return
    before = part.windows.stored_stats()
    after = measured(part, keys, rules.relative, _COMPARED_SAMPLES)
    for key in before.keys() & after.keys():
        to_before = _distance(given[key], before[key])
        to_after = _distance(given[key], after[key])
        if 4 * to_before < to_after and _has_moved(before[key], after[key]):
            raise ValueError(
                f"The given statistics of {key!r} describe it as it is stored, but relative= or a map "
                "changes it. Leave stats= out, or pass measure_stats(source, relative=...)."
            )


def _distance(given: Entry, found: Entry) -> float:
    """NaN if they cannot be compared."""
    stats = given.keys() - {"count"}
    if not all(stat in found and found[stat].shape == given[stat].shape for stat in stats):
        return np.nan
    return float(sum(np.abs(given[stat] - found[stat]).sum() for stat in stats))


def _has_moved(before: Entry, after: Entry) -> bool:
    """Whether most dimensions have another centre or spread, and not just some noise."""
    if "mean" not in before or "std" not in before:
        return True
    change = np.abs(after["mean"] - before["mean"]) + np.abs(after["std"] - before["std"])
    is_large = 3 * change > np.maximum(before["std"], after["std"]) + 1e-6
    return bool(is_large.mean() >= 0.5)
